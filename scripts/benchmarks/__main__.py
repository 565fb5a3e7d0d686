import argparse
import os
import platform
import tempfile
import warnings
from pathlib import Path

import numpy.ma  # noqa: F401
import torch
import torch._dynamo  # Optimizers import it; once here spares every process.
from filelock import SoftFileLease  # noqa: F401  No way is timed on its imports.

import runmgr.attempt.lifetime  # noqa: F401
from benchmarks import (
    frozen,
    kept,
    kills,
    memory,
    mirror,
    overhead,
    preempted,
    reading,
    restarts,
    saving,
    transitions,
    unedited,
    untouched,
)
from benchmarks.harness import in_new_process
from benchmarks.ways import WAYS
from runmgr.ranks.group import local_device

WITHOUT_OPTIONS = {
    "memory": memory,
    "frozen": frozen,
    "transitions": transitions,
    "kept": kept,
    "untouched": untouched,
    "reading": reading,
    "unedited": unedited,
    "kills": kills,
    "restarts": restarts,
}
PARTS = ("saving", *WITHOUT_OPTIONS, "preempted", "overhead", "mirror")


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description="Prints Markdown tables.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS), metavar="WAY")
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1])
    parser.add_argument("--tensors", type=int, nargs="+", default=[80, 10_000])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--saves", type=int, default=3, help="in each round; 2 or more")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    options = parser.parse_args()

    warnings.filterwarnings("ignore", module="torch.distributed")
    device = in_new_process(local_device)
    print(f"{os.cpu_count()} {platform.machine()} cores, torch {torch.__version__} on {device}")
    with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=options.folder) as name:
        scratch = Path(name).absolute()
        for size in options.gigabytes if "saving" in options.only else ():
            for tensors in options.tensors:
                counts = options.rounds, options.saves
                saving.compare(scratch, options.ways, size, tensors, *counts)
        for name, part in WITHOUT_OPTIONS.items():
            if name in options.only:
                part.compare(scratch)
        if "preempted" in options.only:
            preempted.compare(scratch, options.rounds)
        if "overhead" in options.only:
            in_new_process(overhead.compare, scratch)
        if "mirror" in options.only:
            mirror.compare(scratch, options.rounds, options.saves)


main()
