"""Keeping a process alive for each tracker, which sends it `metrics.jsonl`.

The trackers' clients start threads, take signals, draw random numbers and hang. So they are never
imported here, and training shares only a socket with them, on which it never waits. The other end
is `runmgr/integrations/sending.py`.
"""

import importlib.util
import json
import math
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from runmgr import forks
from runmgr.messages import listed
from runmgr.ranks.lead import Role
from runmgr.store import files
from runmgr.store.paths import shown
from runmgr.store.record import Cause, Ending

PATIENCE = 30.0  # Seconds for which the end of an attempt waits for the trackers.
HURRIED_PATIENCE = 2.0  # The same, after a signal.
FIRST_RETRY, LATEST_RETRY = 10.0, 600.0
_LAST_TRIES = 2  # How often a tracker's process may be started at the end of an attempt.
# Values per second. A tracker that is at least this fast is waited for until it has them all.
_BRISK = 1000


class _Sender:
    """One tracker's process, and when to start it again if it fails."""

    def __init__(self, name: str, role: Role) -> None:
        self.name = name
        self.is_connected = self.is_done = False
        self._socket: socket.socket | None = None
        self._role = role
        self._log = role.folder.logs / f"{name}.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._failure: str | None = None
        self._said: set[str] = set()
        self._pause, self._next_start = FIRST_RETRY, 0.0

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @property
    def is_due(self) -> bool:
        return not self.is_running and time.monotonic() >= self._next_start

    def start(self, environment: dict[str, str], workdir: Path) -> None:
        attempts = self._role.claim.record.attempts
        self._failure = None
        job = {
            "tracker": self.name,
            "folder": str(self._role.folder.path),
            "attempt": len(attempts),
            "parent": os.getpid(),
        }
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        try:
            self._socket, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
            self._socket.setblocking(False)
            job["socket"] = theirs.fileno()
            # A fork would inherit the pipe whose closing `Popen` waits for.
            with theirs, files.opened(self._log, flags) as log, forks.held_off():
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "runmgr.integrations.sending", json.dumps(job)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs.fileno()],
                    cwd=workdir,
                    env=environment,
                    start_new_session=True,  # Ctrl-C is for the training.
                )
        except OSError as error:
            self._fail(str(error))

    def tell(self, news: dict[str, Any]) -> None:
        if self._socket:
            with suppress(OSError):  # A lost message does no harm, as the next one supersedes it.
                self._socket.send(json.dumps(news).encode())

    def listen(self) -> int:
        """Act on what the process has reported. Returns how many values it has sent."""
        has_exited = self._process is not None and self._process.poll() is not None
        sent = 0
        for report in self._reports():
            sent += report.get("sent", 0)
            self.is_connected |= "connected" in report
            self.is_done |= "done" in report
            self._failure = report.get("failure", self._failure)
            if "notice" in report:
                self._say(f"{self.name}: {report['notice']}")
        if self.is_done:
            self.close()
        elif has_exited or (self._process and self._failure):
            self._fail(self._failure or f"its process ended; see {shown(self._log)}")
        return sent

    def _reports(self) -> Iterator[dict[str, Any]]:
        with suppress(OSError):
            while self._socket:
                yield json.loads(self._socket.recv(1 << 16))

    def _fail(self, cause: str) -> None:
        if self._next_start == 0 or self.is_connected:
            self._say(f"cannot send to {self.name}, and will try again later: {cause}")
        self.close()
        self._next_start = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, LATEST_RETRY)

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            with forks.held_off():
                self._role.say(text)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):  # It may be stuck on a network disk.
                self._process.wait(1)
        if self._socket:
            self._socket.close()
        self._process, self._socket, self.is_connected = None, None, False


