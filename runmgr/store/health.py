"""What a run's folder tells of training that has gone wrong: weights that are NaN, and stalls."""

import shlex
from collections.abc import Sequence
from typing import Any

from runmgr.store.catalog import Entry
from runmgr.store.paths import RunFolder, shown
from runmgr.store.record import RunRecord


def divergence(folder: RunFolder, entries: Sequence[Entry]) -> dict[str, Any] | None:
    """None if the weights in the last of these checkpoints are finite."""
    if not entries or not (found := entries[-1].manifest.not_finite):
        return None
    sound = next((each for each in reversed(entries) if not each.manifest.not_finite), None)
    command = None
    if sound:
        # RUN@STEP means the newest checkpoint of that step.
        source = f"{folder.argument()}@{sound.manifest.step}"
        if sound.manifest.step == found.since:
            source = shlex.quote(shown(sound.path))
        command = f"runmgr fork {source} --name NAME"
    return found._asdict() | {"last_finite": sound and sound.manifest.step, "fork": command}


def describe(run: object, found: dict[str, Any]) -> str:
    """`found` is from `divergence`."""
    text = f"The weights of {run} are not finite from step {found['since']} on ({found['tensor']})."
    if not found["fork"]:
        return f"{text} It has no checkpoint from before that."
    return (
        f"{text} The checkpoint of step {found['last_finite']} is finite, and is kept.\n"
        f"Go back to it, adding any changes such as lr=1e-4:  {found['fork']}"
    )


def summary(
    folder: RunFolder, record: RunRecord, state: str, entries: Sequence[Entry]
) -> dict[str, Any]:
    return {
        "stalled_since": record.attempts[-1].stalled_since if state == "running" else None,
        "not_finite": divergence(folder, entries),
    }
