"""A run: its folder for reading, and `with run:` for training."""

import atexit
import functools
import heapq
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager, nullcontext, suppress
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from runmgr import credentials
from runmgr.checkpoint import Checkpoint, list_checkpoints, rank_checkpoints
from runmgr.config import experiment, hydra
from runmgr.config.hparams import Hparams, Values, plain
from runmgr.config.settings import read_settings, with_nested_settings
from runmgr.errors import ConfigError, RunError
from runmgr.messages import warn
from runmgr.store import launcher, logs
from runmgr.store.annotations import read_annotations
from runmgr.store.claim import Origin, note_script_failure
from runmgr.store.nearest import warn_if_missing
from runmgr.store.paths import PathLike, RunFolder, runs_root
from runmgr.store.snapshot import read_snapshot
from runmgr.streams import reopen_closed
from runmgr.usercode import is_users_file

if TYPE_CHECKING:
    import torch
    from torch.utils.tensorboard import SummaryWriter

    from runmgr.attempt.attempt import Attempt, Observer
    from runmgr.attempt.evaluation import Evaluation

_RESERVED = ("step", "strict", "wait", "per_rank")
_entered: list["Run"] = []
_turns: dict[Any, int] = {}  # How many runs a line that calls `Run()` has brought to their end.
_finished: list[tuple[int, RunFolder]] = []  # The latest, with the process that it was in.


_ended: dict[Path, tuple[int, str, float]] = {}  # In which process and folder, and when.


def send_late_files() -> None:
    """Mirror what the script has written into its runs after their `with` blocks."""
    while _ended:
        path, (process, directory, moment) = _ended.popitem()
        if process == os.getpid():
            from runmgr.mirror import upkeep

            with suppress(FileNotFoundError), chdir(directory):  # A mirror's path may be relative.
                upkeep.send_late_files(RunFolder(path), moment)


@atexit.register
def _at_exit() -> None:
    send_late_files()
    for process, folder in _finished if hasattr(sys, "last_value") else ():
        if process == os.getpid():
            note_script_failure(folder)


