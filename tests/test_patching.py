import itertools
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import SimpleNamespace

import pytest

from runmgr import Run, patching


@pytest.mark.parametrize("order", [*itertools.permutations("abc")], ids="".join)
def test_changes_may_end_in_any_order(order):
    library = SimpleNamespace(call=(original := lambda: ""))
    blocks = {}
    for name in "abc":
        blocks[name] = patching.wrapped(library, "call", lambda inner, name=name: inner() + name)
        blocks[name].__enter__()
    for name in order:
        blocks.pop(name).__exit__(None, None, None)
        assert library.call() == "".join(blocks)
    assert library.call is original


def test_a_run_still_sees_imports_after_an_earlier_one_has_ended(monkeypatch):
    Path("counting.py").write_text("calls = 0")
    monkeypatch.syspath_prepend(".")
    first = Run("first").__enter__()
    with Run("second") as run:
        first.__exit__(None, None, None)
        for _ in run.steps(until=2):
            import counting

            counting.calls += 1
            del counting
    del sys.modules["counting"]
    stored = (run.latest().path / "trainer_state.safetensors").read_bytes()
    assert b"import:counting" in stored
    assert "exec_module" not in vars(SourceFileLoader)
