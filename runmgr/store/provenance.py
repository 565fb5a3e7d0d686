"""Where an attempt runs: its job, its rank and its code."""

import os
import subprocess
from pathlib import Path


def job_id() -> str | None:
    """As `scontrol` wants it: a bare job id in an array may stand for the whole array."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)


def is_restart() -> bool:
    """Whether a scheduler, and no person, started this process again."""
    return restart_count() > 0 or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def launched_ranks() -> tuple[int, int]:
    """This process's rank and the number of ranks, as torchrun or srun gave them."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # Not SLURM_NTASKS, which a batch script has even when it starts a single process.
    size = int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
    if size == 1 or _is_typed_into_a_task():
        return 0, 1
    return int(os.environ["SLURM_PROCID"]), size


def _is_typed_into_a_task() -> bool:
    """`srun -n4 --pty bash` tells of four tasks, but what is typed there runs only in the first."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ["SLURM_PROCID"] != "0":
        return False
    try:
        stat = Path(f"/proc/{os.environ['SLURM_TASK_PID']}/stat").read_bytes()
    except (KeyError, OSError):  # In a container, or the shell has gone.
        return True
    group, _, terminal = map(int, stat.rpartition(b") ")[2].split()[2:5])
    # The tasks of an srun that was typed there inherit the variable, but have no terminal.
    # And only an interactive shell gives each command a process group of its own.
    return terminal != 0 and group != os.getpgrp()


def git(folder: Path, *arguments: str) -> str | None:
    """What git prints; None outside a repository, or without git."""
    try:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        result = subprocess.run(command, capture_output=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(result.stdout).removesuffix("\n")


def code_version(folder: Path) -> tuple[str | None, bool | None]:
    """The commit, and whether tracked files differ from it."""
    commit = git(folder, "rev-parse", "HEAD")
    if commit is None:
        return None, None
    return commit, bool(git(folder, "status", "--porcelain", "--untracked-files=no"))
