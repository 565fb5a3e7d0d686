"""A saved checkpoint, and the ways to name one."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runmgr.config.direction import direction
from runmgr.config.hparams import Hparams
from runmgr.config.settings import read_settings
from runmgr.errors import CheckpointError, ConfigError
from runmgr.messages import failing_to, listed, number, suggestion, warn
from runmgr.store import annotating, catalog, retention
from runmgr.store.annotations import Annotations, read_annotations
from runmgr.store.manifest import Manifest, read_manifest
from runmgr.store.paths import (
    MANIFEST,
    TRAINER_STATE,
    PathLike,
    RunFolder,
    existing_run,
    find_run,
    shown,
    split_reference,
    state_file,
)
from runmgr.store.record import read_record, status
from runmgr.store.snapshot import checkpoint_hparams, read_snapshot
from runmgr.store.verifier import Verifier

if TYPE_CHECKING:
    from torch import nn

    from runmgr.tracked.transfer import LoadReport


class Checkpoint:
    """One saved moment of a run. It needs no lock and no write access."""

    def __init__(self, path: PathLike, _manifest: Manifest | None = None) -> None:
        self.path = Path(path)
        if _manifest is None:
            if not self.path.is_dir():
                raise CheckpointError(f"{path} is not a checkpoint's folder.")
            with failing_to(f"read {path}"):
                _manifest = read_manifest(self.path)
            if folder := _run_around(self.path, _manifest):
                _manifest = read_annotations(folder).scored(_manifest)
        self._manifest = _manifest
        self._annotations: Annotations | None = None  # A follower shares what it has read.
        self._on_load: Callable[[], None] | None = None  # For the attempt that listed it.

    @property
    def step(self) -> int:
        return self._manifest.step

    @property
    def epoch(self) -> int:
        """The epoch that its last step belongs to."""
        return self._manifest.epoch

    @property
    def created(self) -> datetime:
        return self._manifest.created

    @property
    def metrics(self) -> dict[str, float]:
        """What was logged at its own step, and what `add_metrics` had added when it was listed."""
        return dict(self._manifest.metrics)

    @property
    def hparams(self) -> Hparams:
        """The hyperparameters in force when it was saved."""
        return Hparams(checkpoint_hparams(self._manifest))

    def load(self, name: str | None = None) -> Any:
        """The state of a tracked object, on the CPU: by default `model`, or the only module."""
        from runmgr.tracked import plain_data
        from runmgr.tracked.reader import Saved

        if self._on_load:
            self._on_load()
        name = self._default_name() if name is None else name
        with failing_to(f"read {shown(self.path)}"):
            state = plain_data.read(Saved(self.path, self._manifest), name)
        if state is plain_data.MISSING:
            raise self._lacks(f"It has no {name}")
        return state

    def load_into(
        self,
        module: "nn.Module",
        name: str | None = None,
        *,
        ignore_layers: Iterable[str] | str = (),
        skip_mismatched: bool = False,
        strict: bool = False,
    ) -> "LoadReport":
        """Copy a module's weights into `module`, wherever that lies, and report on the keys.

        Keys on one side only are a warning, or with `strict` an error. Another shape is an error,
        unless `skip_mismatched` is set or one of the globs in `ignore_layers` covers it.
        """
        from runmgr.tracked.transfer import load_weights

        if self._on_load:
            self._on_load()
        source = shown(self.path)
        with failing_to(f"read {source}"):
            weights = self._read(self._module_name(name))
            report = load_weights(module, weights, source, ignore_layers, skip_mismatched, strict)
        if report.missing or report.unexpected:
            warn(f"{source}: {report}")
        return report

    def add_metrics(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Record scores that were computed afterwards, also while the run trains.

        They count for `best`, `history` and retention, and replace metrics of the same names.
        """
        if not (numbers := _numbers({} if metrics is None else metrics, named)):
            return
        annotations = self._annotations_of_run()
        annotating.score(annotations, self._manifest, numbers)
        self._manifest = annotations.scored(self._manifest)
        from runmgr.store.log_writer import write_later_scores

        with failing_to(f"write the logs of {annotations.folder}"):
            write_later_scores(annotations.folder, self.step, numbers)
        # A running attempt sends them itself. It records its end before its last upload.
        if status(annotations.folder, read_record(annotations.folder)) != "running":
            from runmgr.mirror.annotations import send

            send(annotations)

    def _annotations_of_run(self) -> Annotations:
        """Up to date, and to be added to."""
        folder = _run_around(self.path, self._manifest)
        if not folder or read_record(folder).id not in (None, self._manifest.run):
            raise CheckpointError(
                f"{shown(self.path)} is a copy that lies outside its run, and pins and metrics are "
                "kept with the run. Use the original, or make a run of the copy with `runmgr fork`."
            )
        self._annotations = self._annotations or Annotations(folder)
        self._annotations.refresh()
        return self._annotations

    def verify(self) -> None:
        """Raise DamagedCheckpointError unless every file matches its hash."""
        self._verify(Verifier())

    def _verify(self, verifier: Verifier) -> None:
        with failing_to(f"read {shown(self.path)}"):
            manifest = read_manifest(self.path)
            for name in manifest.files:
                verifier.verify(self.path, name, manifest)

    def _modules(self) -> list[str]:
        return [name for name, kind in self._manifest.objects.items() if kind == "module"]

    def _module_name(self, name: str | None) -> str:
        modules = self._modules()
        if name is None and (default := main_module(modules)):
            return default
        owners = [each for each, kind in self._manifest.objects.items() if kind == "container"]
        if name is None and not modules:
            roots = [each for each in owners if not each.startswith(tuple(f"{o}." for o in owners))]
            name = main_module(roots)
        if name and (name in modules or any(f"{name}.".startswith(f"{o}.") for o in owners)):
            return name
        which = "Name one of its modules" if name is None else f"It has no module {name}, only"
        raise CheckpointError(f"{shown(self.path)}: {which}: {listed(modules, 20)}.")

    def _lacks(self, which: str) -> CheckpointError:
        names = listed(self._manifest.objects, 20)
        return CheckpointError(f"{shown(self.path)}: {which}. It holds: {names}.")

    def _default_name(self) -> str:
        name = "model" if "model" in self._manifest.objects else main_module(self._modules())
        if name is None:
            raise self._lacks("Say which object to load")
        return name

    def _read(self, name: str) -> Any:
        """A module's state, with its shards still to be read."""
        from runmgr.tracked.reader import Saved

        if name not in self._modules():
            return self._weights(name)
        return Saved(self.path, self._manifest).only(name)

    def _weights(self, name: str) -> dict[str, Any]:
        """Those of a module, or of a tracked dict of tensors under keys joined by dots."""
        from runmgr.objects.compare import tensors_in

        state = self.load(name)
        if name in self._modules():
            return state
        if not (found := {key[1:]: tensor for key, tensor in tensors_in(state, "") if key}):
            raise CheckpointError(f"{shown(self.path)}: {name} is no module or dict of tensors.")
        return found

    def _description(self, name: str) -> dict[str, Any]:
        """What `tracked/published.py` recorded of a module, or what `import` found beside it."""
        from runmgr.tracked.reader import Saved

        with failing_to(f"read {shown(self.path)}"):
            saved = Saved(self.path, self._manifest)
            tree = saved._read(state_file(TRAINER_STATE), wanted=lambda tensor: False).tree
        own = tree.get("extras", {}).get(name, {}).get("published")
        return json.loads(own or saved.get("loop", "published", {}).get(name) or "{}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> str:
        return os.path.abspath(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.path, self._manifest)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r})"


