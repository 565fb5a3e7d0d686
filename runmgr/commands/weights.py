"""`export` and `average`: weights that need no runmgr."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runmgr.checkpoint import (
    Checkpoint,
    find_checkpoint,
    list_checkpoints,
    names_checkpoint,
    rank_checkpoints,
)
from runmgr.errors import ConfigError
from runmgr.messages import listed, notice
from runmgr.state.average import Average
from runmgr.state.weights import check_output, write_weights
from runmgr.store.paths import PathLike, find_run, shown


def export(
    checkpoint: PathLike,
    output: PathLike,
    *,
    module: str | None = None,
    root: PathLike | None = None,
) -> None:
    """Write a module's weights, or a dict of tensors, as `.safetensors` or as a plain `.pt`."""
    check_output(Path(output))
    source = find_checkpoint(checkpoint, root)
    write_weights(Path(output), source._weights(source._module_name(module)))


def average(
    sources: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    *,
    last: int | None = None,
    best: int | None = None,
    module: str | None = None,
    root: PathLike | None = None,
) -> dict[str, Any]:
    """The mean weights of a run's `last` or `best` N checkpoints, or of the checkpoints named.

    Integer and bool buffers are those of the checkpoint with the highest step.
    """
    if output is not None:
        check_output(Path(output))
    named = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    chosen = sorted(_chosen(named, last, best, root), key=lambda each: each.step)
    notice(f"averaging steps {listed((each.step for each in chosen), 20)}")
    total = Average()
    for checkpoint in chosen:
        total.add(checkpoint.load(checkpoint._module_name(module)), shown(checkpoint.path))
    weights = total.result()
    if output is not None:
        write_weights(Path(output), weights)
    return weights


def _chosen(
    named: list[PathLike], last: int | None, best: int | None, root: PathLike | None
) -> list[Checkpoint]:
    count = best if last is None else last
    if count is None and (len(named) > 1 or (named and names_checkpoint(named[0], root))):
        return [find_checkpoint(each, root) for each in named]
    if count is None or count < 1 or len(named) != 1 or None not in (last, best):
        raise ConfigError("Name one run with --last N or --best N, or else several checkpoints.")
    folder = find_run(named[0], root)
    # One per step, or a moment that was saved twice would count double.
    found = list({each.step: each for each in list_checkpoints(folder)}.values())
    found = rank_checkpoints(folder, found, None, None) if best else found[::-1]
    if len(found) < count:
        setting = "keep_best" if best else "keep_last"
        raise ConfigError(
            f"{folder} has {len(found)} such checkpoints, not {count}. runmgr.{setting} keeps more."
        )
    return found[:count]
