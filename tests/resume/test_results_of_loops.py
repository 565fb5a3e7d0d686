"""Code between two loops, which a resume runs again although it skips the first."""

import copy
import json
import os
import shutil
import signal
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from runmgr import Run, RunWarning
from runmgr.store.record import read_record
from runmgr.tracked import results
from tests.state.resuming import resumes_exactly
from tests.support import same_weights

pytestmark = pytest.mark.filterwarnings("error::runmgr.RunWarning")


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    monkeypatch.setattr(results, "MOST_BYTES", 100_000)


class Meter:
    def __init__(self):
        self.count = self.total = 0

    def add(self, value):
        self.count, self.total = self.count + 1, self.total + float(value)


class Fitter:
    def __init__(self, width=4):
        self.model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.losses = []

    def step(self, tick, weight=1.0):
        (loss := weight * self.model(torch.rand(3, 4)).square().mean()).backward()
        self.optimizer.step(), self.optimizer.zero_grad()
        self.losses.append(loss.item())
        tick()
        return loss.detach()

    def go_on(self, steps, tick, weight):
        for _ in steps(range(3)):
            self.step(tick, float(weight))
        return self.model


def histories(steps, tick):
    fitter, history, rows, found, meter = Fitter(), defaultdict(list), [], [], Meter()
    for _ in steps(range(3)):
        found.append(last := fitter.step(tick))
        history["loss"].append(last.item()), rows.append({"loss": last.numpy()}), meter.add(last)
    figures = [min(history["loss"]), rows[-1]["loss"], torch.stack(found).mean(), last]
    return fitter.go_on(steps, tick, sum([*figures, meter.total / meter.count, fitter.losses[2]]))


def best_weights(steps, tick):
    """They are far more than a loop may leave."""
    fitter, state, winner = Fitter(width=20_000), None, None
    for _ in steps(range(3)):
        fitter.step(tick)
        state, winner = copy.deepcopy(fitter.model.state_dict()), copy.deepcopy(fitter.model)
    fitter.model.load_state_dict(state)
    return fitter.go_on(steps, tick, winner(torch.ones(4)).item())


def folds(steps, tick):
    """Each has objects of its own, and ends by `break`."""
    scores = []
    for fold in range(3):
        fitter, predictions = Fitter(), []
        for number in steps(range(5)):
            predictions.append(fitter.step(tick, 1 + sum(scores)).numpy()[None])
            if number == fold:
                break
        scores.append(float(np.concatenate(predictions).reshape(fold + 1)[0] + fitter.losses[fold]))
    return fitter.model


def attempt(program, stop=None):
    def tick():
        if run.step == stop:
            signal.raise_signal(signal.SIGTERM)

    torch.manual_seed(1)
    with Run("run") as run:
        return program(run.steps, tick)


def stopped(program, stop):
    with pytest.raises(SystemExit):
        attempt(program, stop)


def verdicts():
    return [each.verdict for each in read_record(Run("run")._folder).attempts[1:]]


@pytest.mark.parametrize("stops", [[4], [3, 4], [1, 2, 5]])
@pytest.mark.parametrize("program", [histories, best_weights, folds])
def test_it_gets_what_the_loop_had_left(program, stops):
    torch.manual_seed(1)
    expected = program(iter, lambda: None).state_dict()
    for stop in stops:
        stopped(program, stop)
    assert same_weights(attempt(program).state_dict(), expected)
    assert verdicts() == ["exact"] * len(stops)


@pytest.mark.parametrize("program", [histories, best_weights, folds])
def test_so_it_does_inside_an_epoch(program):
    def twice(run, tick):
        return [program(run.steps, tick) for _ in run.epochs(2)][-1].state_dict()

    resumes_exactly(twice)


def test_an_epoch_with_one_loop_is_looked_at_only_once(monkeypatch):
    looks, look = [], results.Results._look
    monkeypatch.setattr(results.Results, "_look", lambda *a: looks.append(a[1]) or look(*a))
    with Run("run") as run:
        for _ in run.epochs(5):
            for _ in run.steps(range(2)):
                pass
    assert looks == [(1, 1), (1, 0)]


def results_in(checkpoint):
    with safetensors.safe_open(checkpoint.path / "trainer_state.safetensors", "pt") as file:
        names = [name for name in file.keys() if name.startswith("loop/results/files")]  # noqa: SIM118
        return [file.get_tensor(name).nbytes for name in names]


