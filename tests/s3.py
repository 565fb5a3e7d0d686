"""The real S3 server of `scripts/local-s3`, and a look into a mirror.

Only children may talk to the server: a process that has used obstore can no longer be forked.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from runmgr.mirror import address, view
from tests.support import REPOSITORY, in_child

NEEDS = "needs SeaweedFS on PATH: micromamba create -y -p PREFIX -c conda-forge seaweedfs"


def is_installed():
    return bool(shutil.which("weed"))


def _free_ports():
    while True:
        first = random.SystemRandom().randrange(12000, 22000, 4)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in (first + offset + more for offset in range(4) for more in (0, 10000)):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


class Server:
    """A server of our own on loopback. `env` points a client at it, and nowhere else."""

    def __init__(self, folder):
        self._folder, self._port = Path(folder).absolute(), _free_ports()

    def _script(self, *arguments):
        subprocess.run([REPOSITORY / "scripts/local-s3", *map(str, arguments)], check=True)

    def start(self):
        self._script("up", self._folder, self._port)
        words = (self._folder / "env").read_text().split()
        self.env = dict(word.split("=", 1) for word in words if word != "export")
        self.pid = int((self._folder / "pid").read_text())

    def kill(self):
        self._script("down", self._folder)

    @contextlib.contextmanager
    def cut_off(self):
        """Requests get no answer, and take effect later, when their senders have given up."""
        os.kill(self.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.pid, signal.SIGCONT)

    @contextlib.contextmanager
    def killed(self):
        self.kill()
        try:
            yield
        finally:
            self.start()


@contextlib.contextmanager
def serving(folder):
    """Its environment replaces whatever this process has been told about AWS."""
    server, before = Server(folder), dict(os.environ)
    try:
        server.start()
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(server.env)
        yield server
    finally:
        server.kill()
        os.environ.clear()
        os.environ.update(before)


def contents(url):
    """What a mirrored run consists of."""

    def read(found):
        named = [*found.head.checkpoints.values(), *found.head.annotations]
        named += [piece for pieces in found.head.logs.values() for piece in pieces]
        named += [piece for index in found.indexes.values() for piece in index.pieces()]
        named += [*found.head.own, *(p for f in found.own_files().values() for p in f.pieces)]
        stored = found.remote.store.sizes()
        return {
            "checkpoints": [entry.path.name for entry in found.entries],
            "steps": [entry.manifest.step for entry in found.entries],
            "pid": found.known.attempts[-1].pid,
            "ending": found.known.attempts[-1].ending,
            "leftovers": sorted(stored.keys() - {piece.key for piece in named}),
            "lost": sorted({piece.key for piece in named} - stored.keys()),
            "bytes": sum(stored.values()),
        }

    def report():
        print(json.dumps(view.look_at(address.parse(url), read)))

    return json.loads(in_child(report).out)
