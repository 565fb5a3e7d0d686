import contextlib
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runmgr import CheckpointError
from runmgr.commands.importing import import_run
from runmgr.interchange import unpickle
from runmgr.interchange.importers import sources
from tests.support import write


class Calls:
    def __init__(self, function, *arguments):
        self._call = function, arguments

    def __reduce__(self):
        return self._call


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_that_would_create_a_file_creates_none(is_zip):
    traps = [
        Calls(os.mkdir, "made0"),
        Calls(subprocess.call, ["touch", "made1"]),
        Calls(exec, "open('made2', 'w').close()"),
    ]
    content = {"model": {"w": torch.ones(2)}, "args": {"traps": traps}}
    torch.save(content, "trap.pt", _use_new_zipfile_serialization=is_zip)
    assert import_run("trap.pt", name="trap").latest().load()["w"].tolist() == [1, 1]
    assert not list(Path().glob("made*"))
    torch.load("trap.pt", weights_only=False)
    assert len(list(Path().glob("made*"))) == 3


def test_no_module_that_a_pickle_names_is_imported(monkeypatch):
    write("named.py", "open('made', 'w').close()\ndef thing(): pass")
    monkeypatch.syspath_prepend(".")
    Path("trap.pkl").write_bytes(b"\x80\x02cnamed\nthing\n)R.")
    assert repr(unpickle.load(Path("trap.pkl"))) == "<thing>"
    assert "named" not in sys.modules
    assert not Path("made").exists()


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_reads_as_pickle_reads_it(protocol):
    value = {"a": [1, 2.5, None, True, "é", b"\xff"], (1, 2): {3}, "big": 2**70}
    Path("data").write_bytes(
        pickle.dumps(value | {"array": np.arange(6).reshape(2, 3).T}, protocol)
    )
    found = unpickle.load(Path("data"))
    assert found.pop("array").tolist() == [[0, 3], [1, 4], [2, 5]]
    assert found == value


def test_a_pickle_that_contains_itself_or_explodes_is_refused():
    loop, bomb = {}, [0]
    loop["loop"] = loop
    for _ in range(25):
        bomb = [bomb] * 8
    for args in (loop, {"bomb": bomb}):
        torch.save({"model": {"w": torch.ones(1)}, "args": args}, "file.pt")
        with pytest.raises(CheckpointError, match="contains itself, or is far too large"):
            import_run("file.pt", name="run")


def original(is_zip):
    model, file = torch.nn.Linear(2, 2), io.BytesIO()
    content = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": 1}
    torch.save(content | {"args": {"a": np.ones(2)}}, file, _use_new_zipfile_serialization=is_zip)
    return file.getvalue()


@pytest.mark.parametrize("is_zip", [True, False])
def test_any_mangled_file_gives_a_checkpoint_or_a_checkpoint_error(is_zip):
    whole = original(is_zip)
    edits = st.tuples(st.integers(0, len(whole) - 1), st.integers(0, 3), st.binary(max_size=3))

    @settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 400)))
    @given(st.lists(edits, min_size=1, max_size=3))
    def check(changes):
        data = bytearray(whole)
        for at, removed, added in changes:
            data[at : at + removed] = added
        Path("mangled.pt").write_bytes(data)
        with contextlib.suppress(CheckpointError):
            assert sources.read(Path("mangled.pt")).weights

    check()
