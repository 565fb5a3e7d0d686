"""Giving ranks the variables that torchrun would give them, where srun or `--nproc` starts them.

It needs no torch, as a script may read the variables before it imports that.
"""

import json
import os
import re
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runmgr.errors import RunError
from runmgr.messages import failing_to
from runmgr.store import files, provenance
from runmgr.store.paths import RunFolder

TIMEOUT = 600.0
ROUTES = Path("/proc/net/route")


class MeetingPlace(NamedTuple):
    """Where this process has arranged to meet the other ranks."""

    host: str
    port: int
    reservation: socket.socket | None = None  # Only rank 0 has these two.
    note: Path | None = None

    def clear(self) -> None:
        """Once all ranks have met."""
        if self.reservation and self.note:
            self.reservation.close()
            self.note.unlink(missing_ok=True)


_place: MeetingPlace | None = None


def reserve_port(host: str) -> socket.socket:
    """Holds a free port. The system gives it to nobody else, but torch can still serve on it."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((host, 0))
    return reservation


def introduce(folder: RunFolder) -> None:
    """Set RANK, MASTER_ADDR and the like, where there are several ranks and they are missing."""
    global _place
    rank, size = provenance.launched_ranks()
    if size == 1:
        return
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.setdefault("LOCAL_RANK", os.environ.get("SLURM_LOCALID", str(rank)))
        os.environ.setdefault("LOCAL_WORLD_SIZE", str(_tasks_on_this_node() or size))
    if "RUNMGR_STORE" in os.environ or {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return
    step = f"{provenance.job_id()}.{provenance.restart_count()}.{os.environ.get('SLURM_STEP_ID')}"
    with failing_to(f"meet the other ranks in {folder}"):
        note = folder.rendezvous(step)
        _place = _leave_note(note) if rank == 0 else _read_note(folder, note)
    os.environ.update(MASTER_ADDR=_place.host, MASTER_PORT=str(_place.port))


def choose_interface() -> None:
    """Gloo binds to what the host's name resolves to, which on Debian no other node can reach."""
    size = provenance.launched_ranks()[1]
    if (
        "GLOO_SOCKET_IFNAME" in os.environ
        or int(os.environ.get("LOCAL_WORLD_SIZE") or size) >= size
    ):
        return
    with suppress(OSError):
        if socket.gethostbyname(socket.gethostname()).startswith("127."):
            routes = [line.split() for line in ROUTES.read_text().splitlines()[1:]]
            for name in [name for name, destination, *_ in routes if not int(destination, 16)][:1]:
                os.environ["GLOO_SOCKET_IFNAME"] = name  # That of the default route.


def take_place() -> MeetingPlace | None:
    """What `introduce` has arranged. It serves for one meeting."""
    global _place
    place, _place = _place, None
    return place


def _tasks_on_this_node() -> int | None:
    # As in "2(x3),1": two on each of three nodes, and one on the fourth.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]
    return dict(enumerate(counts)).get(int(os.environ.get("SLURM_NODEID") or 0))


def _leave_note(note: Path) -> MeetingPlace:
    reservation = reserve_port(socket.gethostbyname(socket.gethostname()))
    host, port = reservation.getsockname()
    files.make_folder(note.parent)
    files.replace_json(note, [socket.gethostname(), host, port])
    return MeetingPlace(host, port, reservation, note)


def _read_note(folder: RunFolder, note: Path) -> MeetingPlace:
    deadline = time.monotonic() + TIMEOUT
    while note.name not in files.fresh_listing(folder.path):
        if time.monotonic() > deadline:
            raise RunError(f"Rank 0 left no address in {folder}. Do all nodes share that folder?")
        time.sleep(0.05)
    name, host, port = json.loads(note.read_bytes())
    if host.startswith("127.") and name != socket.gethostname():
        raise RunError(
            f"Rank 0 runs on {name}, where that name resolves to {host}. Other nodes cannot reach "
            "that address. Set MASTER_ADDR, MASTER_PORT and GLOO_SOCKET_IFNAME in "
            "runmgr.slurm.setup."
        )
    return MeetingPlace(host, port)
