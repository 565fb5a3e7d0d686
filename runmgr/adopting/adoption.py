"""One process of a script that knows nothing of runmgr. Its run is entered at its first loop.

By then it has parsed its arguments and joined its ranks. This file imports no torch: the script may
set variables that torch reads as it is imported.
"""

import builtins
import itertools
import random
import sys
import threading
import traceback
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runmgr import run as runs
from runmgr.adopting import children, environment, metrics, trainers
from runmgr.adopting.arguments import Arguments
from runmgr.adopting.entropy import Entropy, this_process
from runmgr.adopting.importing import Imports
from runmgr.adopting.rewriting import HOOKS, Fields, Site
from runmgr.adopting.survey import Survey
from runmgr.config.hparams import Values
from runmgr.run import Host, Run
from runmgr.store import launcher
from runmgr.store.launcher import Launch
from runmgr.store.outputs import Outputs
from runmgr.store.record import read_record

if TYPE_CHECKING:
    from runmgr.adopting.training import AdoptedRun


def _always(is_taken: bool = True) -> bool:
    return True


class Adoption(Host):
    """Its methods `loop`, `counted`, `turns` and `once` are what the rewritten code calls."""

    def __init__(
        self, script: Path, survey: Survey | None, launch: Launch, parsed: Values, stack: ExitStack
    ) -> None:
        """Without a `survey`, nothing is driven. All changes last as long as `stack`."""
        self.has_trainer = False
        self._stack = stack
        self._is_child = False
        self.depth = 0  # Of the frames beneath the script's.
        self._training: AdoptedRun | None = None
        self._texts = read_record(launch.folder).texts
        self.parents_texts: dict[str, Any] = {}  # One that spawns the ranks enters no run itself.
        self._uses = Counter[str]()
        self.imports = imports = Imports(survey, stack)
        scratch = Path(f"{launch.path}-files") if launch.is_rehearsal else None
        if scratch:
            scratch.mkdir(exist_ok=True)
        self.outputs = Outputs(launch.folder, stack, scratch)
        # All ranks know the first name, and it is kept, so a fork or a renamed run draws the same.
        name = "" if launch.is_rehearsal else self._texts.setdefault("name", launch.folder.name)
        self._entropy = Entropy(name, imports, stack)
        random.seed(0)
        imports.after("numpy.random", lambda module: module.seed(0))
        imports.after("torch", lambda torch: torch.manual_seed(0))
        imports.after("torch", self.outputs.watch_torch)
        imports.after("safetensors.torch", self.outputs.watch_safetensors)
        if not survey:
            return
        vars(builtins)[HOOKS] = self
        stack.callback(vars(builtins).pop, HOOKS)
        self._arguments = Arguments(imports, stack, parsed)
        self.variables = variables = environment.EnvironmentReads(imports, stack)
        self._host = stack.enter_context(runs.hosting(self))
        imports.after("torch", self._watch_torch)
        metrics.listen(imports, stack, self._log)
        trainers.adopt(imports, stack, lambda: setattr(self, "has_trainer", True))
        arrival = _arrive, (script, parsed, self._texts, variables.given, variables.read)
        children.follow(stack, script, lambda: arrival, self._around_child)

    def _watch_torch(self, torch: Any) -> None:
        from runmgr.adopting.training import AdoptedRun

        self._training = AdoptedRun(self, self._stack)

    def _log(self, values: dict[str, Any]) -> None:
        if self._training:
            self._training.log(values)

    # The run, whether the loops enter it or a Trainer does.

    @contextmanager
    def around(self, run: Run) -> Iterator[None]:
        self._entropy.is_set_up = True
        self.outputs.end_set_up()
        self.variables.end_set_up()
        run._given, run._seeds = (
            (self._arguments.values if run._given else self._arguments.found())
            | (run._given or {}),
            False,
        )
        self.variables.allow_new_defaults(run, self._arguments.values)
        with self._host.around(run):
            yield

    @contextmanager
    def inside(self, run: Run) -> Iterator[None]:
        attempt: Any = run._attempt
        texts = dict(ChainMap(*attempt.ranks.each(lambda: self._texts), self.parents_texts))
        if run.rank == 0 and texts != (claim := attempt.role.claim).record.texts:
            claim.record.texts = texts
            claim.write()
        if run.rank == 0:
            self.variables.compare(attempt)
        with self._host.inside(run):
            yield

    @contextmanager
    def around_work(self) -> Iterator[None]:
        """The script runs in this block, and the run ends with it."""
        self.depth = _depth()
        try:
            yield
        except BaseException as error:
            if self._training:
                self._training.end(error)
            raise
        if self._training:
            self._training.end(None)

    @contextmanager
    def _around_child(self) -> Iterator[None]:
        if self._training and self._training.run:  # Such as a loader's worker.
            self._training = None
        self._is_child = True
        with self.around_work():
            yield

    # What the rewritten code calls.

    def _items(self, site: Fields, data: Any) -> Iterator[tuple[int, Any]] | None:
        """None if the loop is to run as it is."""
        training = self._training
        if not training or threading.current_thread() is not threading.main_thread():
            return None
        return training.items(Site(*site), data, self._is_child)

    def loop(self, site: Fields, data: Any) -> Any:
        items = None if data is None else self._items(site, data)
        return data if items is None else (item for _, item in items)

    def counted(
        self, site: Fields, function: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Any:
        if function is not enumerate or not arguments or arguments[0] is None:
            return self.loop(site, function(*arguments, **options))
        if (items := self._items(site, arguments[0])) is None:
            return enumerate(*arguments, **options)
        start, _ = next(enumerate([None], *arguments[1:], **options))
        return ((start + number, item) for number, item in items)

    def turns(self, site: Fields) -> Iterator[Callable[..., bool]]:
        if (items := self._items(site, None)) is None:
            return itertools.repeat(_always)
        turn = self._training.driver.turn  # type: ignore[union-attr]
        return (turn for _ in items)

    def once(self, code: str, value: Any) -> Any:
        """A text or a seed from the clock. Before the first loop, it is the first attempt's."""
        if self._entropy.is_set_up or type(value) not in (str, int, float):
            return value
        self._uses[code] += 1
        key = f"{code} {self._uses[code]}"
        if type(value) is str:  # A new rank or a worker takes rank 0's folder, but not its seed.
            value = self._texts.get(key, value)
        return self._texts.setdefault(key + this_process(), value)


def _depth() -> int:
    """How many frames lie beneath the `with` that the caller serves."""
    frame: Any = sys._getframe(2)
    while frame.f_globals["__name__"] in ("contextlib", __name__):
        frame = frame.f_back
    return sum(1 for _ in traceback.walk_stack(frame))


def _arrive(
    script: Path, parsed: Values, texts: dict[str, Any], given: dict[str, str], read: set[str]
) -> None:
    """In a spawned process, for as long as it lives."""
    launch = launcher.announced()
    assert launch
    _for_life.append(stack := ExitStack())
    adoption = Adoption(script, Survey(script), launch, parsed, stack)
    adoption.parents_texts, adoption.variables.given, adoption.variables.read = texts, given, read


_for_life: list[ExitStack] = []
