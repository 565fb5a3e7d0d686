"""Datasets of Hugging Face, whose tables never change, and may be files of any size."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

from tests.stops import assert_exact, attempt
from tests.support import in_child

datasets = pytest.importorskip("datasets")


def made(where, rows=8):
    found = datasets.Dataset.from_dict({"x": np.arange(rows), "pair": [[1.5, 2]] * rows})
    if where != "memory" and not Path("data").exists():
        found.save_to_disk("data", num_shards=1 if where == "a file" else 2)
    return found if where == "memory" else datasets.load_from_disk("data")


@pytest.mark.parametrize("where", ["memory", "a file", "two files"])
def test_one_that_training_shuffles_and_maps_comes_back(where):
    def training(run, tick):
        first = current = made(where).with_format("torch")
        seen = []
        for epoch in run.epochs(3):
            current = current.shuffle(seed=epoch).select(range(8 - epoch))
            for batch in run.steps(DataLoader(current, 4)):
                seen.append(batch["x"].tolist())
                tick()
            current = current.map(lambda row: {"x": row["x"] + len(seen)})
        return seen, first[:]["x"]

    assert_exact(training, places=4)


def test_the_files_that_go_with_the_process_are_stored():
    def training(run, tick):
        whole, seen = made("a file"), []
        for epoch in run.epochs(2):
            whole = whole.shuffle(seed=epoch)
            for batch in run.steps(DataLoader(whole, 4)):
                seen.append(batch["x"].tolist())
                tick()
        return seen

    datasets.disable_caching()
    try:
        expected = attempt(training, "unbroken").result
        assert attempt(training, stop_at=3).result is None
        for file in Path(datasets.fingerprint.get_temporary_cache_files_directory()).iterdir():
            file.unlink()
        assert attempt(training)[:2] == (expected, "")
    finally:
        datasets.enable_caching()


def test_a_table_in_a_file_is_not_copied_into_a_checkpoint():
    def training(run, tick):
        whole = made("two files", rows=100_000)
        for epoch in run.epochs(2):
            for _ in run.steps(DataLoader(whole.shuffle(seed=epoch).select(range(4)), 2)):
                tick()

    assert attempt(training, stop_at=3).said == ""
    stored, data = (sum(e.stat().st_size for e in Path(p).rglob("*")) for p in ("run", "data"))
    assert stored < data / 10


def test_a_save_does_not_read_a_table_in_a_file():
    def training(run, tick):
        whole = made("a file", rows=100_000)
        os.truncate(whole.cache_files[0]["filename"], 0)  # Whoever reads it now gets SIGBUS.
        for _ in run.steps(until=2):
            run.save(columns=len(whole.features))

    in_child(lambda: attempt(training).said and sys.exit(1))