class Trackers:
    """The senders of one attempt: when they start, what they are told, and how long they get."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self._senders: list[_Sender] = []
        self._environment: dict[str, str] = {}
        self._workdir = Path()
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self.step: Callable[[], int] = lambda: 0
        self._is_signalled: Callable[[], bool] = lambda: False

    def enable(
        self, names: tuple[str, ...], step: Callable[[], int], is_signalled: Callable[[], bool]
    ) -> None:
        if not (names and self._role.keeps_logs):
            return
        self.step, self._is_signalled, self._workdir = step, is_signalled, Path.cwd()
        for name in dict.fromkeys(names):
            if _is_installed(name):
                self._senders.append(_Sender(name, self._role))
            else:
                self._role.warn_once(
                    f"Nothing is sent to {name}, because its client is not installed. Training "
                    f'goes on. In your clone of runmgr, run `pip install ".[{name}]"`. The next '
                    "attempt then sends all the metrics."
                )

    def note_environment(self) -> None:
        """Capture the environment for the trackers' processes.

        This waits for the first metric, so that variables which the user's code sets are included.
        """
        if self._environment or not self._senders:
            return
        path = os.pathsep.join(os.path.abspath(self._workdir / each) for each in sys.path)
        self._environment = {**os.environ, "PYTHONPATH": path}
        for sender in self._senders:
            if _has_own_run(sender.name):
                self._role.say(
                    f"{sender.name}: the code has opened a run of its own. runmgr leaves that run "
                    "alone, and sends the values from run.log to a separate one."
                )

    def update(self, step: int) -> None:
        """Tell the trackers that everything logged before `step` is in the file."""
        with self._lock:
            for sender in self._senders:
                sender.listen()
                if sender.is_due and self._environment:
                    sender.start(self._environment, self._workdir)
                sender.tell({"step": step})

    def end(self, ending: Ending) -> None:
        """Give the trackers a little time to send the remaining steps, and the ending."""
        self.note_environment()
        with self._lock:
            senders, self._senders = self._senders, []

        def is_hurried() -> bool:
            return self._is_signalled() or ending.cause in (Cause.SIGNAL, Cause.INTERRUPT)

        try:
            with suppress(KeyboardInterrupt):  # It ends the wait, and must not alter the ending.
                self._wait_for(senders, ending, is_hurried)
        finally:
            for sender in senders:
                sender.close()
        for sender in senders:
            if not sender.is_done:
                self._role.say(
                    f"{sender.name} may lack some steps of {self._role.folder}. Run the same "
                    "command again to send the rest. That works even if the run is finished."
                )

    def _wait_for(
        self, senders: list[_Sender], ending: Ending, is_hurried: Callable[[], bool]
    ) -> None:
        began = time.monotonic()
        deadline, last_moment, has_said = began + PATIENCE, math.inf, False
        starts = {sender: _LAST_TRIES - sender.is_running for sender in senders}
        while senders and time.monotonic() < min(deadline, last_moment):
            for sender in senders:
                if not (sender.is_running or is_hurried()):
                    starts[sender] -= 1
                    sender.start(self._environment, self._workdir)
                sender.tell({"step": 0, "ending": ending.state})
            time.sleep(0.05)
            deadline += sum(sender.listen() for sender in senders) / _BRISK
            senders = [s for s in senders if s.is_running or (starts[s] and not s.is_done)]
            if is_hurried():
                last_moment = min(last_moment, time.monotonic() + HURRIED_PATIENCE)
                senders = [each for each in senders if each.is_connected]
            elif senders and not has_said and time.monotonic() - began > PATIENCE / 3:
                has_said = True
                names = listed(each.name for each in senders)
                self._role.say(f"waiting a little longer for {names} to receive the last steps")

    def close(self) -> None:
        """Kill any process that is left, for an attempt that never called `end`."""
        if os.getpid() == self._pid:
            with self._lock:
                while self._senders:
                    self._senders.pop().close()


def _is_installed(name: str) -> bool:
    with suppress(ImportError, ValueError):
        # The client leaves a folder `wandb` where it runs. That imports too, but has no origin.
        return bool((spec := importlib.util.find_spec(name)) and spec.origin)
    return False


def _has_own_run(name: str) -> bool:
    client = sys.modules.get(name)
    if name == "wandb":
        return getattr(client, "run", None) is not None
    return bool(client and getattr(client, "active_run", lambda: None)())
