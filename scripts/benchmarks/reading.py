"""How long the reading commands take, and how that grows."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch

import runmgr
from benchmarks.harness import in_new_process, print_table
from runmgr.store import catalog
from runmgr.store.manifest import write_manifest
from runmgr.store.paths import RunFolder

_ROUNDS = 3
_PLOTTED = 20
# The peak is read by the process itself: the kernel's count would include this one's memory.
_PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"


def _train(path: Path, steps: int, save_every: int) -> None:
    settings = {"save_every": save_every, "keep_last": "all", "best_metric": "loss"}
    with runmgr.Run(path, {"lr": 0.1, "model": {"width": 8}, "runmgr": settings}) as run:
        run.restore(model=torch.nn.Linear(2, 2))
        for step in run.steps(until=steps):
            run.log(loss=1 / step)


def _repeat_checkpoint(path: Path, count: int) -> None:
    """Quicker than training: the tensors are links to the first."""
    ((first, manifest),) = catalog.scan(RunFolder(path)).entries
    for step in range(2, count + 1):
        name = f"{step:06}_{manifest.name.split('_')[1]}_step{step}"
        (folder := first.with_name(name)).mkdir()
        for file in manifest.files:
            os.link(first / file, folder / file)
        write_manifest(folder, manifest._replace(name=name, step=step, metrics={"loss": 1 / step}))


def _repeat_run(source: Path, root: Path) -> None:
    """Four rates with five seeds each. Quicker than training: they have the same curve."""
    for index in range(_PLOTTED):
        shutil.copytree(source, run := root / f"run{index}")
        (run / "hparams.yaml").write_text(json.dumps({"lr": 10 ** (index // 5), "seed": index % 5}))


def _timed(code: str, *arguments: object) -> tuple[float, float]:
    # As an installed package runs: from compiled files.
    unset = "PYTHONDONTWRITEBYTECODE", "RUNMGR_ROOT"
    environment = {k: v for k, v in os.environ.items() if k not in unset}
    command = [sys.executable, "-c", f"{_PEAK}; {code}", *map(str, arguments)]
    began = time.perf_counter()
    output = subprocess.check_output(command, env=environment, text=True)
    return time.perf_counter() - began, int(output.partition("VmHWM:")[2].split()[0]) / 1000


def compare(scratch: Path) -> None:
    main = "from runmgr.cli.main import main; main()"
    commands: dict[str, tuple[object, ...]] = {"`import torch`": ("import torch",)}
    for count in (1000,):
        in_new_process(_train, run := scratch / f"saved{count}", 1, 1)
        _repeat_checkpoint(run, count)
        commands[f"`history`, {count:,} checkpoints"] = main, "history", run
    in_new_process(_train, scratch / "small", 300, 100)
    for count in (200, 2000):
        for index in range(count):
            shutil.copytree(scratch / "small", scratch / f"project{count}/runs/run{index}")
        within = f"import os; os.chdir({str(scratch / f'project{count}')!r}); {main}"
        commands[f"`ls`, {count:,} runs"] = within, "ls"
        commands[f"`ls` with an option, {count:,} runs"] = within, "ls", "--root=runs"
    for count in (1_000_000,):
        in_new_process(_train, run := scratch / f"logged{count}", count, count)
        commands[f"`show`, {count:,} logged steps"] = main, "show", run
    for count in (5000, 50_000):
        in_new_process(_train, run := scratch / f"curve{count}", count, count)
        _repeat_run(run, root := scratch / f"sweep{count}")
        plot = main, "plot", f"--root={root}", "--metric=loss", "--smooth=0.9"
        runs = f"{_PLOTTED} runs of {count:,} steps"
        commands[f"`plot`, {runs}"] = plot
        figure = "--mean-over=seed", f"--output={scratch}/figure.pdf"
        commands[f"`plot --mean-over seed -o FILE.pdf`, {runs}"] = *plot, *figure

    samples = defaultdict(list)
    for _ in range(_ROUNDS):
        for name, command in commands.items():
            samples[name].append(_timed(*command))
    medians = {name: [*map(median, zip(*each, strict=True))] for name, each in samples.items()}
    unit = medians["`import torch`"][0]
    print_table(
        f"Reading. Medians of {_ROUNDS} rounds.",
        ["command", "ms", "of `import torch`", "peak MB"],
        (
            [name, f"{1000 * seconds:,.0f}", f"{seconds / unit:.2f}", f"{megabytes:.0f}"]
            for name, (seconds, megabytes) in medians.items()
        ),
    )
