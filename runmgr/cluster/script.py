"""The batch script. Whatever the user wrote goes into it quoted, except their set-up lines."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from runmgr.cluster import environment, layout, slurm
from runmgr.cluster.layout import Options
from runmgr.cluster.retries import SUPERVISED
from runmgr.config.settings import SlurmSettings
from runmgr.errors import EXIT_STOPPED
from runmgr.store.paths import RunFolder

# sbatch has quoting rules of its own, and none for a newline.
_FITS_DIRECTIVE = re.compile(r"[\w@%+=:,./\[\]&|-]*", re.ASCII)

_BODY = """\
{choose_run}
runmgr=({python} -P -m runmgr)
exec >>"$run/logs/slurm.log" 2>&1
cd {directory} || exit 1

# Slurm does not requeue a job that ends by itself, nor one that is out of time.
# `runmgr requeue` does, if the run was interrupted, or has crashed and has retries left.
export {supervised}=1
requeue() {{ (trap '' TERM {signal} && exec "${{runmgr[@]}}" requeue "$run" "$@"); }}
trap : {signal}
# At the time limit, do not wait for the save: this shell may be killed before it ends.
trap 'requeue --if-out-of-time' TERM

# Some versions of srun do not inherit cpus-per-task. Any value confines each rank to that many.
if [[ -n $SLURM_CPUS_PER_TASK ]]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi
# The ranks get this shell's variables, even if the job got none of the submitter's.
export SLURM_EXPORT_ENV=ALL
{setup}
began=$run/.began-$SLURM_JOB_ID
srun --unbuffered --wait=60 --kill-on-bad-exit=0 \\
  /bin/sh -c 'true >"$0"; exec "$@"' "$began" "${{runmgr[@]}}" resume "$run"{frozen} &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?
# If srun started no rank, as when the controller is too busy, that is no fault of the run.
if rm "$began" 2>/dev/null; then requeue --status "$status"; else requeue --status {stopped}; fi
exit "$status"
"""


class Script(NamedTuple):
    """What sbatch is given."""

    text: str
    # Every option again, as SBATCH_ variables override directives, and some values fit in none.
    arguments: list[str]


def _seconds(limit: str) -> int | None:
    """A time limit in seconds, from any of Slurm's six forms."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(a * b for a, b in zip(parts, units, strict=False))


def _log_pattern(path: Path) -> str:
    # In a file name Slurm expands %, unless there is a backslash, which it then removes.
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def _inherited(options: Options) -> Options:
    """The time limit and GPUs that SBATCH_ variables set, as other options depend on them."""
    variables = {"SBATCH_TIMELIMIT": "time"} | environment.GPU_OPTIONS
    found: Options = {
        option: value for name, option in variables.items() if (value := os.environ.get(name))
    }
    # Two ways of asking for GPUs would conflict.
    asks = "gpus", "gpus-per-node", "gpus-per-socket"
    if any(each in options for each in asks) or layout.count(options.get("gres"), "gpu"):
        others = [
            each for each in (found.get("gres") or "").split(",") if not layout.count(each, "gpu")
        ]
        found = {"time": found.get("time"), "gres": ",".join(others)}
    return {option: value for option, value in found.items() if value}


def _options(folders: Sequence[RunFolder], name: str, settings: SlurmSettings) -> Options:
    given = dict(settings.options)
    options: Options = {"job-name": name, **_inherited(given), **given}
    options |= layout.ranks(options, slurm.largest_node)
    # A warning that comes as the job starts would leave it no time to train.
    limit = _seconds(options.get("time") or "")
    lead_time = min(settings.lead_time, limit // 4) if limit else settings.lead_time
    options |= {"signal": f"{settings.signal}@{lead_time}", "requeue": None, "open-mode": "append"}
    options["output"] = _log_pattern(folders[0].job_log)
    if len(folders) > 1:
        options["array"] = f"0-{len(folders) - 1}"
    return options


def compose(
    folders: Sequence[RunFolder], name: str, settings: SlurmSettings, frozen: bool
) -> Script:
    """The script for these runs: a plain job for one, and a job array for several."""
    arguments = [
        f"--{option}" if value is None else f"--{option}={value}"
        for option, value in _options(folders, name, settings).items()
    ]
    fitting = list(filter(_FITS_DIRECTIVE.fullmatch, arguments))
    lines = ["#!/bin/bash", *(f"#SBATCH {argument}" for argument in fitting)]
    lines += [f"# Also given to sbatch: {each!r}" for each in arguments if each not in fitting]

    paths = [shlex.quote(str(folder.path)) for folder in folders]
    listing = "".join(f"  {path}\n" for path in paths)
    body = _BODY.format(
        choose_run=f"run={paths[0]}"
        if len(paths) == 1
        else f"runs=(\n{listing})\nrun=${{runs[$SLURM_ARRAY_TASK_ID]}}",
        python=shlex.quote(sys.executable),
        directory=shlex.quote(str(Path.cwd())),
        signal=settings.signal,
        supervised=SUPERVISED,
        stopped=EXIT_STOPPED,
        setup="".join(f"\n{line}" for line in settings.setup) + "\n" * bool(settings.setup),
        frozen=" --frozen" if frozen else "",
    )
    return Script("\n".join(lines) + "\n\n" + body, arguments)
