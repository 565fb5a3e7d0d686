"""Real processes, cheaply: each is forked from the test's, which has torch imported already."""

import contextlib
import multiprocessing
import os
import pty
import random
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import runmgr.attempt.lifetime
from runmgr import Run, python_random
from runmgr.attempt.signals import _listening
from runmgr.cli.main import main
from runmgr.objects.compare import fingerprint
from tests.old_torch import let_fsdp_run_on_the_cpu

REPOSITORY = Path(__file__).parents[1]
_children = []
let_fsdp_run_on_the_cpu()


# torchrun's own store would listen on every interface. It shares one that is already there.
TORCHRUN = """if True:
    import socket, sys, torch.distributed.run
    from runmgr.compat import listening_on
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    options = dict(multi_tenant=True, wait_for_workers=False, **listening_on(listener.detach()))
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, **options)
    torch.distributed.run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""


def out_of_sight():
    """A holder of attributes that no checkpoint stores and no resume puts back: a service.

    No test's training may make one of its class, since the set-up then seems to supply that.
    """
    return subprocess.CompletedProcess((), 0)


def _show_warning(message, category, filename, line_number, file=None, line=None):
    sys.stderr.write(warnings.formatwarning(message, category, filename, line_number))


class Result(NamedTuple):
    code: int
    out: str
    err: str


class Child:
    """Runs a function in a process group of its own."""

    def __init__(self, function, *arguments, env=None, **options):
        self._streams = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115

        def start():
            os.setsid()
            os.environ.update(env or {})
            for number, stream in enumerate(self._streams, 1):
                os.dup2(stream.fileno(), number)
            options_ = {"closefd": False, "buffering": 1, "encoding": "utf-8"}
            sys.stdout, sys.stderr = open(1, "w", **options_), open(2, "w", **options_)  # noqa: SIM115
            warnings.showwarning = _show_warning  # pytest would keep them to itself.
            function(*arguments, **options)

        traceback.format_stack()  # As `torch.manual_seed` does. Each child would read those files.
        self._process = multiprocessing.get_context("fork").Process(target=start)
        self._process.start()
        self.pid = self._process.pid
        _children.append(self)

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    @property
    def is_alive(self):
        return self._process.is_alive()

    @property
    def is_frozen(self):
        return ") T " in Path(f"/proc/{self.pid}/stat").read_text()

    @property
    def code(self):
        return self._process.exitcode

    def wait(self, timeout=120):
        wait_until(lambda: not self.is_alive, timeout, pause=0.005)
        texts = [os.pread(s.fileno(), 1 << 26, 0).decode(errors="replace") for s in self._streams]
        return Result(self.code, *texts)

    def end(self):
        if self.is_alive:
            self.signal(signal.SIGKILL)
            self._process.join()
        self._process.close()
        for stream in self._streams:
            stream.close()


def end_children():
    while _children:
        _children.pop().end()


def wait_until(condition, timeout=60, pause=0.02):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


def expect(result, code=0):
    assert result.code == code, result.out + result.err
    return result


def in_child(function, *arguments, code=0, **options):
    child = Child(function, *arguments, **options)
    result = child.wait()
    _children.remove(child)
    child.end()
    return result if code is None else expect(result, code)


def on_ranks(count, function, *arguments, code=0, **options):
    with tempfile.TemporaryDirectory() as scratch:
        shared = {"WORLD_SIZE": str(count), "RUNMGR_STORE": f"{scratch}/store"}
        shared["LOCAL_WORLD_SIZE"] = str(count)
        ranks = [
            Child(function, *arguments, env=shared | {"RANK": rank, "LOCAL_RANK": rank}, **options)
            for rank in map(str, range(count))
        ]
        results = [rank.wait() for rank in ranks]
    if code is not None:
        assert [result.code for result in results] == [code] * count, "".join(
            r.err for r in results
        )
    return results


def has_warned(printed):
    """The command line shows a warning in its own way, and plain `python` with its class."""
    return bool(re.search("runmgr: warning|RunWarning", printed))


def run_main(*arguments):
    sys.argv = ["runmgr", *map(str, arguments)]
    main()


def cli(*arguments, code=0, env=None):
    return in_child(run_main, *arguments, code=code, env=env)


def refused(*arguments, code=2, env=None):
    """The message of a command that must fail cleanly."""
    result = cli(*arguments, code=code, env=env)
    assert "Traceback" not in result.err, result.err
    return result.err


def on_terminal(*arguments):
    """What a command prints on 80 columns."""
    screen, terminal = pty.openpty()

    def command():
        sys.stdout = open(terminal, "w", encoding="utf-8")  # noqa: SIM115
        run_main(*arguments)

    in_child(command, env={"TERM": "xterm", "COLUMNS": "80"})
    os.close(terminal)
    drawn = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as file:
        while piece := file.read(4096):
            drawn += piece
    return drawn.decode()


def memory(field):
    """This process's bytes: VmRSS for now, or VmHWM for its peak."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory_growth(function, *arguments, **options):
    """By how many bytes a call raises the peak memory of a new process."""

    def measure():
        Path("/proc/self/clear_refs").write_text("5")
        before = memory("VmHWM")
        function(*arguments, **options)
        print(memory("VmHWM") - before)

    return int(in_child(measure).out)


def signal_own_group(number):
    """As Slurm or a terminal would: from another process, and to the workers too.

    It returns once the signal has reached the run. The kernel may give it to any thread, and
    Python hears of it only when that thread runs, which can be a step later.
    """
    if number in (signal.SIGKILL, signal.SIGSTOP):
        os.killpg(0, number)
        return
    name = signal.Signals(number).name.removeprefix("SIG")
    subprocess.run(["sh", "-c", f"trap '' {name}; kill -{name} 0"], check=True)
    wait_until(lambda: _listening[-1].received or _listening[-1].interrupted, pause=0.001)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text), encoding="utf-8")
    return Path(path)


def outcome(path):
    """All that must be the same, however a run was interrupted."""
    run = Run(path)
    latest = run.latest()
    states = {name: fingerprint(latest.load(name)) for name in latest._manifest.objects}
    return {"step": latest.step, "metrics": (run.path / "metrics.jsonl").read_text(), **states}


def flip_bit(path, at=-1, bit=1):
    data = bytearray(Path(path).read_bytes())
    data[at] ^= bit
    Path(path).write_bytes(data)


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def same_weights(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def curve(path, tag):
    """Every point that the event files hold, with nothing purged by the reader."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    return [
        (event.step, value.simple_value)
        for file in sorted(Path(path, "tensorboard").glob("events*"))
        for event in LegacyEventFileLoader(str(file)).Load()
        for value in event.summary.value
        if value.tag == tag
    ]


def short_lease(seconds=1.0):
    runmgr.store.lease.DURATION, runmgr.store.lease.HEARTBEAT = seconds, seconds / 10


def unseed():
    """As in a new process, whatever an earlier test has seeded."""
    torch.seed()
    np.random.set_bit_generator(np.random.MT19937())
    random.seed()
    python_random.note_unseeded()
