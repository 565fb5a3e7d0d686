"""Training in the middle of a statement, whose earlier results are in no variable."""

import gc

import pytest
import torch

from tests.state.resuming import attempt, each, resumes_exactly
from tests.stops import every_resume, learn, parts


def trainer(run, tick):
    loader, model, optimizer = parts(size=6)

    def train():
        for batch in run.steps(loader):
            learn(model, optimizer, batch)
            tick()
        return model(torch.ones(3)).item()

    return model, train


def a_total(run, tick):
    _, train = trainer(run, tick)
    total, held, tensor = 0, {"total": 0}, torch.zeros(1)
    for _ in range(2):
        total += train()
        held["total"] -= train()
        tensor = tensor * 2 + train()
    return total, held, tensor


def two_totals_in_an_epoch(run, tick):
    _, train = trainer(run, tick)
    total = 0
    for _ in run.epochs(2):
        total += train()
        total += train()
    return total


def appended_results(run, tick):
    results = []
    for _ in range(3):
        results.append(trainer(run, tick)[1]())
    return results


def comprehensions_over_seeds(run, tick):
    def train(seed):
        torch.manual_seed(seed)
        return trainer(run, tick)[1]()

    return [train(seed) for seed in range(2)], {seed: train(seed) for seed in (3, 4)}


def a_comprehension_over_epochs(run, tick):
    _, train = trainer(run, tick)
    return [[train() for _ in range(2)] for _ in run.epochs(2)]


def arguments_from_before_the_epoch(run, tick):
    model, train = trainer(run, tick)
    return [
        {"step": run.step, "bias": model[0].bias.sum().item(), "loss": train()}
        for _ in run.epochs(3)
    ]


def a_coroutine_that_adds_what_it_is_sent(run, tick):
    def totals():
        total = 0
        while True:
            total += yield total

    next(adder := totals())
    return [(adder.send(step), tick()) for step in run.steps(until=5)]


@each(
    a_total,
    two_totals_in_an_epoch,
    appended_results,
    comprehensions_over_seeds,
    a_comprehension_over_epochs,
    arguments_from_before_the_epoch,
    a_coroutine_that_adds_what_it_is_sent,
)
def test_it_resumes_exactly(training):
    resumes_exactly(training)


def test_what_a_call_gathers_from_whole_loops_stops_the_resume():
    def training(run, tick):
        _, train = trainer(run, tick)
        return sum(train() for _ in range(3))

    differing = [said for is_exact, said in every_resume(training) if not is_exact]
    assert differing and all("sum([...])" in said for said in differing)


@pytest.mark.filterwarnings("ignore")
def test_an_edited_line_is_not_given_the_operands_of_the_old_one():
    def training(run, tick, is_edited):
        _, train = trainer(run, tick)
        return 1000.5 - train() if is_edited else 7.5 + train()

    assert attempt(lambda *given: training(*given, False), stop=1) is None
    assert attempt(lambda *given: training(*given, True)) > 900


def test_an_edit_can_give_a_plain_loop_more_turns():
    def training(run, tick):
        _, train = trainer(run, tick)
        return [train() for _ in range(run.hparams["turns"])]

    assert attempt(training, stop=3, turns=2) is None
    assert len(attempt(training, turns=3)) == 3


def test_a_save_under_enumerate_does_not_go_through_all_objects(monkeypatch):
    def training(run, tick):
        indices = []
        for index, _ in enumerate(run.steps(until=4)):
            indices.append(index)
            run.save()
        return indices

    monkeypatch.setattr(gc, "get_objects", None)
    assert attempt(training) == [0, 1, 2, 3]
