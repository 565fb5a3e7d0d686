"""What the checks on a resume say, keep and cost."""

import argparse
import collections
import gc
import json
import random
import signal
import time
import traceback
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from runmgr import Run
from tests.stops import Crash, attempt, attempts, learn, parts, resumed
from tests.support import cli, files_in, on_ranks, write


class Buffer:
    def __init__(self):
        self.pos = 0


def forgets_two(run, tick):
    run.restore(state=(state := {"sum": 0.0}))
    rb, obs, gain = Buffer(), np.zeros(2), run.hparams.get("gain", 1)
    for _ in run.steps(until=5):
        rb.pos, obs = rb.pos + 1, obs + 1
        state["sum"] += gain * rb.pos * obs[0]
        tick()
    return state


def test_the_warning_names_each_variable_its_place_and_both_remedies():
    assert resumed(forgets_two, 3).said.splitlines() == [
        "run resumed at step 3, but these variables are not as they were then:",
        "  rb   (test_checks.py, forgets_two)  rb.pos was 3 and is 0",
        "  obs  (test_checks.py, forgets_two)  other values",
        "If training depends on them:  run.restore(..., rb=rb), or keep them in a tracked dict.",
        "If it does not:               runmgr.untracked: [rb, obs]",
    ]


def test_the_verdict_is_recorded_and_shown():
    resumed(forgets_two, 3, path="runs/bad")
    resumed(forgets_two, 3, path="runs/good", untracked="all")
    assert [each.verdict for each in attempts("runs/bad")] == [None, "inexact"]
    assert [run["verdict"] for run in json.loads(cli("ls", "--json").out)] == ["inexact", "exact"]
    assert "inexact" in cli("ls").out
    assert "rb.pos was 3 and is 0" in cli("show", "bad").out


@pytest.mark.parametrize(
    ("untracked", "named"),
    [(["rb", "obs"], []), (["o*"], ["rb"]), ("rb.pos", ["obs"]), ("all", [])],
)
def test_untracked_variables_may_differ(untracked, named):
    said = resumed(forgets_two, 3, untracked=untracked).said
    assert [name for name in ("rb", "obs") if f"  {name} " in said] == named


def test_the_setting_can_be_pasted_as_the_warning_gives_it():
    path = write("pasted.yaml", "runmgr.untracked: [rb, obs]\nrunmgr: {keep_last: 1}")
    assert Run("run", path).hparams == {"runmgr": {"keep_last": 1, "untracked": ["rb", "obs"]}}


def test_on_inexact_stop_ends_the_attempt_and_changes_nothing():
    attempt(forgets_two, stop_at=3)
    before = files_in("run/checkpoints")
    refused = attempt(forgets_two, on_inexact="stop")
    assert (refused.ticks, files_in("run/checkpoints")) == (0, before)
    assert "rb.pos was 3" in refused.said
    assert "Nothing was saved" in refused.said
    assert (attempts()[-1].ending, attempts()[-1].verdict) == ("failed", "inexact")


def test_a_difference_on_one_rank_is_reported_once_and_stops_all():
    def train(stop_at):
        with Run("run", {"runmgr": {"on_inexact": "stop"}}) as run:
            run.restore(state=(state := {"sum": 0}))
            count = 0
            for step in run.steps(until=4):
                count += run.rank
                state["sum"] += count
                step == stop_at and signal.raise_signal(signal.SIGTERM)

    on_ranks(2, train, 2, code=75)
    assert all("count was 2 and is 0" in result.err for result in on_ranks(2, train, None, code=1))
    (finding,) = attempts()[-1].findings
    assert finding.endswith("(on rank 1)")


def test_after_a_change_of_hyperparameters_only_lost_state_is_named():
    attempt(forgets_two, stop_at=3, hparams={"gain": 1})
    said = attempt(forgets_two, hparams={"gain": 2}).said
    assert ("rb.pos was 3" in said, "gain" in said) == (True, False)


def test_a_variable_that_is_only_printed_gets_a_notice(capsys):
    def training(run, tick):
        run.restore(state={})
        total = 0
        for step in run.steps(until=4):
            total += step
            print(total)
            tick()

    assert resumed(training, 2).said == ""
    assert "total: not restored, so what is printed may differ" in capsys.readouterr().err


def test_no_text_of_the_users_is_stored_or_shown():
    def training(run, tick):
        run.restore(state={})
        tokens = {}
        for step in run.steps(until=4):
            tokens.setdefault("KEY".join("ab"), ["VALUE".join("ab")]).append(step)
            tokens["x"] = "VALUE".join("cd") * step
            tick()
        return tokens

    assert "tokens" in resumed(training, 2).said
    stored = b"".join(files_in("run").values())
    assert not any(secret in stored for secret in (b"aKEYb", b"aVALUEb", b"cVALUEd"))


