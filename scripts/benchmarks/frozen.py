"""A LoRA run on distilgpt2, with and without `share_frozen`, beside peft's own save."""

import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import xxhash

import runmgr
from benchmarks.harness import in_new_process, print_table
from runmgr.ranks.group import local_device
from runmgr.tensors.tensorfile import as_bytes

_SAVES = 8


def _build() -> tuple[Any, torch.optim.Optimizer]:
    import peft
    import transformers

    # The shape of distilgpt2. Its values change nothing here, so nothing is downloaded.
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    config = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(base, config).to(local_device())
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])


def _step(model: Any, optimizer: torch.optim.Optimizer) -> None:
    tokens = torch.randint(50_000, (1, 16), device=local_device())
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _on_disk(folder: Path) -> int:
    found = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({each.st_ino: each.st_size for each in found}.values())


def _ours(folder: Path, share_frozen: bool) -> list[tuple[float, int]]:
    model, optimizer = _build()
    found = []
    with runmgr.Run(folder, {"runmgr": {"keep_last": "all", "share_frozen": share_frozen}}) as run:
        run.restore(model=model, optimizer=optimizer)
        saver = run._attempt.saver
        for step in run.steps(until=4 * _SAVES + 2):
            if step % 4 == 3:
                before = saver.blocked, _on_disk(folder / "checkpoints")
                run.save()
            _step(model, optimizer)
            if step % 4 == 0 and step:
                blocked = saver.blocked - before[0]
                saver.wait()
                found.append((blocked, _on_disk(folder / "checkpoints") - before[1]))
    return found


def _pefts(folder: Path, hashes: bool) -> list[tuple[float, int]]:
    model, optimizer = _build()
    found = []
    for index in range(_SAVES):
        _step(model, optimizer)
        began = time.perf_counter()
        model.save_pretrained(folder / str(index), save_embedding_layers=False)
        for parameter in model.parameters() if hashes else ():
            if not parameter.requires_grad:
                xxhash.xxh3_128_digest(as_bytes(parameter))
        found.append((time.perf_counter() - began, _on_disk(folder / str(index))))
    return found


def compare(scratch: Path) -> None:
    ways = {
        "runmgr, share_frozen": (_ours, True),
        "runmgr": (_ours, False),
        "peft's save_pretrained": (_pefts, False),
        "that, and one hash of the frozen weights": (_pefts, True),
    }
    rows = []
    for index, (name, (way, option)) in enumerate(ways.items()):
        first, *rest = in_new_process(way, scratch / f"frozen{index}", option)
        blocked, added = (median(column) for column in zip(*rest, strict=True))
        numbers = 1e3 * blocked, added / 1e6, 1e3 * first[0], first[1] / 1e6
        rows.append([name, *(f"{number:,.1f}" for number in numbers)])
    print_table(
        f"LoRA of rank 4 on distilgpt2. Medians of {_SAVES - 1} saves after the first.",
        ["way", "blocked, ms", "adds, MB", "first save, ms", "first save, MB"],
        rows,
    )
