import contextlib
import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from runmgr import Checkpoint, CheckpointError, DamagedCheckpointError, Run, RunError, RunWarning
from runmgr.store import manifest
from tests.support import files_in, flip_bit, in_child, outcome, write
from tests.trainings import train

HARMS = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "flipped-end": lambda path: flip_bit(path, -2),
    "flipped-start": lambda path: flip_bit(path, 5),
    "deleted": Path.unlink,
}


def count_to(until, path="run", **settings):
    with Run(path, {"runmgr": {"save_every": 1, **settings}}) as run:
        resumed = run.restore(model=nn.Linear(1, 1))
        for _ in run.steps(until=until):
            pass
    return resumed


def steps(path="run"):
    return [each.step for each in Run(path).checkpoints()]


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    "file", ["model.safetensors", "trainer_state.safetensors", "checkpoint.json"]
)
@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_set_aside_and_trained_past(file, harm):
    in_child(train, "unbroken")
    in_child(train, "run", stop_at=5, code=75)
    newest = Run("run").latest().path
    HARMS[harm](newest / file)
    damaged = {path.name: data for path, data in files_in(newest).items()}
    assert f"{newest.name} is damaged" in in_child(train, "run").err
    assert outcome("run") == outcome("unbroken")
    assert {path.name: data for path, data in files_in(f"{newest}.damaged").items()} == damaged


def test_every_flipped_bit_of_a_manifest_is_damage():
    count_to(1)
    checkpoint = Run("run").latest()
    path = checkpoint.path / "checkpoint.json"
    sound = path.read_bytes()
    with open(path, "r+b", buffering=0) as file:
        for at in range(len(sound)):
            for bit in range(8):
                os.pwrite(file.fileno(), bytes([sound[at] ^ 1 << bit]), at)
                with pytest.raises(DamagedCheckpointError):
                    checkpoint.verify()
            os.pwrite(file.fileno(), sound[at : at + 1], at)


def test_all_damaged_is_an_error_on_every_try():
    count_to(3)
    for checkpoint in Run("run").checkpoints():
        flip_bit(checkpoint.path / "model.safetensors")
    before = files_in("run/checkpoints")
    for _ in range(3):
        with pytest.raises(DamagedCheckpointError, match="no sound checkpoint"):
            count_to(5)
    assert files_in("run/checkpoints") == before


def test_a_read_error_is_not_damage(monkeypatch):
    def stale(*arguments):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    count_to(2)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="not damage"):
        patch.setattr(os, "preadv", stale)
        count_to(3)
    assert count_to(3).step == 2


@pytest.mark.parametrize("file", ["checkpoint.json", "run.json"])
def test_a_newer_format_is_refused_as_newer(file):
    count_to(2)
    path = max(Path("run").rglob(file))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 4}))
    with pytest.raises(CheckpointError, match="format 4, which is newer") as caught:
        count_to(3)
    assert not isinstance(caught.value, DamagedCheckpointError)
    assert not list(Path("run").rglob("*.damaged"))


junk = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.sampled_from(
        ["", "../../x.safetensors", "/etc/x.safetensors", "module", "0001-01-01T00:00+23:00"]
    ),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["size", "xxh3", "model", "metrics", "../../x.safetensors"]),
            inner,
            max_size=2,
        )
    ),
)


def test_any_well_sealed_manifest_gives_a_checkpoint_or_an_error_and_names_no_file_outside():
    count_to(1)
    folder = Run("run").latest().path
    fields = json.loads((folder / "checkpoint.json").read_text())
    del fields["xxh3"]

    @settings(max_examples=400)
    @given(st.sampled_from(sorted(fields)), junk)
    def mangle(name, value):
        (folder / "checkpoint.json").write_bytes(manifest.seal(fields | {name: value}))
        with contextlib.suppress(RunError):
            checkpoint = Checkpoint(folder)
            assert all(
                (folder / file).resolve().is_relative_to(folder)
                for file in checkpoint._manifest.files
            )
            checkpoint.verify(), checkpoint.load(), checkpoint.hparams

    mangle()


def test_latest_is_the_highest_sequence_number_across_a_digit_boundary():
    count_to(7, keep_last="all")
    *_, last = checkpoints = Run("run").checkpoints()
    for checkpoint in checkpoints[1:-1]:
        shutil.rmtree(checkpoint.path)
    last.path.rename(last.path.with_name(f"999998{last.path.name[6:]}.damaged"))
    count_to(3, keep_last=2)
    assert [(each.path.name.split("_")[0], each.step) for each in Run("run").checkpoints()] == [
        ("999999", 2),
        ("1000000", 3),
    ]


def test_stray_things_harm_nothing_and_are_never_deleted():
    count_to(9, "other")
    count_to(2, keep_last=1)
    own, foreign = Run("run").latest().path, Run("other").latest().path
    for copy in (f"{own} copy", own.with_name(f"000050{own.name[6:]}")):
        shutil.copytree(own, copy)
    shutil.copytree(foreign, own.with_name(foreign.name))
    for folder in ("run", "run/checkpoints", "run/tensorboard"):
        for name in (".DS_Store", ".nfs0001", "notes.txt", ".tmp/x"):
            write(f"{folder}/{name}", "mine")
    strays = {
        path: data
        for path, data in files_in("run").items()
        if data == b"mine" or ("checkpoints" in path.parts and path.parent.name != own.name)
    }
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 3, "lo')

    with pytest.warns(RunWarning, match="Ignoring"):
        assert count_to(4, keep_last=1).path == own
    assert (steps(), Run("run").metrics()) == ([2, 4], [])
    assert strays.items() <= files_in("run").items()


def test_a_run_that_is_moved_or_has_lost_its_record_goes_on():
    count_to(2)
    shutil.move("run", "elsewhere é")
    Path("elsewhere é/run.json").write_text("{")
    with pytest.raises(RunError, match=r"run\.json is damaged"):
        count_to(3, "elsewhere é")
    Path("elsewhere é/run.json").unlink()
    assert count_to(3, "elsewhere é").step == 2
    assert steps("elsewhere é") == [1, 2, 3]


def test_reading_imports_no_torch_and_writes_nothing():
    count_to(2, "runs/a", best_metric="loss")
    before = files_in("runs")
    code = """if True:
        import contextlib, sys, runmgr
        from runmgr.cli.main import main
        run = runmgr.Run("runs/a")
        run.latest().verify(), run.best(), run.metrics(), run.hparams, run.latest().hparams
        for command in ("ls", "history a", "verify a", "logs a", "diff a a", "launch", "show a"):
            assert "numpy" not in sys.modules  # Only the charts of `show` need it.
            sys.argv[1:] = command.split()
            try:
                main()
            except SystemExit as exit:
                assert not exit.code, command
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)
    assert files_in("runs") == before
