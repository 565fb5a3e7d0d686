"""What `runmgr launch` adds to a script: to each step, to other loops, and to its start."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.harness import print_table
from runmgr.store import code
from runmgr.store.paths import RunFolder

_ROUNDS = 3
_SKIPPED = 100_000

# A step keeps the processor busy until a millisecond has passed.
_STEPS = """
import json, sys, time, torch
from statistics import median

def other_loop():
    began, total = time.perf_counter(), 0
    for number in range(200_000):
        total += number
    return time.perf_counter() - began

weight = torch.zeros(1, requires_grad=True)
loader = torch.utils.data.DataLoader(range(8000), 8, shuffle=True, num_workers=int(sys.argv[1]))
steps, others = [], []
for epoch in range(3):
    began = time.perf_counter()
    for batch in loader:
        until = time.perf_counter() + 0.001
        weight.sum().backward()
        while time.perf_counter() < until:
            pass
    steps.append((time.perf_counter() - began) / len(loader))
    others += [other_loop() / 200_000 for _ in range(5)]
print("RESULT", json.dumps([median(steps), min(others)]))
"""

_FAR = f"""
import os, signal, torch

class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return {_SKIPPED + 10}

    def __getitem__(self, index):
        if "COUNT" in os.environ:
            print("loaded")
        return index

weight = torch.zeros(1, requires_grad=True)
for number, batch in enumerate(torch.utils.data.DataLoader(Numbers(), shuffle=True), 1):
    if number >= {_SKIPPED}:
        weight.sum().backward()
    if number == {_SKIPPED}:
        signal.raise_signal(signal.SIGTERM)
"""


def _python(folder: Path, *arguments: str, **variables: str) -> str:
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode in (0, 75), done.stderr
    return done.stdout


def _steps(folder: Path) -> None:
    (folder / "steps.py").write_text(_STEPS)
    rows = []
    for workers in ("0", "2"):
        launch = "-m", "runmgr", "launch", "steps.py", "--again", "--"
        rounds = [
            [
                1e6 * each
                for way in (launch, ("steps.py",))
                for each in json.loads(
                    _python(folder, *way, workers).partition("RESULT")[2].split("\n")[0]
                )
            ]
            for _ in range(_ROUNDS)
        ]
        step, other, bare_step, bare_other = map(median, zip(*rounds, strict=True))
        rows.append((f"a 1 ms step, {workers} workers", step, bare_step))
    rows.append(("a turn of a loop that does not train", other, bare_other))
    print_table(
        f"An unedited script. Medians in µs, of {_ROUNDS} processes each.",
        ["what", "`runmgr launch`", "`python`", "ratio"],
        [[what, f"{a:,.4g}", f"{b:,.4g}", f"{a / b:.2f}"] for what, a, b in rows],
    )


def _far_resume(folder: Path) -> None:
    (folder / "far.py").write_text(_FAR)
    _python(folder, "-m", "runmgr", "launch", "far.py")
    loaded = _python(folder, "-m", "runmgr", "launch", "far.py", COUNT="").count("loaded")
    print(f"\nA resume at batch {_SKIPPED:,}, with 10 left, loaded {loaded} samples.")


def _noting(folder: Path) -> None:
    """No folder is listed, so data files beside the code cost nothing, however many they are."""
    body = "".join(f"def f{n}(key, x):\n    return [key, x + {n}]\n\n\n" for n in range(50))
    for number in range(1000):
        (folder / f"part{number}.py").write_text(f"{body}NUMBER = {number}\n")
    began = time.perf_counter()
    _python(folder, "-c", "import torch")
    rows, import_time, version = [], time.perf_counter() - began, None
    sys.path.insert(0, str(folder))
    for number in range(1000):
        __import__(f"part{number}")
    run, entry = RunFolder(folder / "noted"), f"{folder}/part0.py:main"
    for what in ("a first start", "a resume"):
        began = time.perf_counter()
        version = code.Noting(run, code.Project(run, entry), version).version(lambda: None)
        seconds = time.perf_counter() - began
        rows.append([what, f"{1000 * seconds:.0f}", f"{seconds / import_time:.2f}"])
    title = "Noting 1,000 imported files of 200 lines."
    print_table(title, ["at", "ms", "of `import torch`"], rows)


def compare(scratch: Path) -> None:
    (folder := scratch / "unedited").mkdir()
    for part in (_steps, _far_resume, _noting):
        part(folder)