def test_a_checkpoint_has_those_of_earlier_loops_only_and_no_copy_of_weights():
    stopped(best_weights, 3)
    assert results_in(Run("run").latest()) == []
    attempt(best_weights)
    assert [size < 50_000 for size in results_in(Run("run").latest())] == [True]


def test_one_that_is_too_large_is_left_out_and_the_failure_explained():
    def gathering(steps, tick):
        fitter, found, meter = Fitter(), [], Meter()
        for _ in steps(range(3)):
            meter.add(fitter.step(tick)), found.append(np.zeros(5000))
        return fitter.go_on(steps, tick, 1 / meter.count + join(found).sum())

    join = np.concatenate
    stopped(gathering, 4)
    with pytest.warns(RunWarning, match="if found else"), pytest.raises(ValueError, match="least"):
        attempt(gathering)
    join = lambda found: np.concatenate(found) if found else np.zeros(1)  # noqa: E731
    guarded = attempt(gathering).state_dict()
    torch.manual_seed(1)
    assert same_weights(guarded, gathering(iter, lambda: None).state_dict())


def test_what_the_code_made_before_the_loop_is_as_todays_code_makes_it():
    def three_loops(rate, stop):
        with Run("run", {"rate": rate}, allow_changes=True) as run:
            for _ in run.steps(until=1):
                pass
            options = {"lr": rate / 10}
            for _ in run.steps(until=2):
                pass
            seen = options["lr"]
            print(seen, file=log)
            for step in run.steps(until=5):
                if step == stop:
                    signal.raise_signal(signal.SIGTERM)

    with open(os.devnull, "w") as log, pytest.raises(SystemExit):
        three_loops(1.0, 3)
    with open("log", "w") as log:
        three_loops(2.0, None)
    assert Path("log").read_text() == "0.2\n"


NAMES = "score.json", "log", "first best", "best", "last"


def writing(steps, tick):
    Path("split").write_text("first")
    fitter = Fitter()
    for _ in steps(range(3)):
        Path("best").write_text(str(fitter.step(tick))), Path("last").touch()
    torch.save(state := fitter.model.state_dict(), "run/phase.pt")
    safetensors.torch.save_file(state, "phase.safetensors")
    Path("score.tmp").write_text(json.dumps(fitter.model(torch.ones(4)).item()))
    os.replace("score.tmp", "score.json")
    Path("split").write_text("second")
    os.rename("best", "first best"), os.remove("last")
    with open("log", "w", buffering=1) as log:
        print("second phase", file=log)
        for number in steps(range(3)):
            if number == 0:
                Path("best").write_text("of the second phase"), Path("last").write_text("too")
            print(fitter.step(tick).item(), Path("split").read_text(), file=log)


def test_it_does_not_overwrite_what_it_has_saved_with_the_weights_that_it_has_now(monkeypatch):
    def written():
        weights = torch.load("run/phase.pt"), safetensors.torch.load_file("phase.safetensors")
        texts = [Path(name).read_text() for name in NAMES]
        return [*texts, *({k: v.tolist() for k, v in each.items()} for each in weights)]

    stopped(writing, 4)
    attempt(writing)
    ours = written()
    os.makedirs("plain/run"), monkeypatch.chdir("plain"), torch.manual_seed(1)
    writing(iter, lambda: None)
    assert ours == written()


CLEARING = {
    "removed": lambda: shutil.rmtree("out"),
    "renamed": lambda: os.rename("out", "first"),
    "moved": lambda: shutil.move("out", "first"),
}


@pytest.mark.parametrize("clear", CLEARING.values(), ids=CLEARING)
def test_it_does_not_clear_a_folder_that_the_next_loop_has_written_to(clear, monkeypatch):
    def training(steps, tick):
        fitter = Fitter()
        os.makedirs("out", exist_ok=True)
        for phase in range(2):
            if phase:
                clear(), os.mkdir("out")
                Path("latest").unlink(missing_ok=True), os.symlink("out", "latest")
            for number in steps(range(3)):
                Path(f"out/{number}").write_text(str(fitter.step(tick).item()))

    def written():
        return {path: path.read_text() for path in Path().glob("[of]*/**/[012]")}

    stopped(training, 5)
    attempt(training)
    ours = written()
    os.mkdir("plain"), monkeypatch.chdir("plain"), torch.manual_seed(1)
    training(iter, lambda: None)
    assert ours == written() and Path("out/0") in ours