def _run_around(path: Path, manifest: Manifest) -> RunFolder | None:
    """The run among whose checkpoints this lies. `path` may be a link to it."""
    for each in (Path(os.path.abspath(path)), path.resolve()):
        folder = RunFolder(each.parent.parent)
        if each == folder.checkpoints / manifest.name and folder.exists():
            return folder
    return None


def _numbers(metrics: Mapping[str, Any], named: dict[str, Any]) -> dict[str, float]:
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise ConfigError("add_metrics takes name=value, or one mapping whose keys are text.")
    numbers = {}
    for name, value in {**metrics, **named}.items():
        if name == "step":
            raise ConfigError("add_metrics: `step` is the checkpoint's own. Use another name.")
        if name.encode(errors="ignore").decode() != name:
            raise ConfigError("A metric's name must be valid text.")
        shape = getattr(value, "shape", None)  # Tensors and arrays, without importing either.
        number = value.item() if shape is not None and math.prod(shape) == 1 else value
        if not (isinstance(number, float) or (isinstance(number, int) and abs(number) < 1e300)):
            kind = type(value).__name__ + (f" of shape {list(shape)}" if shape else "")
            raise ConfigError(f"Cannot add the metric {name}: it is a {kind}, not one number.")
        numbers[name] = number
    return numbers


