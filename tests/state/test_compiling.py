"""What training compiles, as after a warm-up, is compiled in the same way after a resume."""

import copy
import functools
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from tests import stops
from tests.adopting.beside_python import TORCH, lay_out, plain, record, runmgr
from tests.state.test_libraries_globals import assert_as_plainly, prints_attempt
from tests.support import in_child

X = torch.arange(6.0).view(2, 3)


def doubling(graph, inputs):
    """A backend whose results tell that it has run."""
    return lambda *inputs: [2 * each for each in graph(*inputs)]


compiled = functools.partial(torch.compile, backend=doubling)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)

    def forward(self, x):
        return self.layer(x)


def its_forward(model):
    model.forward = compiled(model.forward)
    return model


def a_layer(model):
    model.layer = compiled(model.layer)
    return model


WAYS = {
    "the model": compiled,
    "a copy": lambda model: compiled(copy.deepcopy(model)),
    "in place": lambda model: model.compile(backend=doubling) or model,
    "its forward": its_forward,
    "a layer": a_layer,
    "a closure": lambda model: compiled(lambda x: model(x) + 1),
}


def training_with(change, first=lambda model: model):
    def training(run, tick):
        model, seen = Model(), []
        optimizer, predict = torch.optim.SGD(model.parameters(), 0.01), first(model)
        for step in run.steps(until=6):
            predict = change(model) if step == 2 else predict
            (output := predict(X)).sum().backward()
            optimizer.step()
            seen.append(output.tolist())
            tick()
        return seen

    return training


@pytest.mark.parametrize("change", WAYS.values(), ids=WAYS)
def test_it_stays_compiled(change):
    assert_as_plainly(training_with(change))


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.forward])
def test_it_replaces_what_the_set_up_has_compiled_otherwise(part):
    def first(model):
        return torch.compile(part(model), backend="eager")

    assert_as_plainly(training_with(lambda model: compiled(part(model)), first))


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"mode": "max-autotune", "dynamic": False},
        {"options": {"epilogue_fusion": False}, "fullgraph": True, "dynamic": True},
        {"backend": "aot_eager", "fullgraph": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("source", [Model, lambda: doubling], ids=["module", "function"])
def test_torch_is_given_the_same_options(source, keywords):
    def training(run, tick):
        made = None
        for step in run.steps(until=3):
            made = torch.compile(source(), **keywords) if step == 1 else made
            tick()
        return callable(made)

    def attempt(stop=None):
        def optimize(backend, nopython, dynamic, **rest):
            print(type(backend).__name__, getattr(backend, "config", None), nopython, dynamic)
            print(getattr(backend, "compiler_name", None))
            return original(backend, nopython=nopython, dynamic=dynamic, **rest)

        original, torch._dynamo.optimize = torch._dynamo.optimize, optimize
        assert not stops.attempt(training, stop_at=stop).said

    first, second = in_child(attempt, 2).out, in_child(attempt).out
    assert first and first == second


def test_code_that_compiles_whenever_it_finds_none_needs_no_help():
    def training(run, tick):
        slope, seen = None, []
        for step in run.steps(until=6):
            slope = slope or compiled(torch.vmap(torch.sin))
            seen.append(slope(X * step).tolist())
            tick()
        return seen

    assert_as_plainly(training)


def test_a_checkpoint_cannot_give_the_compiler_a_path():
    named = {"aot_inductor.output_path": "elsewhere"}

    def training(run, tick):
        model = Model()
        for step in run.steps(until=3):
            model = torch.compile(model, options=named) if step == 1 else model
            tick()

    in_child(prints_attempt, training, 2)
    assert (
        "compiled with the option aot_inductor.output_path"
        in in_child(prints_attempt, training, code=1).err
    )


needs_a_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs g++")


@pytest.mark.slow
@needs_a_compiler
def test_an_unedited_script_goes_on_where_the_compiler_has_no_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache := tmp_path / "kernels"))
    lay_out("""
        seed()
        model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(8):
            if step == 2 and len(sys.argv) == 1:
                model = torch.compile(model)
            model(torch.randn(16, 8)).square().mean().backward()
            optimizer.step()
            tick()
        finish(model)
    """)
    eager, expected = plain("eagerly"), plain()
    runmgr("launch", "train.py", "--name=job", stop="SIGTERM 5", codes=(75,))
    shutil.rmtree(cache)
    said = runmgr("launch", "train.py", "--name=job")
    assert eager != expected == Path("ours/result").read_text()
    assert record().attempts[-1].verdict == "exact", said


@pytest.mark.slow
@needs_a_compiler
def test_kernels_for_varying_sizes_are_not_called_exact(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    lay_out("""
        seed()
        model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 64), nn.LayerNorm(64))
        optimizer = torch.optim.Adam(model.parameters())
        dynamic = None if sys.argv[1] == "free" else False
        score = torch.compile(lambda x: model(x).sin().mean(), dynamic=dynamic)
        for epoch in range(3):
            for x in DataLoader(torch.randn(104, 8), 48):  # The last batch is short.
                score(x).backward()
                optimizer.step()
                tick()
        finish(model)
    """)

    def resumed(sizes, step):
        command = "launch", "train.py", f"--name={sizes}{step}", "--", sizes
        runmgr(*command, stop=f"SIGTERM {step}", codes=(75,), imported=TORCH)
        said = runmgr(*command, imported=TORCH)
        return record(f"{sizes}{step}").attempts[-1].verdict, said.count("dynamic=False")

    assert [resumed("free", step) for step in (2, 4)] == [("unchecked", 1)] * 2
    assert resumed("fixed", 4) == ("exact", 0)
    assert Path("ours/result").read_text() == plain("fixed", imported=TORCH)
