"""One process of a rehearsal: it runs the experiment and writes down its state at every step."""

import itertools
import json
import os
import random
import signal
import sys
import types
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runmgr.attempt.loops import Observer
from runmgr.commands.entry import call_entry
from runmgr.config import yaml_io
from runmgr.errors import CheckpointError, RunError
from runmgr.run import Run, for_command
from runmgr.state import containers, objects
from runmgr.state.compare import fingerprint
from runmgr.store.claim import Origin

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_DEEPEST = 4
_WIDEST = 64
_OPAQUE = (types.ModuleType, type, types.FunctionType, Run, torch.Tensor)


class _Enough(BaseException):
    pass


def _fingerprint(state: Any, apart: dict[int, Any] | None = None) -> str | None:
    with suppress(CheckpointError):
        return fingerprint(state, apart)
    return None


def _users_variables() -> Iterator[tuple[str, Any]]:
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_code is not call_entry.__code__:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            yield from [*frame.f_locals.items(), *frame.f_globals.items()]
        frame = frame.f_back


def _untracked(tracked: list[Any]) -> dict[str, list[Any]]:
    """What has a state of its own and is within reach of the user's variables, by its name."""
    found, seen = {}, {id(torch.default_generator)}
    covered = {
        id(part) for each in tracked if isinstance(each, torch.nn.Module) for part in each.modules()
    }
    covered |= set(map(id, tracked))
    pending = deque(
        (name, value, 0) for name, value in _users_variables() if not name.startswith("__")
    )
    while pending:
        name, value, depth = pending.popleft()
        if id(value) in seen or isinstance(value, (*_OPAQUE, random.SystemRandom)):
            continue
        seen.add(id(value))
        kind = objects.kind_of(value)
        if (
            kind not in (None, objects.CONTAINER)
            and id(value) not in covered
            and not isinstance(value, torch.utils.data.DataLoader)
        ):
            found[name] = [
                kind,
                type(value).__name__,
                _fingerprint(objects.state_of(kind or "", value)),
            ]
        if depth < _DEEPEST and kind != objects.GENERATOR:
            items = [
                (f"{name}[{key!r}]", item)
                for key, item in itertools.islice(containers.children(value), _WIDEST)
            ]
            items += [
                (f"{name}.{key}", item) for key, item in getattr(value, "__dict__", {}).items()
            ]
            pending.extend((label, item, depth + 1) for label, item in items)
    return found


class _Probe(Observer):
    def __init__(self, trace: Path, steps: int, stop_at: int | None, longest_pass: int) -> None:
        self.longest_pass = longest_pass
        self._trace = trace
        self._steps = steps
        self._stop_at = stop_at

    def note(self, **facts: Any) -> None:
        with open(self._trace, "a", encoding="utf-8") as file:
            file.write(json.dumps(facts) + "\n")

    def record(self, batch: Any) -> None:
        """The state after the steps so far, and the batch of the next."""
        keeper = self.attempt
        tracked = keeper.tracker.objects
        states = {
            name: _fingerprint(
                [objects.state_of(each.kind, each.value), objects.extras_of(each.kind, each.value)],
                each.parts,
            )
            for name, each in tracked.items()
            if not isinstance(each.value, torch.utils.data.DataLoader)
        }
        generators = keeper.generators.global_state()
        states |= {
            f"the global random state of {name}": _fingerprint(state)
            for name, state in generators.items()
        }
        self.note(
            step=keeper.position.step,
            epoch=keeper.position.epoch,
            states=states,
            kinds={name: each.kind for name, each in tracked.items()},
            batch=_fingerprint(batch),
            untracked=_untracked([each.value for each in tracked.values()]),
        )

    def on_step(self, batch: Any) -> None:
        self.record(batch)
        step = self.attempt.position.step + 1
        if step > self._steps:
            raise _Enough
        if step == self._stop_at:
            signal.raise_signal(signal.SIGTERM)

    def watch_seeding(self) -> None:
        """A generator that is made and dropped within one line would be in no variable."""
        default_rng = np.random.default_rng

        def watched(seed: Any = None) -> Any:
            caller = sys._getframe(1)
            if seed is None and "site-packages" not in caller.f_code.co_filename:
                self.note(unseeded=f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}")
            return default_rng(seed)

        np.random.default_rng = watched


def main() -> None:
    job = json.load(sys.stdin)
    try:
        probe = _Probe(Path(job["trace"]), job["steps"], job["stop_at"], job["longest_pass"])
        values = yaml_io.parse(job["hparams"], "hparams")[0]
        with for_command(job["folder"], values, Origin(), observer=probe) as run:
            probe.watch_seeding()
            call_entry(run, job["entry"])
            probe.record(None)
    except _Enough:
        pass
    except RunError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