class Run:
    """A handle on a run's folder. It writes nothing and takes no lock until it is entered.

    `hparams` is a mapping, a dataclass, a Namespace, Hydra's config or the path of a YAML file. If
    they differ from those that the run was started with, entering it is refused, unless
    `allow_changes`.

    With no `path`, it is the run that the launcher named. Under plain `python`, it is named by the
    script and its arguments, under `./runs`.
    """

    def __init__(
        self, path: PathLike | None = None, hparams: Any = None, *, allow_changes: bool = False
    ) -> None:
        self._given = None if hparams is None else _values(hparams)
        self._launch = launcher.announced()
        self._site: tuple[Any, ...] | None = None  # Where it was made, if it has no path.
        if path is not None:
            self._folder = RunFolder(Path(path).expanduser())
        elif _entered and not self._launch:  # Inside an experiment's `main`.
            self._folder = RunFolder(_entered[0].path)
        else:
            name = read_settings(self._given or {}).name
            self._launch = launcher.for_this_process(name, allow_changes)
            self._folder, caller = self._launch.folder, sys._getframe(1)
            if is_users_file(caller.f_code.co_filename):
                self._site = caller.f_code, caller.f_lasti, self._launch.path
                if done := _turns.get(self._site):  # As for each fold, so it means another run.
                    self._folder = RunFolder(
                        f"{self.path}_{done + 1}", f"{self._launch.name}_{done + 1}"
                    )
        self._allow_changes = allow_changes
        # With hyperparameters or without a path, it is about to be trained, and so may be new.
        self._should_exist = path is not None and hparams is None
        self._origin = Origin()
        self._seeds = True  # Whether entering it may seed the global generators.
        self._observer: Observer | None = None
        self._attempt: Attempt | Evaluation | None = None
        self._exit = ExitStack()
        self._ranks = 0, 1  # This one and how many, in the latest attempt.

    def __repr__(self) -> str:
        return f"Run({str(self._folder)!r})"

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def hparams(self) -> Hparams:
        if self._attempt:
            return Hparams(self._revealed)
        values = read_snapshot(self._for_reading()) if self._given is None else self._given
        return Hparams(values or {})

    @functools.cached_property
    def _revealed(self) -> Values:
        assert self._attempt
        return dict(credentials.reveal_values(self._attempt.values, is_needed=True))

    @property
    def step(self) -> int:
        """Steps begun: 1 inside the first. Outside `with`, that of the latest checkpoint."""
        if self._attempt:
            return self._attempt.counts().step
        return latest.step if (latest := self.latest()) else 0

    @property
    def epoch(self) -> int:
        """Epochs completed: 0 inside the first. Outside `with`, that of the latest checkpoint."""
        if self._attempt:
            return self._attempt.counts().epoch
        return latest.epoch if (latest := self.latest()) else 0

    @property
    def device(self) -> "torch.device":
        """This rank's accelerator, or the CPU."""
        from runmgr.ranks.group import own_device

        return own_device()

    @property
    def rank(self) -> int:
        return self._ranks[0]

    @property
    def world_size(self) -> int:
        return self._ranks[1]

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        return self._listed(as_latest=False)

    def latest(self) -> Checkpoint | None:
        return next(reversed(self._listed(as_latest=True)), None)

    def _listed(self, as_latest: bool) -> list[Checkpoint]:
        if self._attempt:
            return self._attempt.checkpoints(as_latest)
        return list_checkpoints(self._for_reading())

    def _for_reading(self) -> RunFolder:
        """The folder. Warns once if it is missing, since a mistyped path reads as an empty run."""
        if self._should_exist and not self._attempt:
            self._should_exist = False
            warn_if_missing(self.path, "it reads as an empty run", runs_root(None))
        return self._folder

    def best(self, metric: str | None = None, mode: str | None = None) -> Checkpoint | None:
        """By `metric` (default: the setting `best_metric`), and `mode` (default: by its name)."""
        return next(iter(rank_checkpoints(self._folder, self.checkpoints(), metric, mode)), None)

    def metrics(self) -> list[dict[str, Any]]:
        """One dict with its `step` for each call of `log` or `save`, and for each later score."""
        if self._attempt:
            self._attempt.settle()
        rows = logs.read_rows(self._for_reading())
        if later := read_annotations(self._folder).rows():
            return list(heapq.merge(rows, later, key=lambda row: row["step"]))
        return list(rows)

    def follow(self) -> Iterator[Checkpoint]:
        """Each checkpoint as it appears, oldest first, until the run has finished.

        This is for another process than the one that trains. While it lives, no checkpoint is
        pruned before it has asked for the next. It waits for a run that is stopped or yet to start.
        """
        from runmgr.following import follow

        if any(run.path.resolve() == self.path.resolve() for run in _entered):
            raise RunError(
                f"This process is training {self._folder}, so run.follow() would wait for ever. "
                "Call it in a second process, without `with run:`."
            )
        return follow(self._folder)

    def __enter__(self) -> Self:
        reopen_closed()
        if self._attempt:
            raise RunError(f"{self._folder} is already entered; `with run:` cannot be nested.")
        from runmgr.attempt.signals import Signals

        vars(self).pop("_revealed", None)

        with ExitStack() as stack:
            # Before torch is imported, which takes long enough for a preemption to arrive.
            signals = stack.enter_context(Signals())
            from runmgr.attempt.lifetime import attempt

            stack.enter_context(_host.around(self))
            stack.callback(setattr, self, "_attempt", None)
            arguments = self._folder, *self._terms(), signals, self._observer, self._seeds
            # Hydra may have gone to a folder of its own, which is no place for a mirror.
            with launcher.where_started(self._launch.script) if self._launch else nullcontext():
                self._directory = os.getcwd()
                self._attempt = stack.enter_context(attempt(*arguments))
            _entered.append(self)
            stack.callback(_entered.remove, self)
            self._ranks = self._attempt.ranks.rank, self._attempt.ranks.size
            stack.enter_context(_host.inside(self))
            self._exit = stack.pop_all()
        return self

    def _terms(self) -> tuple[Values | None, bool, Origin]:
        """The hyperparameters, whether they may change, and what is known of the code."""
        if not (launch := self._launch):
            return self._given, self._allow_changes, self._origin
        allow_changes = self._allow_changes or launch.allows_changes
        origin = launch.origin
        if self._folder.path != launch.folder.path:
            origin = origin._replace(first=None, is_named_by_us=False)
        return launch.values(self._given, self._folder), allow_changes, origin

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        has_trained, is_lead = bool(getattr(self._attempt, "has_loops", False)), self.rank == 0
        self._exit.__exit__(kind, error, trace)
        if kind is None and is_lead:
            _ended[self.path] = os.getpid(), self._directory, time.time()
        if kind is None and has_trained:
            _turns.update({self._site: _turns.get(self._site, 0) + 1} if self._site else {})
            _finished[:] = [(os.getpid(), self._folder)] * is_lead

    def _active(self, what: str) -> "Attempt | Evaluation":
        if self._attempt is None:
            raise RunError(f"run.{what} works only inside `with run:`.")
        return self._attempt

    def restore(
        self,
        objects: Mapping[str, Any] | None = None,
        /,
        *,
        per_rank: Iterable[str] | str = (),
        **named: Any,
    ) -> Checkpoint | None:
        """Track the objects, and load the newest sound checkpoint into them. Returns it, or None.

        With many ranks, each keeps its own state of the names in `per_rank`.
        """
        own = {per_rank} if isinstance(per_rank, str) else set(per_rank)
        return self._active("restore").restore(_joined("restore", objects, named), own)

    def epochs(self, n: int) -> Iterator[int]:
        """The epochs still to do, up to `n` in all."""
        return self._active("epochs").epochs(_count("run.epochs: n", n, 0))

    def steps(
        self,
        data: Iterable[Any] | None = None,
        *,
        until: int | None = None,
        accumulate: int | None = None,
    ) -> Iterator[Any]:
        """The rest of one pass over `data`; with `until`, passes until that step in all.

        Without data it yields step numbers. With `accumulate=N`, lists of N batches.
        """
        if data is None and until is None:
            raise ConfigError("run.steps needs data, or until=STEP, or both.")
        if isinstance(data, int | float):
            raise ConfigError(
                f"run.steps takes data. For {data} steps, write run.steps(until={data})."
            )
        until = None if until is None else _count("run.steps: until", until, 0)
        accumulate = None if accumulate is None else _count("run.steps: accumulate", accumulate, 1)
        return self._active("steps").steps(data, until, accumulate)

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Record numbers at this step, in `metrics.jsonl` and TensorBoard."""
        self._active("log").log(_joined("log", values, named))

    @property
    def tensorboard(self) -> "SummaryWriter":
        """For images, text and all else. What it writes is cut back on a resume, like the rest."""
        return self._active("tensorboard").tensorboard

    def save(
        self, metrics: Mapping[str, Any] | None = None, /, *, wait: bool = False, **named: Any
    ) -> None:
        """Log the metrics and ask for a checkpoint: at the loop's next place for one, else now.

        With `wait`, training goes on only once that checkpoint is on the disk.
        """
        self._active("save").save(_joined("save", metrics, named), wait)

    def finish(self) -> None:
        """End the loops at their next place for a checkpoint. They stay ended after a restart."""
        self._active("finish").finish()

    def stop(self) -> None:
        """Save and exit at the loop's next place for a checkpoint, as on SIGTERM."""
        self._active("stop").stop()


