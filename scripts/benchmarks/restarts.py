"""How much later a resumed process takes its first step than a fresh one."""

import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.harness import print_table

_ROUNDS = 5
# An unedited script with 64 MB of state. It ends as on SIGTERM, in its third step.
_SCRIPT = """
import signal, threading, time, torch, torch._dynamo

imported, steps = time.time(), threading.Event()  # A service, which no resume puts back.
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(20)))
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(1024, 512), 8, shuffle=True)
for epoch in range(100):
    for x in loader:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.count = getattr(steps, "count", 0) + 1
        if steps.count == 1:
            print(imported, time.time())
        elif steps.count == 3:
            signal.raise_signal(signal.SIGTERM)
"""


def _first_step(folder: Path) -> tuple[float, float]:
    """Seconds until it has ended: from the start of the process, and from its imports."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command, began = [sys.executable, "-m", "runmgr", "launch", "train.py"], time.time()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 75, done.stderr
    imported, stepped = map(float, done.stdout.split()[-2:])
    return stepped - began, stepped - imported


def compare(scratch: Path) -> None:
    (folder := scratch / "restarts").mkdir()
    (folder / "train.py").write_text(_SCRIPT)
    samples = defaultdict(list)
    for _ in range(_ROUNDS):
        for start in ("fresh", "resumed"):
            samples[start].append(_first_step(folder))
        shutil.rmtree(folder / "runs")
    fresh, resumed = (map(median, zip(*each, strict=True)) for each in samples.values())
    origins = "the start of the process", "the end of its imports"
    print_table(
        f"The first step of a script with 64 MB of state. Medians in ms, of {_ROUNDS} processes.",
        ["counted from", "fresh", "resumed", "ratio"],
        (
            [origin, f"{1e3 * a:,.0f}", f"{1e3 * b:,.0f}", f"{b / a:.2f}"]
            for origin, a, b in zip(origins, fresh, resumed, strict=True)
        ),
    )
