"""One process of a rehearsal: it runs the experiment and writes down its state at every step."""

import builtins
import json
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from runmgr.adopting.rewriting import HOOKS
from runmgr.attempt.attempt import Observer
from runmgr.commands.entry import call_entry
from runmgr.commands.scripts import call_script, no_run_opened
from runmgr.config import yaml_io
from runmgr.config.hparams import SETTINGS_KEY, Values, merge
from runmgr.errors import CheckpointError, ConfigError, RunError, RunWarning
from runmgr.objects.baseline import label
from runmgr.objects.compare import fingerprint
from runmgr.objects.graph import Scope
from runmgr.objects.parts import digest
from runmgr.objects.rng import GENERATOR_TYPES
from runmgr.run import Host, Run, entered_runs, for_command
from runmgr.store.claim import Origin
from runmgr.store.launcher import Launch
from runmgr.store.paths import RunFolder
from runmgr.store.record import ScriptRecord
from runmgr.usercode import is_users_file


class _Enough(BaseException):
    pass


def _fingerprint(state: Any, scope: Scope | None = None) -> str | None:
    with suppress(CheckpointError):
        return fingerprint(state, scope)
    return None


class _Probe(Observer):
    """The trace of one attempt, and the moment at which it is stopped."""

    def __init__(self, trace: Path, steps: int, stop_at: int | None, longest_pass: int) -> None:
        self.longest_pass = longest_pass
        self._trace = trace
        self._steps = steps
        self._stop_at = stop_at
        self._updates = 0
        self.gradients_left: int | None = None  # For a script that runs without runmgr.

    def note(self, **facts: Any) -> None:
        with open(self._trace, "a", encoding="utf-8") as file:
            file.write(json.dumps(facts) + "\n")

    def record(self, batch: Any) -> None:
        """Record the state after the steps so far, and the batch of the next step."""
        attempt = self.attempt
        drawn_from = self._drawn_from()  # First, as it names the modules that have changed.
        tracked, lookup = attempt.tracker.objects, attempt.tracker.lookup()
        states = {
            name: _fingerprint([each.state(), each.extras()], each.scope(lookup))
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
            generators=drawn_from,
            updates=self._updates,
        )

    def _drawn_from(self) -> dict[str, tuple[str, int | None]]:
        """The class and state of each generator that training has used, by its variable."""
        search = self.attempt.unnamed.look().search
        return {
            label(search.baseline.path(number)): (type(each.value).__name__, digest(each.value))
            for number, each in search.changed.items()
            if isinstance(each.value, GENERATOR_TYPES)
        }

    def on_step(self, batch: Any) -> None:
        self.record(batch)
        step = self.attempt.position.step + 1
        if step > self._steps:
            self.note(is_cut_short=True)
            raise _Enough
        if step == self._stop_at:
            signal.raise_signal(signal.SIGTERM)

    def watch(self) -> None:
        """Start recording losses, updates, warnings, and calls of `default_rng` with no seed."""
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

        def on_backward(tensors: Any, *arguments: Any, **options: Any) -> None:
            if hasattr(builtins, HOOKS) or self.gradients_left is not None:
                losses = [each.detach() for each in tree_leaves(tensors)]
                self.note(gradient=_fingerprint([losses, torch.get_rng_state()]))
            backward(tensors, *arguments, **options)
            if self.gradients_left is not None:
                self.gradients_left -= 1
                if self.gradients_left <= 0:
                    raise _Enough

        backward, torch.autograd.backward = torch.autograd.backward, on_backward
        register_optimizer_step_post_hook(on_update)
        warnings.showwarning, np.random.default_rng = on_warning, on_generator

    @contextmanager
    def to_the_end(self) -> Iterator[None]:
        """Wraps the training code, and records the state in which it ends."""
        try:
            yield
        except SystemExit as error:
            if not error.code:
                self.record(None)
            raise
        else:
            self.record(None)
        finally:
            restorer = self.attempt.start.restorer
            self.note(suspects=list(restorer.outcome.losses) if restorer else [])


class _Stage(Host):
    """Sends the runs of a script to the scratch folder, and has the probe watch the first."""

    def __init__(self, probe: _Probe, folder: RunFolder) -> None:
        self.scratch: dict[Path, RunFolder] = {}  # By the path that the script has asked for.
        self._probe = probe
        self._folder = folder

    @contextmanager
    def around(self, run: Run) -> Iterator[None]:
        if run._launch:  # Otherwise this Run was redirected when it was first entered.
            values = _for_rehearsal(run._launch.values(run._given, run._folder))
            if not self.scratch and not run.path.is_relative_to(self._folder.path):
                self._probe.note(own_path=str(run.path))
            folder = RunFolder(f"{self._folder.path}{len(self.scratch) or ''}")
            run._origin, run._launch = run._launch.origin, None
            run._given, run._folder = values, self.scratch.setdefault(run.path, folder)
        is_watched = run.path == self._folder.path
        if not is_watched and not entered_runs():  # Nothing would stop it before its end.
            raise ConfigError(
                "A rehearsal tests only a script's first run, and that run took no steps."
            )
        run._observer = self._probe if is_watched else None
        yield
        if is_watched and self._probe.attempt.position.step:
            raise _Enough  # The code that follows may write the real run's results.

    @contextmanager
    def inside(self, run: Run) -> Iterator[None]:
        with self._probe.to_the_end() if run._observer is self._probe else nullcontext():
            yield


def _for_rehearsal(values: Values) -> Values:
    if SETTINGS_KEY not in values:  # The code may pass them all on, and expect no more.
        return values
    unset = dict.fromkeys(("mirror", "trackers", "hang_timeout"))
    return merge(values, {SETTINGS_KEY: unset | {"keep_last": 1, "on_inexact": "warn"}})


def _rehearse(job: dict[str, Any], probe: _Probe) -> None:
    if "script" in job:
        script, stage = ScriptRecord(**job["script"]), _Stage(probe, RunFolder(job["folder"]))
        launch = Launch(job["folder"], "rehearsal", job["entry"], script, is_rehearsal=True)
        probe.gradients_left = job.get("gradients")
        call_script(launch, stage, is_driven="gradients" not in job)
        if not (stage.scratch or "gradients" in job):
            raise no_run_opened(job["entry"])
    else:
        values = _for_rehearsal(yaml_io.parse(job["hparams"], "hparams")[0])
        run = for_command(job["folder"], values, Origin(), observer=probe)
        call_entry(run, job["entry"], inside=probe.to_the_end)


def main() -> None:
    job = json.load(sys.stdin)
    probe = _Probe(Path(job["trace"]), job["steps"], job["stop_at"], job["longest_pass"])
    probe.watch()
    try:
        _rehearse(job, probe)
    except _Enough:
        pass
    except RunError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
