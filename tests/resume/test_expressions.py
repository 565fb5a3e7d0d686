"""Training in the middle of a statement, whose earlier results are in no variable."""

import gc
import os
import signal
from pathlib import Path

import pytest
import torch

from runmgr import Run, Stopped
from tests.state.resuming import attempt, each, resumes_exactly
from tests.stops import assert_exact, every_resume, learn, parts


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


def a_text_and_a_bound_method(run, tick):
    _, train = trainer(run, tick)
    text, first, second = "", [], []
    for _ in range(2):
        add = first.append
        add(train())
        second.append(*[train()])
        text += f"{train()} "
    return text, first, second


@each(
    a_text_and_a_bound_method,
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


def epochs_of(run, train):
    for _ in run.epochs(3):
        yield train()


@pytest.mark.parametrize(
    "gather",
    [lambda run, train: sum(train() for _ in range(3)), lambda *given: list(epochs_of(*given))],
    ids=["sum", "list"],
)
def test_what_a_call_gathers_from_whole_loops_stops_the_resume(gather):
    outcomes = every_resume(lambda run, tick: gather(run, trainer(run, tick)[1]))
    differing = [said for is_exact, said in outcomes if not is_exact]
    assert differing and all("gathers results" in said and "sum([" in said for said in differing)


def test_a_call_whose_result_is_dropped_is_no_cause_for_doubt():
    def training(run, tick):
        model, train = trainer(run, tick)
        list(epochs_of(run, train))
        return dict(model.state_dict())

    resumes_exactly(training)


def test_text_that_is_only_passed_on_is_not_stored(monkeypatch):
    monkeypatch.setenv("PASS", "open sesame")

    def training(run, tick):
        _, train = trainer(run, tick)
        phrase = os.environ["PASS"].upper()
        return os.environ["PASS"], phrase, train()

    assert attempt(training, stop=1) is None
    stored = b"".join(each.read_bytes() for each in Path("run").rglob("*.safetensors"))
    assert stored and b"sesame" not in stored.lower()


def two_loops(run, tick, is_first):
    loader, model, optimizer = parts()
    for epoch in run.epochs(2):
        if is_first(run, epoch):
            for batch in run.steps(loader):
                learn(model, optimizer, batch), tick()
        else:
            for batch in run.steps(loader):
                learn(model, optimizer, batch, 0.1), tick()
    return model


def two_functions(run, tick, is_first):
    def first():
        for batch in run.steps(loader):
            learn(model, optimizer, batch), tick()

    def second():
        for batch in run.steps(loader):
            learn(model, optimizer, batch, 0.1), tick()

    loader, model, optimizer = parts()
    for epoch in run.epochs(2):
        (first if is_first(run, epoch) else second)()
    return model


def two_calls_that_go_on_differently(run, tick, is_first):
    _, train = trainer(run, tick)
    total = 0
    for epoch in run.epochs(2):
        if is_first(run, epoch):
            train()
            total += 1
        else:
            train()
    return total


def test_two_calls_that_go_on_alike_are_no_alarm():
    def training(run, tick):
        _, train = trainer(run, tick)
        total = 0
        for _ in run.epochs(2):
            if run.step < 1:  # noqa: SIM108
                result = train()
            else:
                result = (lambda: train())()
            total += result
        return total

    assert_exact(training, places=4)


@each(two_loops, two_functions, two_calls_that_go_on_differently)
def test_another_branch_to_another_loop_stops_the_resume(training):
    outcomes = every_resume(lambda *given: training(*given, lambda run, _: run.step < 1), 4)
    differing = [said for is_exact, said in outcomes if not is_exact]
    assert differing and all("another `for` over run.steps" in said for said in differing)


@each(two_loops, two_functions, two_calls_that_go_on_differently)
def test_a_branch_by_the_epoch_is_taken_again(training):
    assert_exact(lambda *given: training(*given, lambda _, epoch: epoch < 1))


@pytest.mark.filterwarnings("ignore")
def test_an_edited_line_is_not_given_the_operands_of_the_old_one():
    def training(run, tick):
        _, train = trainer(run, tick)
        return 1000.5 - train() if run.hparams["is_edited"] else 7.5 + train()

    assert attempt(training, stop=1, is_edited=False) is None
    assert attempt(training, is_edited=True) > 900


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


def test_another_with_block_may_carry_the_run_on():
    with pytest.raises(Stopped), Run("run") as run:
        for step in run.steps(until=4):
            signal.raise_signal(signal.SIGTERM) if step == 2 else None
    with Run("run") as run:
        for step in run.steps(until=4):
            assert step > 2
    assert run.step == 4