def main_module(names: list[str]) -> str | None:
    return "model" if "model" in names else names[0] if len(names) == 1 else None


def list_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    found = catalog.scan(folder)
    for error in found.broken.values():
        warn(str(error))
    return [Checkpoint(*entry) for entry in found.entries]


def rank_checkpoints(
    folder: RunFolder, checkpoints: list[Checkpoint], metric: str | None, mode: str | None
) -> list[Checkpoint]:
    """Best first, leaving out those without the metric."""
    if not checkpoints:
        return []
    settings = read_settings(read_snapshot(folder) or {})
    if mode not in (None, "min", "max"):
        raise ConfigError(f"The mode must be min or max; found {mode!r}.")
    if not (metric := metric or settings.best_metric):
        raise ConfigError(
            f"{folder} has no runmgr.best_metric, so name a metric. "
            f"Its latest checkpoint has: {listed(checkpoints[-1].metrics)}."
        )
    is_set = settings.best_metric == metric or (
        not settings.best_metric and settings.best_mode == "max"
    )
    mode = mode or (settings.best_mode if is_set else direction(metric) or "min")
    order = retention.ranked(checkpoints, settings._replace(best_metric=metric, best_mode=mode))
    ranked = [checkpoints[index] for index in order]
    if ranked and (extremes := read_record(folder).pruned.get(metric)):
        kept, gone = ranked[0].metrics[metric], extremes[mode == "max"]
        if gone > kept if mode == "max" else gone < kept:
            warn(
                f"The best {metric} that {folder} still has is {number(kept)}. A checkpoint with "
                f"{number(gone)} has been pruned. To keep the best, set "
                f"runmgr.best_metric: {metric}"
            )
    return ranked


def names_checkpoint(reference: PathLike, root: PathLike | None) -> bool:
    """Whether this picks one checkpoint, as against a whole run."""
    if existing_run(reference, root):
        return False
    return bool(split_reference(reference)[1]) or os.path.isfile(Path(reference, MANIFEST))


def find_checkpoint(reference: PathLike, root: PathLike | None = None) -> Checkpoint:
    """`RUN` (its latest), `RUN@best`, `RUN@STEP`, or a checkpoint's path."""
    if isinstance(reference, Checkpoint):
        return reference
    if os.path.isfile(Path(reference, MANIFEST)):
        return Checkpoint(os.path.abspath(reference))
    run, which = os.fspath(reference), "latest"
    if names_checkpoint(reference, root):
        run, which = split_reference(run)
    folder = find_run(run, root)
    checkpoints = list_checkpoints(folder)
    if not checkpoints:
        raise CheckpointError(f"{folder} has no checkpoint yet.")
    if which == "latest":
        return checkpoints[-1]
    if which == "best":
        if best := rank_checkpoints(folder, checkpoints, None, None):
            return best[0]
        raise CheckpointError(f"No checkpoint of {folder} has a value for its best_metric.")
    if at_step := [each for each in checkpoints if str(each.step) == which]:
        return at_step[-1]
    steps = listed(dict.fromkeys(each.step for each in reversed(checkpoints)), 12)
    hint = suggestion(which, ["best", "latest"])
    raise ConfigError(f"{folder} has no checkpoint @{which}.{hint} It has steps {steps}.")
