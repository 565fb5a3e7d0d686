"""Trainings for any device. A GPU needs a new process: DEVICE TRAINING PATH:STOP_AT ...

Each PATH:STOP_AT is one attempt, in a child of its own. It is stopped in that step, unless it is 0.
"""

import contextlib
import functools
import importlib
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from runmgr import Run
from runmgr.ranks.group import backend_for
from runmgr.tensors import checksum
from tests import cuda_stand_ins


def mixed_precision(run, device, tick, fused=None):
    is_lazy = device.type in ("lazy", "xla")
    layers = nn.Linear(64, 2048), nn.BatchNorm1d(2048), nn.Dropout(0.2), nn.Linear(2048, 64)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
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
        if device.type == "xla":
            importlib.import_module("torch_xla").sync()
        elif is_lazy:
            torch._lazy.mark_step()
        run.log(loss=loss)
        tick()
    places = {(k, v.device.type) for state in optimizer.state.values() for k, v in state.items()}
    return {"places": sorted(places)}


def rnn_with_dropout(run, device, tick):
    model, untrained = (nn.LSTM(8, 8, num_layers=2, dropout=0.5).to(device) for _ in range(2))
    dropout = cuda_stand_ins.RNNDropout() if device.type == "cpu" else nn.Identity()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    run.restore(model=model, optimizer=optimizer)

    def forward():
        return dropout(model(torch.randn(5, 4, 8, device=device))[0])

    @torch.no_grad()
    def hidden_draw():
        return dropout(untrained(torch.ones(5, 4, 8, device=device))[0])

    for _ in run.epochs(3):
        # Outside the steps too, in code that a resume runs again.
        mask = hidden_draw()
        for _ in run.steps(range(3)):
            (forward() * mask - 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            tick()


@contextlib.contextmanager
def capturing(graph, device):
    if device.type == "cuda":
        with torch.cuda.graph(graph):
            yield
    else:
        graph.capture_begin()
        yield
        graph.capture_end()


def captured(function, device):
    """The recipe in torch's manual: some calls on a side stream, and then the capture."""
    side = torch.cuda.Stream() if device.type == "cuda" else None
    if side:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side) if side else contextlib.nullcontext():
        for _ in range(3):
            function()
    if side:
        torch.cuda.current_stream().wait_stream(side)
    with capturing(graph := torch.cuda.CUDAGraph(), device):
        function()
    return graph


def in_a_graph(run, device, tick, kind, is_captured_first=False):
    model, static_x = nn.Linear(256, 256).to(device), torch.zeros(4, 256, device=device)
    if kind == "sgd":  # It can be captured although it has no `capturable`.
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    else:
        options = {"capturable": True} if device.type == "cuda" else {"fused": True}
        optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.01).to(device), **options)

    def step():
        optimizer.zero_grad()
        (model(static_x) - 1).square().mean().backward()
        optimizer.step()

    graph = captured(step, device) if is_captured_first else None
    run.restore(model=model, optimizer=optimizer)
    graph = graph or captured(step, device)
    graph.replay()
    for _ in run.steps(until=8):
        static_x.copy_(torch.randn(4, 256))
        graph.replay()
        optimizer.param_groups[0]["lr"] *= 1 if kind == "sgd" else 0.9
        run.log(size=model.weight.detach().norm())
        tick()
    return {"copies_late": run._attempt.tracker.objects["optimizer"].can_copy_late()}


def captures_while_saving(run, device, tick):
    """Each capture outlasts the pause of the thread that writes logs, with a save in flight."""
    model, x = nn.Linear(2048, 2048).to(device), torch.ones(2048, device=device)
    optimizer, was_quiet = torch.optim.Adam(model.parameters()), []
    run.restore(model=model, optimizer=optimizer)
    for step in run.steps(until=5):
        run.log(before=x.sum())
        with capturing(graph := torch.cuda.CUDAGraph(), device):
            doubled = x * 2
            if step in (2, 3):
                was_quiet.append(not cuda_stand_ins.can_another_thread_call_torch())
                time.sleep(0.3)
        graph.replay()
        model(doubled).square().mean().backward()
        optimizer.step()
    return {"was_quiet": was_quiet}


