"""Creating, saving, pruning, resuming and cutting back, with a fault at each operation."""

import errno
import itertools
import os
import pickle
import shutil
import signal
import warnings
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch

from runmgr import DamagedCheckpointError, Run, RunError, RunWarning, compat
from runmgr.store import commit
from tests.store import faults
from tests.support import (
    Child,
    curve,
    files_in,
    in_child,
    outcome,
    short_lease,
    wait_until,
)
from tests.trainings import fit, network

pytestmark = pytest.mark.slow

RUN = "disk/run"


def train(path=RUN, kill_at=None, **settings):
    with Run(path, {"runmgr": {"save_every": 2, "keep_last": 1, **settings}}) as run:
        model = network()
        optimizer = torch.optim.Adam(model.parameters())
        run.restore(model=model, optimizer=optimizer)
        for step in run.steps(until=4):
            fit(run, model, optimizer, (torch.randn(3, 4), torch.ones(3, 1)), lambda: None)
            run.metrics()  # Which also makes the order of operations the same every time.
            if step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)


def prepare(start):
    """Returns the outcome to expect. A resumed run has a checkpoint, stale logs and a leftover."""
    train("unbroken")
    Path("disk").mkdir()
    if start == "resumed":
        in_child(train, kill_at=3, code=-9)
        Path(RUN, "checkpoints/.runmgr-0123456789abcdef").mkdir()
        Path(RUN, "checkpoints/.runmgr-0123456789abcdef/model.safetensors").touch()
    return outcome("unbroken")


def check_recovery(expected, context):
    with warnings.catch_warnings(action="error", category=RunWarning):
        train()
    assert outcome(RUN) == expected, context
    assert curve(RUN, "loss") == curve("unbroken", "loss"), context
    assert not list(Path(RUN).rglob(".runmgr-*")), context


@pytest.mark.parametrize(
    ("start", "fault"),
    [
        pytest.param("new", signal.SIGKILL, id="new-SIGKILL"),
        pytest.param("new", errno.ENOSPC, id="new-ENOSPC"),
        pytest.param("new", errno.EIO, id="new-EIO"),
        pytest.param("resumed", signal.SIGKILL, id="resumed-SIGKILL"),
        pytest.param("resumed", errno.ENOSPC, id="resumed-ENOSPC"),
        pytest.param("resumed", errno.EIO, id="resumed-EIO"),
    ],
)
def test_a_fault_at_any_operation_loses_nothing(start, fault):
    def faulty(number):
        faults.fail_at("disk", number, fault)
        try:
            train()
        except RunError as error:
            raise SystemExit(3) from error

    expected, seen = prepare(start), set()
    shutil.copytree("disk", "start")
    for number in itertools.count():
        result = in_child(faulty, number, code=None)
        if not Path("fired").exists():
            break
        context = f"operation {number}: {Path('fired').read_text()}\n{result.err}"
        seen.add(Path("fired").read_text().split()[0])
        assert result.code in ((-9,) if fault is signal.SIGKILL else (0, 3)), context
        assert start == "new" or Run(RUN).latest().step >= 2, context
        check_recovery(expected, context)
        Path("fired").unlink()
        shutil.rmtree("disk")
        shutil.copytree("start", "disk")
    kinds = set(faults.OPERATIONS) - ({"ftruncate"} if start == "new" else set())
    assert seen >= kinds


def test_a_writer_frozen_at_any_operation_changes_nothing_once_it_is_replaced():
    def frozen(number):
        faults.freeze_at(RUN, number)
        train(keep_last=2)

    def stored():
        return {path: data for path, data in files_in(RUN).items() if path.name != "output.log"}

    expected = prepare("resumed")
    Path(RUN, "tensorboard/events.out.tfevents.0000000002.runmgr").touch()
    Path(RUN, ".lease").unlink()
    shutil.copytree("disk", "start")
    for number in itertools.count():
        sleeper = Child(frozen, number)
        wait_until(lambda child=sleeper: not child.is_alive or child.is_frozen, pause=0.005)
        if not sleeper.is_alive:
            break
        context = f"operation {number}: {Path('fired').read_text()}"
        Path(RUN, ".lease").unlink()  # As when it has expired.
        train(keep_last="all")
        before = stored()
        sleeper.signal(signal.SIGCONT)
        sleeper.wait()
        assert stored() == before, context
        assert outcome(RUN) == expected, context
        assert curve(RUN, "loss") == curve("unbroken", "loss"), context
        shutil.rmtree("disk")
        shutil.copytree("start", "disk")
    assert sleeper.code == 0 and number > 30


def cut_power_at_every_moment(start, unsynced=""):
    """`unsynced`: a glob of the paths whose fsync is left out."""

    def record():
        short_lease(600)
        disk, states, promised = faults.Disk("disk"), {}, [2 if start == "resumed" else 0]
        real_commit = commit.commit

        def note():
            for names_survive in (False, True):
                states[disk.after_power_cut(names_survive)] = promised[-1]

        def around(name, call, arguments):
            if name == "fsync" and fnmatch(os.readlink(f"/proc/self/fd/{arguments[0]}"), unsynced):
                return None
            result = call()
            if name == "fsync":
                disk.note_sync(f"/proc/self/fd/{arguments[0]}")
            note()
            return result

        def committing(*arguments):
            entry = real_commit(*arguments)
            promised.append(entry.manifest.step)
            note()
            return entry

        commit.commit = committing
        faults.intercept("disk", around)
        train()
        Path("states").write_bytes(pickle.dumps(states))

    expected = prepare(start)
    if compat.filelock_trusts_pids():  # The dead holder would be given some of these long beats.
        Path(RUN, ".lease").unlink(missing_ok=True)
    in_child(record)
    states = pickle.loads(Path("states").read_bytes())
    assert len(states) > 20
    for number, (content, promised) in enumerate(states.items()):
        shutil.rmtree("disk")
        faults.lay_out(Path("disk"), content)
        assert Run(RUN).step >= promised, f"state {number}"
        check_recovery(expected, f"state {number}")


@pytest.mark.parametrize("start", ["new", "resumed"])
def test_a_power_cut_at_any_moment_loses_no_committed_checkpoint(start):
    cut_power_at_every_moment(start)


@pytest.mark.parametrize(
    "unsynced",
    [
        "*.safetensors",
        "*/checkpoints",
        "*/checkpoint.json",
        "*/metrics.jsonl",
        "*.tfevents.*",
    ],
)
@pytest.mark.filterwarnings("ignore::runmgr.RunWarning")
def test_it_notices_a_missing_fsync(unsynced):
    with pytest.raises(
        (AssertionError, RunWarning, DamagedCheckpointError), match=r"state \d|damaged"
    ):
        cut_power_at_every_moment("resumed", unsynced)
