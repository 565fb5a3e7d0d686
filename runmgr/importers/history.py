"""Writing foreign checkpoints into a new run, oldest first. One is in memory at a time."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from runmgr.config import yaml_io
from runmgr.config.hparams import SETTINGS_KEY, Values, plain
from runmgr.errors import CheckpointError
from runmgr.importers import sources
from runmgr.importers.foreign import Foreign
from runmgr.messages import warn
from runmgr.resume.position import Position
from runmgr.state import snapshot
from runmgr.state.compare import fingerprint
from runmgr.state.objects import MODULE
from runmgr.state.tracker import Stored, Tracker
from runmgr.store import commit, files
from runmgr.store.log_writer import LogWriter
from runmgr.store.manifest import Manifest
from runmgr.store.paths import RunFolder


@dataclass
class _Found:
    """What is known of a checkpoint without keeping its tensors."""

    path: Path
    format: str
    step: int
    epochs_done: int
    created: datetime
    metrics: dict[str, float]
    weights: str  # Their fingerprint.
    states: int


def _survey(source: Path) -> list[_Found]:
    found, failures = [], []
    for path in sources.find(source):
        try:
            foreign = sources.read(path)
        except CheckpointError as error:
            failures.append(str(error))
            continue
        found.append(
            _Found(
                path,
                foreign.format,
                (foreign.optimizer_steps() or 0) if foreign.step is None else foreign.step,
                foreign.epochs_done,
                sources.saved_at(path),
                foreign.metrics,
                fingerprint(foreign.weights),
                len(foreign.states),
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
    """By epoch first, as some formats count their steps within it."""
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
    """With the two keys that mean something to us moved aside, unless they mean the same."""
    values = plain(foreign.hparams)
    if SETTINGS_KEY in values:
        values[f"imported_{SETTINGS_KEY}"] = values.pop(SETTINGS_KEY)
    if type(values.get("seed", 0)) is not int:
        values["imported_seed"] = values.pop("seed")
    return values


def write_history(source: Path, folder: RunFolder, run_id: str) -> tuple[Values, str]:
    """Returns the newest checkpoint's hyperparameters, and its format."""
    history = _in_order(_survey(source))
    values = _hparams(sources.read(history[-1].path))
    writer, logged = LogWriter(folder, 0, values, files.unfenced), -1
    for found in history:
        foreign, step = sources.read(found.path), found.step
        for at, row in sorted((foreign.log | {step: found.metrics}).items()):
            if row and logged < at <= step:
                writer.add_row(at, row, found.created.timestamp())
        logged = max(logged, step)

        tracker = Tracker()
        states = {"model": (MODULE, foreign.weights)} | foreign.states
        tracker.carried = {
            name: Stored(kind, state, {}, None, None) for name, (kind, state) in states.items()
        }
        done = found.epochs_done
        position = Position(step=step, epoch=done, epoch_of_step=max(0, done - 1), passes=done)
        rng = None if foreign.torch_rng is None else {"torch": foreign.torch_rng}
        capture = tracker.capture({"position": position.to_record(), "rng": rng, "imported": True})
        staging = folder.checkpoints / files.scratch_name()
        manifest = Manifest(
            name="",
            run=run_id,
            step=step,
            epoch=position.epoch_of_step,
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
    return values, history[-1].format