def skips_its_first_steps(run, device, tick, saves_first=False):
    model = nn.Linear(1024, 1024).to(device)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(device.type)
    run.restore(model=model, optimizer=optimizer, scaler=scaler)
    if saves_first:
        run.save()
    for step in run.steps(until=5):
        loss = model(torch.ones(1024, device=device)).mean() * (torch.inf if step < 3 else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step == 5:
            saver = run._attempt.saver
            saver._thread.join()
            held = saver._buffers._memory.values()
            found = {"ready": sum(each.capacity for each in held) / model.weight.nbytes}
            found["pinned"] = [device.type == "cuda" and each.tensor.is_pinned() for each in held]
    return found


def indexes_out_of_range(run, device, tick):
    model = nn.Embedding(4, 2).to(device)
    run.restore(model=model)
    for _ in run.epochs(1):
        for step in run.steps(range(1, 9)):
            run.log(before=model.weight.detach().sum())
            rows = model(torch.tensor([step], device=device))
            run.log(after=rows.detach().sum())
            rows.sum().item()


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if not self.state[p]:
                self.state[p].update({name: torch.zeros_like(p) for name in "abcd"})
            for moment in self.state[p].values():
                p.sub_(moment.mul_(0.5).add_(p.grad), alpha=0.1)


def third_partys_optimizer(run, device, tick):
    model = nn.Linear(1024, 1024).to(device)
    run.restore(model=model, optimizer=(optimizer := Momentum(model.parameters())))
    for _ in run.steps(until=8):
        model(torch.randn(1024, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        tick()


def offloaded(run, device, tick):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    if not dist.is_initialized():
        dist.init_process_group(backend_for(device), store=dist.HashStore(), rank=0, world_size=1)
    model = nn.Sequential(nn.Linear(8, 7), nn.Linear(7, 8))
    fully_shard(model, offload_policy=CPUOffloadPolicy(pin_memory=device.type == "cuda"))
    optimizer = torch.optim.Adam(model.parameters())
    run.restore(model=model, optimizer=optimizer)
    for _ in run.steps(until=8):
        model(torch.randn(4, 8, device=device)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # It sums CPU tensors over the ranks.
        optimizer.step()
        optimizer.zero_grad()
        tick()
    return {
        "places": sorted({s["exp_avg"].to_local().device.type for s in optimizer.state.values()})
    }


def checksums(run, device, tick):
    whole = torch.randn(3000, 3001)
    parts = [whole, whole.bfloat16(), whole > 0, whole.to(torch.float8_e4m3fn)]

    def of(tensors):
        views = [view for each in tensors for view in (each, each.T, each[1:2, 1:8], each[:0])]
        return checksum._on_device(views)

    return {"is_as_on_the_cpu": of(each.to(device) for each in parts) == of(parts)}


TRAININGS = {
    each.__name__: each
    for each in (
        *(mixed_precision, rnn_with_dropout, captures_while_saving, skips_its_first_steps),
        *(indexes_out_of_range, third_partys_optimizer, offloaded, checksums),
    )
} | {
    "fused": functools.partial(mixed_precision, fused=True),
    "saves_first": functools.partial(skips_its_first_steps, saves_first=True),
    "adam_in_a_graph": functools.partial(in_a_graph, kind="adam"),
    "sgd_in_a_graph": functools.partial(in_a_graph, kind="sgd"),
    "adam_captured_first": functools.partial(in_a_graph, kind="adam", is_captured_first=True),
    "sgd_captured_first": functools.partial(in_a_graph, kind="sgd", is_captured_first=True),
}


def attempt(device, training, path, stop_at):
    """What the training returns is written to PATH.json, with the peak of the GPU's memory."""
    if device == "cuda":
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    elif device == "lazy":
        importlib.import_module("torch._lazy.ts_backend").init()
    elif device == "xla":
        importlib.import_module("torch_xla")
    elif device == "cpu" and ("graph" in training or "capture" in training):
        cuda_stand_ins.install_graphs()
    every = 1000 if path == "rarely_saved" else 2
    # The input of a graph, which each step fills. And the stand-ins, whose state is in plain sight.
    untracked = ["static_x", *(["graph", "dropout"] if device == "cpu" else [])]
    settings = {"save_every": every, "keep_last": "all", "untracked": untracked}
    with Run(path, {"runmgr": settings}) as run:

        def tick():
            if run.step == stop_at:
                signal.raise_signal(signal.SIGTERM)

        where = run.device if device in ("cpu", "cuda") else torch.device(device)
        assert where.type == device
        found = TRAININGS[training](run, where, tick) or {}
    if run.rank == 0:
        found["peak"] = torch.cuda.max_memory_allocated() if device == "cuda" else None
        Path(f"{path}.json").write_text(json.dumps(found))


def main(device, training, *attempts):
    if device == "cpu" and training == "offloaded":
        importlib.import_module("torch.distributed.fsdp")  # Once, as it is slow.
    for path, stop_at in (each.split(":") for each in attempts):
        arguments = device, training, path, int(stop_at)
        child = multiprocessing.get_context("fork").Process(target=attempt, args=arguments)
        child.start()
        child.join()
        if child.exitcode != (75 if int(stop_at) else 0):
            sys.exit(f"{path}:{stop_at} exited with {child.exitcode}")


if __name__ == "__main__":
    main(*sys.argv[1:])
