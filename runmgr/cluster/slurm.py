"""Asking Slurm about jobs, and remembering which job is a run's."""

import json
import os
import subprocess
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from runmgr.errors import ConfigError, RunError
from runmgr.store import files
from runmgr.store.paths import RunFolder
from runmgr.store.record import RunRecord


class JobState(NamedTuple):
    state: str
    reason: str


class Job(NamedTuple):
    """`slurm.json`: the run's latest job, and when it last made progress."""

    id: str
    checkpoint: str | None = None  # The latest one seen,
    since_restart: int = 0  # and the first restart that has not got beyond it.


def read_job(folder: RunFolder) -> Job | None:
    try:
        return Job(**json.loads(folder.job.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def write_job(folder: RunFolder, job: Job) -> None:
    files.replace_json(folder.job, job._asdict())


def job_ids(folder: RunFolder, record: RunRecord) -> list[str]:
    """Those that may be this run's now: the one submitted, and the one it last ran in."""
    submitted = read_job(folder)
    ids = [submitted and submitted.id, record.attempts[-1].job if record.attempts else None]
    return list(dict.fromkeys(each for each in ids if each))


def _call(*command: str, script: str | None = None) -> subprocess.CompletedProcess[str]:
    # SQUEUE_STATES and its like, from the user's profile, would hide jobs.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        return subprocess.run(
            command,
            input=script,
            capture_output=True,
            errors="surrogateescape",
            env=environment,
            timeout=120,
        )
    except FileNotFoundError:
        raise RunError(
            f"There is no `{command[0]}` on PATH. Is this a Slurm cluster's node?"
        ) from None
    except subprocess.TimeoutExpired:
        raise RunError(f"`{command[0]}` did not answer within two minutes.") from None


def _checked(result: subprocess.CompletedProcess[str]) -> str:
    if result.returncode:
        raise RunError(f"`{result.args[0]}` failed: {result.stderr.strip()}")
    return result.stdout


def states(ids: Iterable[str]) -> dict[str, JobState]:
    """Of those that are still in the queue."""
    if not (bases := sorted({each.partition("_")[0] for each in ids})):
        return {}
    result = _call(
        "squeue", "--noheader", "--array", "--format=%i %T %r", f"--jobs={','.join(bases)}"
    )
    if "Invalid job id" in result.stderr:  # Long gone.
        return {}
    rows = (line.split(" ", 2) for line in _checked(result).splitlines())
    return {job: JobState(state, reason) for job, state, reason in rows}


def submit(script: str, arguments: Sequence[str]) -> str:
    result = _call("sbatch", "--parsable", *arguments, script=script)
    if result.returncode and "contact" not in result.stderr:
        raise ConfigError(f"Slurm refused the job: {result.stderr.strip()}")
    return _checked(result).split()[-1].partition(";")[0]


def requeue(job: str) -> None:
    _checked(_call("scontrol", "requeue", job))


def cancel(job: str) -> None:
    _checked(_call("scancel", job))
