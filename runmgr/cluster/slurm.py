"""Asking Slurm about jobs, and remembering which job is a run's.

A job's id has the form that `scontrol` takes, with the prefix `NAME:` if the job was sent to a
named cluster.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import xxhash

from runmgr import credentials
from runmgr.cluster import environment, layout
from runmgr.errors import ConfigError, RunError
from runmgr.messages import failing_to, notice
from runmgr.store import files
from runmgr.store.paths import RunFolder
from runmgr.store.record import RunRecord

T = TypeVar("T")

PATIENCE = 60.0  # Seconds for which an interactive command retries a silent controller.
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 30.0
# Slurm's words for a controller that is busy, restarting or out of reach (slurm_errno.c).
_PASSING = re.compile(
    "timed out|unable to contact|zero bytes were|communication .* failure|message .* failure"
    "|missing socket|standby mode|try again|please retry|temporarily un"
    "|connection (refused|reset)|transport endpoint|protocol authentication error",
    re.IGNORECASE,
)


class NoAnswerError(RunError):
    """The controller did not answer. It may have carried out the request all the same."""


class JobState(NamedTuple):
    """A job's state and the reason for it, as squeue shows them."""

    state: str
    reason: str


class Job(NamedTuple):
    """`slurm.json`: the run's latest job, and when it last made progress."""

    id: str
    checkpoint: str | None = None  # The name of the latest checkpoint seen.
    since_restart: int = 0  # The first restart that has not saved a newer one.
    reached: list[int] | None = None  # The step and epoch that were saved at the last crash.
    retries: int = 0  # How many retries have started from there.


def read_job(folder: RunFolder) -> Job | None:
    try:
        return Job(**json.loads(folder.job.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def write_job(folder: RunFolder, job: Job) -> None:
    files.replace_json(folder.job, job._asdict())


def local_id(job: str) -> str:
    """The id without the cluster's name, as the job itself sees it."""
    return job.rpartition(":")[2]


def job_ids(folder: RunFolder, record: RunRecord) -> list[str]:
    """The jobs that may be this run's now: the one submitted, and the one it last ran in."""
    ids = [submitted.id] if (submitted := read_job(folder)) else []
    last = record.attempts[-1].job if record.attempts else None
    return [*ids, last] if last and last not in map(local_id, ids) else ids


def patiently(ask: Callable[[], T], seconds: float) -> T:
    """Call `ask`, and retry for up to `seconds` while the controller does not answer."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    while True:
        try:
            return ask()
        except NoAnswerError as error:
            if time.monotonic() + pause > deadline:
                raise
            notice(f"{error}\nTrying again in {pause:g} s.")
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _require(program: str) -> None:
    if not shutil.which(program):
        raise RunError(
            f"There is no `{program}` on PATH. Run this command on a machine that has Slurm."
        )


def _call(program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    _require(program)
    try:
        result = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="surrogateescape",
            env=environment.for_sbatch() | credentials.for_a_child()
            if program == "sbatch"
            else environment.for_questions(),
            timeout=120,
        )
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"`{program}` did not answer within two minutes.") from None
    # scancel exits 0 after some errors.
    if (result.returncode or program == "scancel") and _PASSING.search(result.stderr):
        raise NoAnswerError(f"`{program}` failed: {result.stderr.strip()}")
    return result


def _checked(result: subprocess.CompletedProcess[str]) -> str:
    if result.returncode:
        raise RunError(f"`{result.args[0]}` failed: {result.stderr.strip()}")
    return result.stdout


def _on(clusters: str) -> list[str]:
    return [f"--clusters={clusters}"] if clusters else []


def states(ids: Iterable[str]) -> dict[str, JobState]:
    """The state of each of these jobs that is still in the queue."""
    bases: dict[str, set[str]] = {}
    for each in ids:
        bases.setdefault(each.rpartition(":")[0], set()).add(local_id(each).partition("_")[0])
    found = {}
    for cluster, own in bases.items():
        options = "--noheader", "--array", "--format=%i %T %r", f"--jobs={','.join(sorted(own))}"
        result = _call("squeue", *options, *_on(cluster))
        if "Invalid job id" not in result.stderr:  # Otherwise the jobs left the queue long ago.
            for job, *state in re.findall(r"^(\d\S*) (\S+) (.*)", _checked(result), re.MULTILINE):
                found[f"{cluster}:{job}" if cluster else job] = JobState(*state)
    return found


def largest_node(options: layout.Options) -> int:
    """The most GPUs on one node of the job's partition, or 0 if Slurm cannot say."""
    partition = options.get("partition") or os.environ.get("SBATCH_PARTITION")
    chosen = [f"--partition={partition}"] if partition else []
    try:
        found = _call(
            "sinfo", "--noheader", "--format=%P %G", *chosen, *_on(options.get("clusters") or "")
        )
    except RunError:
        return 0
    # A star marks the default partition, and the brackets hold sockets.
    rows = [re.sub(r"\(.*?\)", "", line).partition(" ") for line in found.stdout.splitlines()]
    counts = (layout.count(gres, "gpu") for name, _, gres in rows if partition or name[-1:] == "*")
    return max(counts, default=0)


def is_cut_off(job: str, state: JobState | None) -> bool:
    """Whether Slurm is ending the job for good, although nobody has cancelled it."""
    if state is None or state.state != "COMPLETING":
        return False
    if state.reason == "TimeLimit":
        return True
    # Preemption with PreemptMode=CANCEL looks like scancel, except that EndTime equals PreemptTime.
    # After a scancel in the grace time EndTime is later, and a job that is being requeued has none.
    times = _call("squeue", "--noheader", "--Format=PreemptTime:30,EndTime:30", f"--jobs={job}")
    return bool(re.match(r"(\d\S+) +\1\s", times.stdout))


def submit(script: str, arguments: Sequence[str]) -> str:
    """Queue the script once, even if an answer is lost. Returns the job's id."""
    _require("sbatch")
    # squeue shows the name of a job's script, so this name lets us find the job again.
    name = f"runmgr-{xxhash.xxh3_64_hexdigest(script.encode(errors='surrogateescape'))}.sbatch"
    with failing_to("hand the script to sbatch"), tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, name)).write_text(script, errors="surrogateescape")
        is_sent = False

        def send() -> str:
            nonlocal is_sent
            if job := _queued_as(name, _clusters(arguments)):
                return job
            is_sent = True
            return _send(path, arguments)

        try:
            return patiently(send, PATIENCE)
        except NoAnswerError as error:
            outcome = "The job may have been queued" if is_sent else "The job was not queued"
            raise RunError(
                f"{error}\n{outcome}. Repeat this command when Slurm answers again; "
                "it will not queue a second one."
            ) from None