def test_none_of_the_users_code_is_called_and_nothing_odd_is_an_error():
    calls = []

    def note(self, *arguments):
        calls.append(traceback.format_stack()[-2])
        raise RuntimeError

    hooks = dict.fromkeys(
        ["__getattribute__", "__repr__", "__len__", "__iter__", "__getitem__", "__eq__"], note
    )
    hooks |= {"__class__": property(note), "items": note, "__float__": note}
    odd = [
        type("Odd", (base,), hooks)()
        for base in (object, dict, list, str, set, collections.deque, float)
    ]
    odd += [torch.eye(2).to_sparse(), torch.empty(2, device="meta"), nn.LazyLinear(1), 10**5000]
    odd += [np.array([None]), np.zeros(()), torch.zeros(()), torch.ones(3).expand(2, 3), odd]

    def training(run, tick):
        run.restore(state={})
        kept = [*odd]
        for _ in run.steps(until=3):
            tick()
        return len(kept)

    assert (resumed(training, 1).said, calls) == ("", [])


def test_a_check_keeps_nothing_alive():
    gc.disable()
    try:
        with Run("run", {"runmgr": {"save_every": 1}}) as run:
            run.restore(state={})
            activations = torch.ones(2)
            for _ in run.steps(until=4):
                alive = weakref.ref(activations)
                activations = torch.ones(2)
                assert alive() is None
    finally:
        gc.enable()


def logging_from(hidden):
    def training(run, tick):
        run.restore(state={})
        for step in run.steps(until=9):
            began = time.perf_counter()
            run.log(loss=step + float(Path("hidden").read_text()))
            run.log(
                pace=1 / (time.perf_counter() - began),
                samples_per_sec=random.SystemRandom().random(),
            )
            tick()

    Path("hidden").write_text(str(hidden))
    return training


@pytest.mark.parametrize(
    ("hidden", "verdict", "notes"), [(0, "exact", 0), (1e-7, "exact", 1), (0.5, "inexact", 0)]
)
def test_steps_that_are_trained_twice_must_log_the_same(hidden, verdict, notes):
    attempt(logging_from(0), stop_at=7, how=Crash, save_every=4)
    said = attempt(logging_from(hidden), save_every=4).said
    assert (attempts()[-1].verdict, len(attempts()[-1].notes)) == (verdict, notes)
    assert ("step 5 did not repeat itself: loss was 5 " in said) == bool(said) == (hidden == 0.5)


def test_other_surroundings_get_a_notice_and_no_warning(monkeypatch):
    attempt(logging_from(0), stop_at=2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert attempt(logging_from(0)).said == ""
    assert attempts()[-1].notes == ["results may now round differently: threads 1 -> 64"]


def rebinds(run, loader, model, optimizer):
    center = torch.zeros(3)
    run.restore(center=center)
    for x, y in run.steps(loader):
        center = center + x.mean(0)
        learn(model, optimizer, (x - center, y))


def has_a_second_optimizer(run, loader, model, optimizer):
    args = argparse.Namespace(second=torch.optim.Adam(model.parameters()))
    for batch in run.steps(loader):
        learn(model, args.second, batch)


def has_a_second_loader(run, loader, model, optimizer):
    def forever():
        while True:
            yield from loader

    others = forever()
    for _ in run.steps(loader):
        learn(model, optimizer, next(others))


def zips(run, loader, model, optimizer):
    for batch, _ in zip(run.steps(loader), loader, strict=False):
        learn(model, optimizer, batch)


def lists(run, loader, model, optimizer):
    for batch in list(run.steps(loader)):
        learn(model, optimizer, batch)


def swaps_weights(run, loader, model, optimizer):
    for _ in run.steps(loader):
        model[0].weight.data.neg_()
        run.save(score=1)
        model[0].weight.data.neg_()


def grows_a_layer(run, loader, model, optimizer):
    for _ in run.steps(loader):
        run.step == 2 and model.append(nn.Linear(1, 1))


def restores_again(run, loader, model, optimizer):
    for _ in run.steps(loader):
        run.restore(model=model)


def rolls_back_to_the_latest(run, loader, model, optimizer):
    for _ in run.steps(loader):
        if run.step == 4:
            run.latest().load_into(model)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (rebinds, "center (test_checks.py, rebinds) is no longer the object"),
        (has_a_second_optimizer, "The optimizer args.second (test_checks.py, has_a_second_opt"),
        (has_a_second_loader, "others (test_checks.py, has_a_second_loader) is an iterator"),
        (zips, "run.steps(zip(a, b))"),
        (lists, "as a prefetcher or list() does"),
        (swaps_weights, "The weights of model changed between run.save(metrics)"),
        (grows_a_layer, "A resume could not rebuild model ("),
        (restores_again, "run.latest().load_into(model)"),
        (rolls_back_to_the_latest, "depends on when the run was stopped"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_can_be_known_early_is_said_once_in_an_unbroken_run(mistake, words):
    def training(run, tick):
        loader, model, optimizer = parts()
        run.restore(model=model, optimizer=optimizer)
        mistake(run, loader, model, optimizer)

    (line,) = attempt(training, save_every=3).said.splitlines()
    assert words in line
