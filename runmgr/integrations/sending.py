"""The process that follows `metrics.jsonl` for one tracker. `logs/trackers.py` starts it.

It keeps no record of what it has sent: the tracker is asked. So a process that takes over, after
any failure and on any disk, reads the file from the top and sends what the tracker lacks.
"""

import importlib
import json
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from runmgr.config.hparams import Values, without_settings
from runmgr.messages import listed
from runmgr.store import logs
from runmgr.store.paths import RunFolder
from runmgr.store.record import read_record
from runmgr.store.snapshot import read_snapshot

_BATCH = 1000  # Values.
_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")


class Step(NamedTuple):
    """The last value that each metric had at one step."""

    number: int
    values: dict[str, float]


class Subject(NamedTuple):
    """What a client knows of the run that it is to send."""

    folder: RunFolder
    id: str
    hparams: Values
    say: Callable[[str], None]


class Client(Protocol):
    """One tracker's remote run. Creating a client finds that run, or starts it."""

    place: str  # Where the user finds it.
    last_step: int  # The latest step that the tracker had on connecting, or -1.

    def send(self, steps: list[Step]) -> int:
        """Send what it lacks of these steps, and return how many values that was."""

    def finish(self, last: Step, ending: str) -> None:
        """End the remote run. `last` is the attempt's last step, which a resume may add to."""


class _Training:
    """What the training process has told us, and the way to report to it."""

    def __init__(self, descriptor: int, pid: int) -> None:
        self.step = 0  # Everything before this step is in the file.
        self.ending: str | None = None
        self.has_news = threading.Event()
        self._pid = pid
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.settimeout(0.2)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        # Watch the parent's pid: a DataLoader's workers keep the socket open, even after a kill.
        while os.getppid() == self._pid:
            with suppress(TimeoutError):
                news = json.loads(self._socket.recv(1 << 16))
                self.step, self.ending = news["step"], news.get("ending")
                self.has_news.set()
        os._exit(1)

    def report(self, **facts: Any) -> None:
        while True:
            with suppress(TimeoutError):
                self._socket.send(json.dumps(facts).encode())
                return

    def say(self, text: str) -> None:
        self.report(notice=_tidy(text))


class _Steps:
    """The rows of a growing file, joined by step."""

    def __init__(self, folder: RunFolder, say: Callable[[str], None]) -> None:
        self._file = open(folder.metrics, "rb")  # noqa: SIM115
        self._say = say
        self._has_repeats = False
        self.open = Step(0, {})  # It may still get more rows.

    def before(self, limit: int) -> Iterator[Step]:
        """The new steps that are complete, given that everything before `limit` is in the file."""
        for row in self._new_rows():
            number = row.pop("step")
            if number > self.open.number:
                yield from self._close(number)
            values = self.open.values
            repeated = [name for name in row if name in values and values[name] != row[name]]
            if repeated and not self._has_repeats:
                self._has_repeats = True
                self._say(
                    f"step {number} has more than one value of {listed(repeated)}. "
                    "Only the last value of each step is sent."
                )
            values.update({name: float(value) for name, value in row.items()})
        if limit > self.open.number:
            yield from self._close(limit)

    def _new_rows(self) -> Iterator[logs.Row]:
        while (line := self._file.readline()).endswith(b"\n"):
            if row := logs._row(line):
                yield row
        self._file.seek(-len(line), os.SEEK_CUR)  # The rest of it is being written.

    def _close(self, following: int) -> Iterator[Step]:
        step, self.open = self.open, Step(following, {})
        if step.values:
            yield step


def _batches(steps: Iterator[Step]) -> Iterator[list[Step]]:
    """The steps in batches.

    The last may be empty, so that an idle client can still report errors.
    """
    batch, size = [], 0
    for step in steps:
        batch.append(step)
        if (size := size + len(step.values)) >= _BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def _follow(tracker: str, folder: RunFolder, attempt: int, training: _Training) -> None:
    record = read_record(folder)
    steps = _Steps(folder, training.say)
    hparams = without_settings(read_snapshot(folder) or {})
    module = importlib.import_module(f"runmgr.integrations.{tracker}")

    def require_turn() -> None:
        # Our parent may be frozen, and the run taken over by an attempt with a sender of its own.
        if len(read_record(folder).attempts) != attempt:
            raise RuntimeError("another attempt has taken over the run")

    require_turn()
    client: Client = module.connect(Subject(folder, str(record.id), hparams, training.say))
    training.report(connected=True)
    training.say(client.place)
    ours = record.attempts[attempt - 1]
    if ours.changes and client.last_step > ours.first_step:
        training.say(
            f"steps {ours.first_step + 1} to {client.last_step} may have been sent before the "
            "hyperparameters changed. The tracker keeps the old values for them, because a step "
            "that has been sent cannot be replaced."
        )
    ending = None
    while not ending:
        training.has_news.wait()
        training.has_news.clear()
        ending, step = training.ending, training.step
        for batch in _batches(steps.before(step)):
            if batch:
                require_turn()
            if sent := client.send(batch):
                training.report(sent=sent)
    require_turn()
    client.finish(steps.open, ending)


def _tidy(text: str) -> str:
    return _PASSWORD.sub("", " ".join(text.split()))[:500]


def main() -> None:
    # Slurm signals every process of a job. We end when the training does.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    job = json.loads(sys.argv[1])
    training = _Training(job["socket"], job["parent"])
    try:
        _follow(job["tracker"], RunFolder(job["folder"]), job["attempt"], training)
    except Exception as error:
        training.report(failure=_tidy(f"{type(error).__name__}: {error}"))
    else:
        training.report(done=True)
    # Wait to be killed: if our socket closed first, Linux could drop the report unread.
    threading.Event().wait()


if __name__ == "__main__":
    main()