def _send(script: Path, arguments: Sequence[str]) -> str:
    result = _call("sbatch", "--parsable", *arguments, str(script))
    if result.returncode:
        raise ConfigError(f"Slurm refused the job: {result.stderr.strip()}")
    # A site's wrapper may print more, and --quiet or --test-only prints no id.
    if answers := re.findall(r"(?:^|job )(\d+)(?:;(\S+))?$", result.stdout, re.MULTILINE):
        job, cluster = answers[-1]
        return f"{cluster}:{job}" if cluster else str(job)
    if job := _queued_as(script.name, _clusters(arguments)):
        return str(job)
    raise ConfigError(f"Slurm has queued no job. {result.stderr.strip()}".strip())


def _clusters(arguments: Sequence[str]) -> str:
    """The clusters that sbatch will choose among, or "" if none is named."""
    variables = environment.for_sbatch()
    named = [variables.get("SLURM_CLUSTERS"), variables.get("SBATCH_CLUSTERS")]
    named += [each.partition("=")[2] for each in arguments if re.match("--clusters?=", each)]
    return next(filter(None, reversed(named)), "")


def _queued_as(script_name: str, clusters: str) -> str | None:
    options = "--me", "--all", "--states=PENDING,CONFIGURING,RUNNING,SUSPENDED", "--format=%F %o"
    prefix = ""
    # An error from squeue is ignored, as sbatch will give a better one.
    for line in _call("squeue", *options, *_on(clusters)).stdout.splitlines():
        if line.startswith("CLUSTER: "):
            prefix = f"{line.split()[1]}:"
        elif line.endswith(f"/{script_name}"):
            return prefix + line.split()[0]
    return None


def requeue(job: str) -> None:
    """Requeue a job. Called from inside that job."""
    _checked(_call("scontrol", "requeue", job))


def cancel_command(job: str) -> list[str]:
    return ["scancel", *_on(job.rpartition(":")[0]), local_id(job)]


def cancel(job: str) -> None:
    _checked(_call(*cancel_command(job)))
