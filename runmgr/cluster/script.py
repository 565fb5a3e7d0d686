"""The batch script. Whatever the user wrote goes into it quoted, except their set-up lines."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from runmgr.config.settings import SlurmSettings
from runmgr.store.paths import RunFolder

# sbatch has quoting rules of its own, and none for a newline.
_FITS_DIRECTIVE = re.compile(r"[\w@%+=:,./\[\]&|-]*", re.ASCII)

_BODY = """\
{choose_run}
runmgr=({python} -P -m runmgr)
exec >>"$run/logs/slurm.log" 2>&1
cd {directory} || exit 1

# Slurm does not requeue a job that ends by itself, nor one that is out of time.
# `runmgr requeue` does, unless the run finished, failed, or was cancelled or stopped.
requeue() {{ (trap '' TERM {signal} && exec "${{runmgr[@]}}" requeue "$run" "$@"); }}
trap : {signal}
# At the time limit, do not wait for the save: this shell may be killed before it ends.
trap 'requeue --if-out-of-time' TERM
{setup}
export SRUN_CPUS_PER_TASK=${{SLURM_CPUS_PER_TASK:-1}}
srun --unbuffered --wait=60 "${{runmgr[@]}}" resume "$run"{frozen} &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?
requeue --status "$status"
exit "$status"
"""


class Script(NamedTuple):
    text: str
    arguments: list[str]  # For sbatch: the options that a directive cannot hold.


def _seconds(limit: str) -> int | None:
    """Of a time limit, in any of Slurm's six forms."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(a * b for a, b in zip(parts, units, strict=False))


def _log_pattern(path: Path) -> str:
    # In a file name Slurm expands %, unless there is a backslash, which it then removes.
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def _options(
    folders: Sequence[RunFolder], name: str, settings: SlurmSettings
) -> dict[str, str | None]:
    options: dict[str, str | None] = {"job-name": name, **dict(settings.options)}
    if not any(option.startswith("ntasks") for option in options):
        for gpus, tasks in (("gpus-per-node", "ntasks-per-node"), ("gpus", "ntasks")):
            if count := options.get(gpus):  # One rank for each GPU.
                options[tasks] = count.rpartition(":")[2]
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
    """One run is a job; several are an array."""
    lines, arguments = ["#!/bin/bash"], []
    for option, value in _options(folders, name, settings).items():
        argument = f"--{option}" if value is None else f"--{option}={value}"
        if _FITS_DIRECTIVE.fullmatch(argument):
            lines.append(f"#SBATCH {argument}")
        else:
            arguments.append(argument)
    lines += [f"# Also given to sbatch: {argument!r}" for argument in arguments]

    paths = [shlex.quote(str(folder.path)) for folder in folders]
    listing = "".join(f"  {path}\n" for path in paths)
    body = _BODY.format(
        choose_run=f"run={paths[0]}"
        if len(paths) == 1
        else f"runs=(\n{listing})\nrun=${{runs[$SLURM_ARRAY_TASK_ID]}}",
        python=shlex.quote(sys.executable),
        directory=shlex.quote(str(Path.cwd())),
        signal=settings.signal,
        setup="".join(f"\n{line}" for line in settings.setup) + "\n" * bool(settings.setup),
        frozen=" --frozen" if frozen else "",
    )
    return Script("\n".join(lines) + "\n\n" + body, arguments)
