"""The run of a script whose own loops are driven: entering it, its metrics, and ending it."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from runmgr import patching
from runmgr.adopting.importing import Imports
from runmgr.adopting.loops import Driver
from runmgr.adopting.rewriting import Site
from runmgr.attempt.attempt import Attempt
from runmgr.data.workers import Shield
from runmgr.errors import ConfigError
from runmgr.logs.logbook import is_number
from runmgr.messages import warn
from runmgr.objects import frames
from runmgr.objects.loaders import taps
from runmgr.run import Run, entered_runs
from runmgr.store import catalog, launcher
from runmgr.store.outputs import Outputs
from runmgr.store.paths import shown
from runmgr.store.record import Verdict
from runmgr.usercode import is_users_file

_READS_AHEAD = (
    "training reads {}, which an earlier attempt rewrote after the checkpoint. If the weights "
    "depend on it, they may differ from an unbroken run's. A variable would have come back"
)
_MOST_STRAY = 20  # Gradients outside the driven loops that need not be training, such as a warm-up.


class _BeforeTheRun(taps.Listener):
    def __init__(self) -> None:
        launch = launcher.announced()
        self._resumes = bool(launch and catalog.has_checkpoints(launch.folder))

    def is_replaying(self) -> bool:
        return self._resumes


def _users_frames(most: int) -> list[Any]:
    """The innermost ones."""
    frame: Any = sys._getframe(1)
    found: list[Any] = []
    while frame and len(found) < most and frame.f_code.co_name != "run_as_main":
        found += [frame] * is_users_file(frame.f_code.co_filename)
        frame = frame.f_back
    return found


class Script(Protocol):
    """What a run needs to know of the script that it is entered for."""

    imports: Imports
    outputs: Outputs
    has_trainer: bool
    depth: int


class AdoptedRun:
    """The run that the script's first driven loop enters."""

    def __init__(self, script: Script, stack: ExitStack) -> None:
        self.run: Run | None = None
        self.driver: Driver | None = None
        self._script = script
        self._attempt: Attempt | None = None
        self._has_metrics = self._has_optimizer = False
        self._logged_at = self._strays = 0
        stack.enter_context(Shield(_BeforeTheRun()))  # The set-up may open a loader.
        stack.enter_context(patching.wrapped(torch.autograd, "backward", self._backward))
        stack.enter_context(patching.wrapped(torch.optim.Optimizer, "__init__", self._make))
        self._hook = register_optimizer_step_pre_hook(lambda *_: self._on_stray())
        stack.callback(self._hook.remove)
        if torch.distributed.is_available():
            leave = patching.wrapped(torch.distributed, "destroy_process_group", self._leave_group)
            stack.enter_context(leave)

        def hide_from_compiler(module: Any) -> None:
            hidden = module.disable(torch.autograd.backward)
            stack.enter_context(patching.replaced(torch.autograd, "backward", hidden))

        script.imports.after("torch._dynamo", hide_from_compiler)

    def _make(self, init: Callable[..., None], /, *arguments: Any, **options: Any) -> None:
        init(*arguments, **options)
        self._has_optimizer = True

    def items(self, site: Site, data: Any, is_child: bool) -> Iterator[tuple[int, Any]] | None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return None
        if self.run is None:
            is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
            if self._script.has_trainer or entered_runs() or (is_child and not is_rank):
                return None
            if not (site.surely_trains or self._has_optimizer):
                return None  # A method has the name of one that trains.
            self._enter()
        if not self.driver or self.driver.is_in_step or self._is_in_a_trainer():
            return None
        return self.driver.items(site, data, self._has_optimizer)

    def _is_in_a_trainer(self) -> bool:
        return bool(
            self.driver and self._attempt and self._attempt.loops.is_inside > self.driver.is_in_loop
        )

    def _enter(self) -> None:
        self._hook.remove()
        self.run = run = Run()
        run.__enter__()
        attempt = run._attempt
        assert isinstance(attempt, Attempt)
        self._attempt, self.driver, outputs = attempt, Driver(attempt), self._script.outputs
        attempt.unnamed.variables.begin_above(self._script.depth)
        # The script does not say which of its metrics are timings.
        attempt.checks.is_compared = lambda name: "loss" in name.lower()
        stored, driver = attempt.start.records.get("script", {}), self.driver
        self._has_metrics = stored.get("has_metrics", False)
        files = stored.get("files", {})
        attempt.records["script"] = lambda: {
            "outer": driver.outer,
            "drives_all": driver.drives_all,
            "has_metrics": self._has_metrics,
            "files": files if attempt.replay.is_replaying else outputs.to_record(),
        }
        outputs.rewrites.on_read = lambda path: attempt.checks.findings.lower(
            Verdict.UNCHECKED, _READS_AHEAD.format(shown(Path(path)))
        )
        outputs.begin_training()
        attempt.replay.on_live = lambda: outputs.go_on(files)
        if not attempt.position.loop:
            attempt.replay.on_live()

    def end(self, error: BaseException | None) -> None:
        run, attempt, self.driver, self._attempt = self.run, self._attempt, None, None
        if run and attempt:
            attempt.signals.catch_up()
            if isinstance(error, SystemExit) and not (error.code or attempt.signals.received):
                attempt.loops.close()
                run.finish()  # `sys.exit()` is how it leaves its loops.
            run.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    def _leave_group(self, destroy: Callable[..., None], group: Any = None) -> None:
        if group in (None, torch.distributed.group.WORLD):  # The ranks must end the run together.
            self.end(sys.exception())
        destroy(group)

    def log(self, values: dict[str, Any]) -> None:
        numbers = {name: value for name, value in values.items() if is_number(value)}
        if numbers and self._attempt:
            self._has_metrics |= self._attempt.loops.is_inside
            self._attempt.log(numbers)

    def _backward(
        self, backward: Callable[..., None], tensors: Any, *more: Any, **options: Any
    ) -> None:
        attempt = self._attempt
        if not (attempt and attempt.loops.is_inside):
            self._on_stray()
        elif (
            (step := attempt.position.step) != self._logged_at
            and not self._has_metrics  # The script sends them nowhere.
            and (step == 1 or not step % (10 if step < 1000 else 100))
            and self.driver
            and self.driver.is_in_loop
        ):
            self._logged_at = step
            self._log_loss(attempt, tensors)
        backward(tensors, *more, **options)

    def _log_loss(self, attempt: Attempt, given: Any) -> None:
        """The variable `loss` comes first, as a scaler may have multiplied it."""
        named = [frames.variables(frame).get("loss") for frame in _users_frames(1)]
        for loss in (*named, given):
            if (
                isinstance(loss, torch.Tensor)
                and loss.numel() == 1
                and loss.requires_grad
                and not loss.is_complex()
            ):
                attempt.log({"loss": loss.detach()})
                return

    def _on_stray(self) -> None:
        """A gradient or an update outside the loops that are driven."""
        if self._script.has_trainer or (self.run is None and entered_runs()):
            return
        self._strays += 1
        if self._script.imports.loops and self._strays != _MOST_STRAY:
            return
        callers = _users_frames(3)
        lines = [f"{os.path.basename(f.f_code.co_filename)}:{f.f_lineno}" for f in callers]
        text = (
            f"The script trains at {', called from '.join(lines) or 'a place in a library'}, "
            "but runmgr finds no `for` or `while` loop of the script's around that, so nothing can "
            "be saved there. Tell it the loop, with two edits:\n"
            "  with runmgr.Run() as run:          # Around the training.\n"
            "      for batch in run.steps(loader):  # Or: run.steps(until=STEPS)"
        )
        if not self._script.imports.loops:
            raise ConfigError(text)
        warn(text)