class Host:
    """Whoever runs a script in this process, and so has a say in the runs that it enters."""

    @contextmanager
    def around(self, run: Run) -> Iterator[None]:
        """From before the run's folder is touched, until the attempt has ended."""
        if run._launch and run._launch.is_rehearsal:
            raise ConfigError("A rehearsal has one process, and this script has started more.")
        job = hydra.current_job()
        if job and job.dated_output and run.path.is_relative_to(job.dated_output):
            warn(
                f"{run.path} lies in Hydra's output folder, which is a new one at every start, so "
                "the same command will not resume it. Leave the path out: Run(hparams=cfg)."
            )
        yield

    @contextmanager
    def inside(self, run: Run) -> Iterator[None]:
        """Around the body of the `with`."""
        if run._launch and run.rank == 0:
            run._launch.point_to(run._folder)
        yield


_host = Host()


@contextmanager
def hosting(host: Host) -> Iterator[Host]:
    """Yields the host that it replaces."""
    global _host
    before, _host = _host, host
    try:
        yield before
    finally:
        _host = before


def entered_runs() -> list[Run]:
    """The runs whose `with` block this process is in, the outermost first."""
    return list(_entered)


def for_command(
    path: PathLike,
    values: Values | None,
    origin: Origin,
    allow_changes: bool = False,
    observer: "Observer | None" = None,
) -> Run:
    """A run for a command to enter, which knows where the code comes from and may watch it."""
    run = Run(path, values, allow_changes=allow_changes)
    run._launch, run._origin, run._observer = None, origin, observer
    return run


@contextmanager
def in_test_mode(
    checkpoint: Checkpoint, values: Values, results: dict[str, float]
) -> Iterator[Run]:
    """A run that restores from `checkpoint`, saves nothing, and logs into `results`."""
    from runmgr.attempt.evaluation import Evaluation

    run = Run(checkpoint.path.parent.parent, values)
    run._attempt = evaluation = Evaluation(run._folder, checkpoint, values, results)
    try:
        yield run
    finally:
        run._attempt = None
        evaluation.close()


def _values(hparams: Any) -> Values:
    if isinstance(hparams, str | os.PathLike):
        return experiment.load(Path(hparams)).values
    values = plain(hparams) if not isinstance(hparams, list | tuple) else None
    if not isinstance(values, dict):
        raise ConfigError(
            "hparams must be a mapping, a dataclass, a Namespace or a YAML file's path."
        )
    read_settings(values := with_nested_settings(values))
    return values


def _joined(
    method: str, mapping: Mapping[str, Any] | None, named: dict[str, Any]
) -> dict[str, Any]:
    for name in _RESERVED:
        if name in named:
            raise ConfigError(f"run.{method}: `{name}` is kept for an option. Use another name.")
    if mapping is None:
        return named
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping):
        raise ConfigError(f"run.{method} takes name=value, or one mapping whose keys are text.")
    return {**mapping, **named}


def _count(what: str, value: Any, least: int) -> int:
    # YAML's 1e5 is a float.
    whole = hasattr(value, "__index__") or (isinstance(value, float) and value.is_integer())
    if not whole or isinstance(value, bool) or value < least:
        raise ConfigError(f"{what} must be a whole number, {least} or more; found {value!r}.")
    return int(value)
