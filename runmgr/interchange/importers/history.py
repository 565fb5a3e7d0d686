"""Writing foreign checkpoints into a new run, oldest first. One is in memory at a time."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from runmgr.config import yaml_io
from runmgr.config.hparams import SETTINGS_KEY, Values, plain
from runmgr.errors import CheckpointError
from runmgr.interchange.importers import sources
from runmgr.interchange.importers.foreign import Foreign
from runmgr.messages import listed, notice, warn
from runmgr.objects.compare import fingerprint
from runmgr.store import commit, files
from runmgr.store.log_writer import LogWriter
from runmgr.store.manifest import Manifest
from runmgr.store.paths import RunFolder
from runmgr.tensors import snapshot
from runmgr.tracked.kinds.base import MODULE
from runmgr.tracked.tracker import Stored, Tracker


@dataclass
class _Found:
    """What is known of a checkpoint without keeping its tensors."""

    path: Path
    format: str
    step: int
    epochs_done: int
    created: datetime
    metrics: dict[str, float]
    weights: str  # The fingerprint of the weights.
    states: int
    keys: int  # A hash of the weights' keys.
    has_step: bool
    left_out: list[str]


class Imported(NamedTuple):
    """The newest checkpoint's hyperparameters and format, and what any of them left out."""

    values: Values
    format: str
    left_out: list[str]


def _survey(source: Path) -> list[_Found]:
    found, failures = [], []
    for path in sources.find(source):
        try:
            foreign = sources.read(path)
        except CheckpointError as error:
            failures.append(str(error))
            continue
        step = foreign.optimizer_steps() if foreign.step is None else foreign.step
        modules = [state for kind, state in foreign.states.values() if kind == MODULE]
        weights = [foreign.weights] if foreign.weights else modules
        found.append(
            _Found(
                path,
                foreign.format,
                step or 0,
                foreign.epochs_done,
                sources.saved_at(path),
                foreign.metrics,
                fingerprint(weights),
                len(foreign.states),
                hash(frozenset(key for each in weights for key in each)),
                step is not None,
                foreign.left_out,
            )
        )
    if not found:
        raise CheckpointError(
            "\n".join(failures) or f"{source} holds no checkpoint in a known format."
        )
    for failure in failures:
        warn(f"Left out: {failure}")
    return found


def _in_order(found: list[_Found]) -> list[_Found]:
    """Oldest first, without duplicates. Sorted by epoch, as some formats count steps within one."""
    ordered: list[_Found] = []
    for each in sorted(found, key=lambda each: (each.epochs_done, each.step)):
        last = ordered[-1] if ordered else None
        if last and (last.step, last.weights) == (each.step, each.weights):
            # One moment under two names, such as `best` and `last`.
            ordered[-1] = max(last, each, key=lambda one: (one.states, one.epochs_done))
            ordered[-1].metrics = last.metrics | each.metrics
        else:
            ordered.append(each)
    return ordered


def _hparams(foreign: Foreign) -> Values:
    """The hyperparameters, with `runmgr` and a `seed` that is not an integer renamed."""
    values = plain(foreign.hparams)
    if SETTINGS_KEY in values:
        values[f"imported_{SETTINGS_KEY}"] = values.pop(SETTINGS_KEY)
    if type(values.get("seed", 0)) is not int:
        values["imported_seed"] = values.pop("seed")
    return values


def _report(history: list[_Found], latest: Foreign, left_out: list[str]) -> None:
    """Say all that would otherwise come as a surprise."""
    newest = history[-1]
    if others := [each.path for each in history if each.keys != newest.keys]:
        warn(
            f"These files hold other keys than {newest.path}, which is now the run's latest "
            f"checkpoint: {listed(others)}. If they are different models, import each one "
            "separately."
        )
    if left_out:
        notice(f"Left out: {listed(left_out, 100)}")
    if not newest.has_step and (latest.states or len(history) > 1):
        notice(f"{newest.path} does not say how many steps were trained, so it counts as step 0.")
    if latest.is_mid_epoch:
        notice(
            f"Step {newest.step} is in the middle of epoch {newest.epochs_done}, counting from 0. "
            "Training goes on from the start of that epoch's data."
        )
    for note in latest.notes:
        notice(note)


def _stored(foreign: Foreign) -> dict[str, Stored]:
    states = ({"model": (MODULE, foreign.weights)} if foreign.weights else {}) | foreign.states
    stored = {name: Stored(kind, state, {}, None, None) for name, (kind, state) in states.items()}
    for name, keys in foreign.trained.items():
        if name in stored and all(key in foreign.weights for key in keys):
            stored[name].extras["names"] = "\0".join(f"model/{key}" for key in keys)
    return stored


def write_history(source: Path, folder: RunFolder, run_id: str) -> Imported:
    surveyed = _survey(source)
    history = _in_order(surveyed)
    values = _hparams(sources.read(history[-1].path))
    writer, logged = LogWriter(folder, 0, values, files.unfenced), -1
    for found in history:
        foreign, step = sources.read(found.path), found.step
        for at, row in sorted((foreign.log | {step: found.metrics}).items()):
            if row and logged < at <= step:
                writer.add_row(at, row, found.created.timestamp())
        logged = max(logged, step)

        tracker = Tracker()
        tracker.carried = _stored(foreign)
        done = found.epochs_done
        position = {"step": step, "epoch": done, "last_epoch": max(0, done - 1), "passes": done}
        loop = {"position": position, "rng": foreign.rng or None, "imported": True}
        capture = tracker.capture(loop | {"published": foreign.published})
        staging = folder.checkpoints / files.scratch_name()
        manifest = Manifest(
            name="",
            run=run_id,
            step=step,
            epoch=position["last_epoch"],
            created=found.created,
            metrics=found.metrics,
            objects=capture.kinds,
            files=commit.stage(staging, snapshot.stream_files(capture.documents)),
            hparams=yaml_io.dump(_hparams(foreign)),
            logs=writer.lengths(),
        )
        commit.commit(folder, staging, manifest, files.unfenced)
    writer.flush()
    writer.sync()
    left_out = list(dict.fromkeys(name for each in surveyed for name in each.left_out))
    _report(history, foreign, left_out)
    return Imported(values, history[-1].format, left_out)
