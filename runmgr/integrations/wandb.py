"""W&B, as the setting `trackers` uses it. This runs in the process of `sending.py`."""

import json
import os
import shutil
import threading
from pathlib import Path

import wandb

from runmgr.errors import EXIT_STOPPED
from runmgr.integrations.sending import Step, Subject
from runmgr.messages import printable

_EXIT_CODES = {"finished": 0, "stopped": EXIT_STOPPED, "failed": 1}
_RESERVED = ("_step", "_runtime", "_timestamp", "_wandb")
# These tie a process to a run that the user's own `wandb.init` or an agent has started.
_OF_ANOTHER_RUN = ("SERVICE", "RUN_ID", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID", "LAUNCH")


class _Client:
    """The W&B run that has our run's id, with our steps as its steps."""

    def __init__(self, subject: Subject) -> None:
        given = wandb.setup().settings
        self._is_offline = given.mode in ("offline", "dryrun")
        self._has_given_up = threading.Event()
        root = Path(os.environ.get("WANDB_DIR") or subject.folder.path)
        # A sync of two offline folders overwrites the one with the other. So each holds the run
        # from its first step, and replaces those before it.
        for earlier in root.glob(f"wandb/*run-*-{subject.id}*"):
            shutil.rmtree(earlier, ignore_errors=True)
        self._run = wandb.init(
            id=subject.id,
            resume=None if self._is_offline else "allow",
            # The client's own default depends on where the program lies.
            project=given.project or "runmgr",
            name=given.run_name or printable(subject.folder.path.name),
            dir=root,
            settings=wandb.Settings(
                stop_on_fatal_error=True,
                stop_fn=self._has_given_up.set,
                # All of these would describe this process, and not the training.
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_machine_info=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
            ),
        )
        self._run.config.update(json.loads(json.dumps(subject.hparams)), allow_val_change=True)
        self.last_step = self._run.step - 1
        if given.mode == "disabled":
            self.place = "disabled, so nothing is sent"
        elif self._is_offline:
            self.place = f"offline; upload with `wandb sync {self._run.settings.sync_dir}`"
        else:
            self.place = f"sending to {self._run.url}"

    def send(self, steps: list[Step]) -> int:
        if self._has_given_up.is_set():
            raise RuntimeError("the client has stopped uploading")
        new = [step for step in steps if step.number > self.last_step and step.values]
        for step in new:
            self._run.log(_renamed(step), step=step.number, commit=True)
        return sum(len(step.values) for step in new)

    def finish(self, last: Step, ending: str) -> None:
        # W&B takes each step only once, and the next attempt may add to this one.
        is_final = ending == "finished" or self._is_offline
        self.send([last] if is_final else [])
        if last.number >= self.last_step:
            self._run.summary.update(_renamed(last))
        if ending == "stopped":
            self._run.mark_preempting()
        self._run.finish(_EXIT_CODES[ending])


def _renamed(step: Step) -> dict[str, float]:
    return {name + "_" * (name in _RESERVED): value for name, value in step.values.items()}


def connect(subject: Subject) -> _Client:
    for name in _OF_ANOTHER_RUN:
        os.environ.pop(f"WANDB_{name}", None)
    return _Client(subject)
