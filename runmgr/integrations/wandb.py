"""W&B, as the setting `trackers` uses it. This runs in the process of `sending.py`."""

import io
import itertools
import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import wandb

from runmgr.errors import EXIT_STOPPED
from runmgr.integrations.sending import Step, Subject
from runmgr.messages import printable

_EXIT_CODES = {"finished": 0, "stopped": EXIT_STOPPED, "failed": 1}
_MOST_IDS = 20
_RESERVED = ("_step", "_runtime", "_timestamp", "_wandb")
# These tie a process to a run that the user's own `wandb.init` or an agent has started.
_OF_ANOTHER_RUN = ("SERVICE", "RUN_ID", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID", "LAUNCH")


class _Stderr(io.TextIOWrapper):
    """Watches stderr, the only place where the client says that it has given up on the server."""

    has_given_up = False

    def write(self, text: str) -> int:
        count = super().write(text)
        self.has_given_up |= "Fatal error while uploading" in text
        return count


def _init(first_id: str, **options: Any) -> Any:
    """W&B never takes the id of a deleted run again, so the run then goes on as `ID-2`."""
    for number in itertools.count(1):
        try:
            return wandb.init(id=f"{first_id}-{number}" if number > 1 else first_id, **options)
        except wandb.Error as error:
            if "previously created and deleted" not in str(error) or number == _MOST_IDS:
                raise


class _WandbClient:
    """The W&B run that has our run's id, with our steps as its steps."""

    def __init__(self, subject: Subject) -> None:
        self._stderr = sys.stderr = _Stderr(sys.stderr.buffer, "utf-8", line_buffering=True)
        given = wandb.setup(wandb.Settings(silent=False, show_warnings=True)).settings
        config = json.loads(json.dumps(subject.hparams))
        self._is_offline = given.mode in ("offline", "dryrun")
        root = Path(os.environ.get("WANDB_DIR") or subject.folder.path)
        earlier = list(root.glob(f"wandb/*run-*-{subject.id}*"))
        self._run = _init(
            subject.id,
            resume=None if self._is_offline else "allow",
            # The client's own default depends on where the program lies.
            project=given.project or "runmgr",
            name=given.run_name or printable(subject.folder.path.name),
            dir=root,
            config=config,
            settings=wandb.Settings(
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
        # On a resume, W&B restores the old config.
        self._run.config.update(config, allow_val_change=True)
        self.last_step = self._run.step - 1
        if given.mode == "disabled":
            self.place = "disabled, so nothing is sent"
            return
        # Syncing a second offline folder overwrites the first. So each folder holds the run from
        # its first step, and the earlier ones are deleted.
        for folder in earlier:
            shutil.rmtree(folder, ignore_errors=True)
        if self._is_offline:
            written = shlex.quote(self._run.settings.sync_dir)
            self.place = f"offline. To upload:  wandb sync {written}"
        else:
            self.place = f"sending to {self._run.url}"

    def send(self, steps: list[Step]) -> int:
        self._require_uploading()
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
        wandb.teardown()
        self._require_uploading()

    def _require_uploading(self) -> None:
        if self._stderr.has_given_up:
            raise ConnectionError(
                "the server refused the metrics, or was out of reach for too long"
            )


def _renamed(step: Step) -> dict[str, float]:
    return {name + "_" * (name in _RESERVED): value for name, value in step.values.items()}


def connect(subject: Subject) -> _WandbClient:
    for name in _OF_ANOTHER_RUN:
        os.environ.pop(f"WANDB_{name}", None)
    return _WandbClient(subject)
