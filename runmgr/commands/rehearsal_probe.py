"""One process of a rehearsal: it runs the experiment and writes down its state at every step."""

import json
import signal
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from runmgr.attempt.loops import Observer
from runmgr.commands.entry import call_entry
from runmgr.config import yaml_io
from runmgr.errors import CheckpointError, RunError, RunWarning
from runmgr.run import for_command
from runmgr.state import objects
from runmgr.state.compare import fingerprint
from runmgr.store.claim import Origin
from runmgr.usercode import is_users_file


class _Enough(BaseException):
    pass


def _fingerprint(state: Any, apart: dict[int, Any] | None = None) -> str | None:
    with suppress(CheckpointError):
        return fingerprint(state, apart)
    return None


class _Probe(Observer):
    """The trace of one attempt, and the moment at which it is stopped."""

    def __init__(self, trace: Path, steps: int, stop_at: int | None, longest_pass: int) -> None:
        self.longest_pass = longest_pass
        self._trace = trace
        self._steps = steps
        self._stop_at = stop_at
        self._updates = 0

    def note(self, **facts: Any) -> None:
        with open(self._trace, "a", encoding="utf-8") as file:
            file.write(json.dumps(facts) + "\n")

    def record(self, batch: Any) -> None:
        """The state after the steps so far, and the batch of the next."""
        attempt = self.attempt
        tracked = attempt.tracker.objects
        states = {
            name: _fingerprint(
                [objects.state_of(each.kind, each.value), objects.extras_of(each.kind, each.value)],
                each.parts,
            )
            for name, each in tracked.items()
            if not isinstance(each.value, torch.utils.data.DataLoader)
        }
        generators = {
            f"the global random state of {name}": _fingerprint(state)
            for name, state in attempt.generators.global_state().items()
        }
        self.note(
            step=attempt.position.step,
            epoch=attempt.position.epoch,
            states=states | generators,
            kinds={name: str(each.kind) for name, each in tracked.items() if name in states},
            batch=_fingerprint(batch),
            generators=attempt.checks.untracked_generators(),
            updates=self._updates,
        )

    def on_step(self, batch: Any) -> None:
        self.record(batch)
        step = self.attempt.position.step + 1
        if step > self._steps:
            self.note(is_cut_short=True)
            raise _Enough
        if step == self._stop_at:
            signal.raise_signal(signal.SIGTERM)

    def watch(self) -> None:
        """For optimizer steps, warnings, and generators that no variable ever holds."""
        default_rng, show = np.random.default_rng, warnings.showwarning

        def on_update(*arguments: Any) -> None:
            self._updates += 1

        def on_warning(message: Any, category: type[Warning], *rest: Any, **options: Any) -> None:
            if issubclass(category, RunWarning):
                self.note(warning=str(message))
            show(message, category, *rest, **options)

        def on_generator(seed: Any = None) -> Any:
            caller = sys._getframe(1)
            if seed is None and is_users_file(caller.f_code.co_filename):
                self.note(unseeded=f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}")
            return default_rng(seed)

        register_optimizer_step_post_hook(on_update)
        warnings.showwarning, np.random.default_rng = on_warning, on_generator


def main() -> None:
    job = json.load(sys.stdin)
    probe = _Probe(Path(job["trace"]), job["steps"], job["stop_at"], job["longest_pass"])
    probe.watch()
    values = yaml_io.parse(job["hparams"], "hparams")[0]
    try:
        with for_command(job["folder"], values, Origin(), observer=probe) as run:
            try:
                call_entry(run, job["entry"])
                probe.record(None)
            finally:
                probe.note(suspects=probe.attempt.checks.variables.reported)
    except _Enough:
        pass
    except RunError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
