"""A training that runs as a new process, which a GPU needs: PATH STOP_AT KIND."""

import importlib
import os
import signal
import sys
from pathlib import Path

import torch
import torch._lazy.ts_backend
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from runmgr import Run


def main(path, stop_at, kind):
    is_lazy = kind in ("lazy", "xla")
    if kind == "lazy":
        torch._lazy.ts_backend.init()
    sync = importlib.import_module("torch_xla").sync if kind == "xla" else torch._lazy.mark_step
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    with Run(path, {"runmgr": {"save_every": 2, "keep_last": "all"}}) as run:
        device = torch.device(kind) if is_lazy else run.device
        layers = nn.Linear(64, 2048), nn.BatchNorm1d(2048), nn.Dropout(0.2), nn.Linear(2048, 64)
        model = nn.Sequential(*layers).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=kind == "fused" or None)
        scaler = torch.amp.GradScaler(run.device.type, init_scale=256, enabled=not is_lazy)
        loader = DataLoader(TensorDataset(torch.randn(40, 64)), 8, shuffle=True, num_workers=1)
        run.restore(model=model, optimizer=optimizer, scaler=scaler)
        for (x,) in run.steps(loader, until=8):
            with torch.autocast(run.device.type, enabled=not is_lazy):
                loss = (model(x.to(device)) - x.to(device)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if is_lazy:
                sync()
            run.log(loss=loss)
            if run.step == int(stop_at):
                signal.raise_signal(signal.SIGTERM)
    places = {(k, v.device.type) for state in optimizer.state.values() for k, v in state.items()}
    Path(f"{path}.places").write_text(str(sorted(places)))
    Path(f"{path}.peak").write_text(str(torch.cuda.max_memory_allocated()))


if __name__ == "__main__":
    main(*sys.argv[1:])
