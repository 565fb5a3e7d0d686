"""Which run a Trainer works in, also where one program has several Trainers."""

import os
import sys
import weakref
from collections import Counter
from typing import Any

from runmgr.config.arguments import grouped
from runmgr.config.hparams import Values
from runmgr.errors import ConfigError
from runmgr.integrations import opening
from runmgr.messages import warn
from runmgr.patching import replaced
from runmgr.run import Run, entered_runs
from runmgr.store.paths import PathLike

# For each run that this process has fitted to the end: the last Trainer's place and module.
_fitted: dict[str, tuple["weakref.ref[RunChoice]", "weakref.ref[Any]"]] = {}
_unnamed = Counter[str]()  # For the script's run: how many Trainers had no folder.


def _command_of_the_fit() -> list[str]:
    """A run is named by its command line, and LightningCLI's `test` means the run of its `fit`."""
    script, *words = sys.argv
    later = [word for word in words if word in ("test", "validate", "predict")]
    if not later or "fit" in words:
        return sys.argv
    words[words.index(later[0])] = "fit"
    groups = (group for group in grouped(words) if group[0].partition("=")[0] != "--ckpt_path")
    return [script, *(word for group in groups for word in group)]


class RunChoice:
    """What the user has said about which run a Trainer is to use."""

    def __init__(self, run: Run | None, root: PathLike | None) -> None:
        if not isinstance(run, Run | None):
            raise ConfigError(f"run= takes a runmgr.Run; found {run!r}. Write run=Run({run!r}).")
        self._given, self.is_given = run, run is not None
        # Lightning's default is the current folder, which is no place for a run; nor is a bucket.
        self._folder = opening.lasting(root) if root and "://" not in str(root) else None
        # Its number among the Trainers with no folder, after a fit.
        self._number: int | None = None

    def entered(self) -> Run | None:
        """The run, if the code is inside it."""
        inside = entered_runs()
        run = self._given or (inside[-1] if inside else None)
        return run if run in inside else None

    def _is_unnamed(self) -> bool:
        return self._folder is None and not (self._given or entered_runs())

    def chosen(self, hparams: Values | None = None, is_new: bool = True) -> Run:
        """The run to use. With `is_new`, a Trainer with no folder gets a run of its own."""
        if not self._is_unnamed():
            return opening.chosen(self._given, self._folder or "", hparams)
        run = Run(hparams=hparams)
        number = self._number or _unnamed[str(run.path)] + is_new
        return run if number <= 1 else Run(f"{run.path}_{number}", hparams)

    def existing(self) -> Run | None:
        try:
            if not (run := self.chosen(is_new=False))._folder.exists():
                with replaced(sys, "argv", _command_of_the_fit()):
                    run = self.chosen(is_new=False)
        except ConfigError:  # There is no script to name it by.
            return None
        return run if run._folder.exists() else None

    def note_fitted(self, run: Run, module: Any, has_trained: bool) -> None:
        """Note a finished fit. Warn if it resumed another Trainer's fit in the same folder."""
        if self._is_unnamed() and self._number is None:
            _unnamed[key := str(Run().path)] += 1
            self._number = _unnamed[key]
        place, earlier = _fitted.get(key := os.path.realpath(run.path), (None, None))
        _fitted[key] = weakref.ref(self), weakref.ref(module)
        if place and earlier and place() is not self and (earlier() is module or not has_trained):
            did = "continued it" if has_trained else "loaded its result and trained nothing"
            warn(
                f"{run.path} holds an earlier fit of this program, so this fit has {did}. To train "
                "another model or another phase, give the Trainer another default_root_dir."
            )
