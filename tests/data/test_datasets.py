"""Looking at a dataset's last sample must not change the training."""

import io
import multiprocessing
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from runmgr import Run
from runmgr.data import datasets
from tests.state.resuming import resumes_exactly


class Counting(Dataset):
    def __init__(self, counter, length=3):
        self.counter, self.length = counter, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.counter[0] += 1
        return int(self.counter[0])


COUNTERS = {
    "an Array": lambda: multiprocessing.Array("i", 1),
    "a shared tensor": lambda: torch.zeros(1).share_memory_(),
    "a mapped file": lambda: np.memmap(Path("count"), "i4", "w+", shape=1),
}


@pytest.mark.parametrize("counter", COUNTERS.values(), ids=COUNTERS)
def test_a_count_in_shared_memory_is_that_of_plain_python(counter):
    def training(run, tick):
        loader, seen = DataLoader(Counting(counter()), None), []
        for _ in run.epochs(2):
            for count in run.steps(loader):
                seen.append(count)
                tick()
        return seen

    assert resumes_exactly(training) == [1, 2, 3, 4, 5, 6]


class Lines(Dataset):
    """It keeps its file open, and Python's buffer remembers where the file stands."""

    def __init__(self, log):
        self.file, self.log = Path("lines").open("rb", 8192), log  # noqa: SIM115
        self.file.peek()

    def __len__(self):
        return 5

    def __getitem__(self, index):
        print(index, file=self.log, flush=True)
        self.file.seek(index * 5000)
        return sum(self.file.read(5000)) // 5000


def test_an_open_file_gives_the_samples_and_a_log_the_lines_of_plain_python():
    Path("lines").write_bytes(np.arange(5, dtype="u1").repeat(5000).tobytes())
    with Path("log").open("w") as log, Run("run") as run:
        loader = DataLoader(Lines(log), None)
        for sample in run.steps(loader):
            assert sample == run.step - 1
    assert Path("log").read_text().split() == [*"01234"]


def test_a_connection_carries_nothing():
    near, far = socket.socketpair()

    class Remote(Counting):
        def __getitem__(self, index):
            return near.send(b"a request")

    with near, far:
        assert datasets.describe({"remote": Remote(None)}, bool) == {"remote": {"length": 3}}
        near.send(b"the first")
        assert far.recv(99) == b"the first"


def test_the_sample_of_an_open_file_is_still_compared():
    def facts(last):
        Path("lines").write_bytes(bytes([last]) * 25_000)
        return datasets.describe({"lines": Lines(io.StringIO())}, bool)

    assert datasets.differences(facts(1), facts(1)) == []
    assert datasets.differences(facts(1), facts(2)) == ["lines holds other samples"]


def test_what_was_learned_before_such_a_write_is_kept(capfd):
    shared = torch.zeros(1).share_memory_()
    given = {"private": Counting([0]), "shared": Counting(shared, 4), "later": Counting([0], 5)}
    assert datasets.describe(given, bool) == {
        "private": {"length": 3, "sample": None},
        "shared": {"length": 4},
        "later": {"length": 5},
    }
    assert shared.item() == 0 and capfd.readouterr().err == ""
