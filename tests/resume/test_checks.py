"""What the checks on a resume say, keep and cost."""

import argparse
import collections
import gc
import io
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
from tests.stops import Crash, attempt, attempts, digest, learn, parts, resumed
from tests.support import cli, files_in, on_ranks, write


class Buffer:
    def __init__(self):
        self.pos = 0


def counts(run, tick):
    rb, obs, gain, total = Buffer(), np.zeros(2), run.hparams.get("gain", 1), 0.0
    for _ in run.steps(until=5):
        rb.pos, obs = rb.pos + 1, obs + 1
        total += gain * rb.pos * obs[0]
        tick()
    return rb.pos, float(obs[0]), float(total)


def loses_one(run, tick):
    """No checkpoint can hold a sparse column."""
    tables = []
    for step in run.steps(until=5):
        tables.append(pytest.importorskip("pandas").Series([step], dtype="Sparse[int]"))
        tick()
    return len(tables)


def test_a_loss_is_told_when_first_seen_and_the_resume_stops_and_changes_nothing():
    assert "A resume will stop" in attempt(loses_one, stop_at=3).said
    before = files_in("run/checkpoints")
    refused = attempt(loses_one)
    assert (refused.ticks, files_in("run/checkpoints")) == (0, before)
    assert refused.said.startswith("run resumed at step 3, but this cannot be put back as it was:")
    assert "runmgr.untracked: [tables]" in refused.said
    assert "Nothing was saved. To go on regardless:  RUNMGR_ON_INEXACT=warn " in refused.said
    assert (attempts()[-1].ending, attempts()[-1].verdict) == ("failed", "inexact")


def test_the_printed_command_goes_on_and_its_checkpoint_is_not_pruned(monkeypatch):
    attempt(loses_one, stop_at=3)
    monkeypatch.setenv("RUNMGR_ON_INEXACT", "warn")
    assert attempt(loses_one, keep_last=1, save_every=1).ticks == 2
    assert [each.step for each in Run("run").checkpoints()] == [3, 5]


def test_untracked_silences_the_warning_and_the_stop():
    outcome = resumed(loses_one, 3, untracked="tables")
    assert (outcome.said, outcome.ticks, attempts()[-1].verdict) == ("", 2, "exact")


def test_the_verdict_is_recorded_and_shown():
    resumed(loses_one, 3, path="runs/bad", on_inexact="warn")
    resumed(counts, 3, path="runs/good")
    assert [each.verdict for each in attempts("runs/bad")] == [None, "inexact"]
    assert [run["verdict"] for run in json.loads(cli("ls", "--json").out)] == ["inexact", "exact"]
    assert "inexact" in cli("ls").out
    assert "tables" in cli("show", "bad").out


@pytest.mark.parametrize(
    ("untracked", "ends"),
    [([], (5, 5)), (["rb", "obs"], (2, 2)), (["o*"], (5, 2)), ("rb.pos", (2, 5)), ("all", (2, 2))],
)
def test_what_is_untracked_is_left_as_the_code_makes_it(untracked, ends):
    outcome = resumed(counts, 3, untracked=untracked)
    assert (outcome.result[0][:2], outcome.said) == (digest((ends[0], float(ends[1]))), "")


def test_the_setting_can_be_pasted_as_the_warning_gives_it():
    path = write("pasted.yaml", "runmgr.untracked: [rb, obs]\nrunmgr: {keep_last: 1}")
    assert Run("run", path).hparams == {"runmgr": {"keep_last": 1, "untracked": ["rb", "obs"]}}


def test_a_loss_on_one_rank_is_reported_once_and_stops_all():
    def train(stop_at):
        with Run("run") as run:
            table = pytest.importorskip("pandas").Series([0], dtype="Sparse[int]")
            for step in run.steps(until=4):
                if run.rank:
                    table += 1
                step == stop_at and signal.raise_signal(signal.SIGTERM)

    on_ranks(2, train, 2, code=75)
    assert all("\n  table: " in result.err for result in on_ranks(2, train, None, code=1))
    (finding,) = attempts()[-1].findings
    assert finding.endswith("(on rank 1)")


def test_after_a_change_of_hyperparameters_state_comes_back_and_a_setting_is_todays():
    attempt(counts, stop_at=3, hparams={"gain": 1})
    outcome = attempt(counts, hparams={"gain": 2})
    assert (outcome.result[0], outcome.said) == (digest((5, 5.0, 14.0 + 2 * 41)), "")
    assert attempts()[-1].verdict == "changed"


def test_text_that_training_has_not_changed_is_not_stored():
    def training(run, tick):
        settings = {"KEY".join("ab"): "VALUE".join("ab"), "count": 0}
        token = "VALUE".join("cd")
        for _ in run.steps(until=4):
            settings["count"] += len(token)
            tick()
        return settings["count"]

    assert resumed(training, 2).result[0] == digest(28)
    stored = b"".join(files_in("run").values())
    assert not any(secret in stored for secret in (b"aKEYb", b"aVALUEb", b"cVALUEd"))


def test_a_flag_that_the_scripts_own_signal_handler_sets_is_not_stored():
    def training(run, tick):
        flags, done = {"should_stop": False}, 0
        signal.signal(signal.SIGALRM, lambda *_: flags.update(should_stop=True))
        for step in run.steps(until=5):
            done += not flags["should_stop"]
            if step == 2:
                signal.raise_signal(signal.SIGALRM)
            tick()
        return done

    earlier = signal.getsignal(signal.SIGALRM)
    try:
        assert resumed(training, 2).result[0] == digest(5)
    finally:
        signal.signal(signal.SIGALRM, earlier)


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
            with io.FileIO("hidden") as file:  # Unlike `open`, this is not watched.
                run.log(loss=step + float(file.read()))
            run.log(
                speed=1 / (time.perf_counter() - began),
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


def lists(run, loader, model, optimizer):
    for batch in list(run.steps(loader)):
        learn(model, optimizer, batch)


def swaps_weights(run, loader, model, optimizer):
    for _ in run.steps(loader):
        model[0].weight.data.neg_()
        run.save(score=1)
        model[0].weight.data.neg_()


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
        (lists, "as a prefetcher or list() does"),
        (swaps_weights, "The weights of model changed between run.save(metrics)"),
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


def test_a_credential_that_training_renews_is_not_stored_and_a_models_token_is():
    def training(run, tick):
        client = argparse.Namespace(access_token=None, headers={})
        api_key, token, lengths = "", "<|begin_of_the_text|>", []
        for step in run.steps(until=4):
            lengths.append((len(token), bool(api_key or client.headers) or step in (1, 3)))
            client.access_token = api_key = f"dummy{step}" + "SECRET" * 3
            client.headers["Authorization"] = f"Bearer {api_key}"
            token = f"<|{'a' * 9 * step}|>"
            tick()
        return lengths

    outcome = resumed(training, 2)
    assert outcome == (attempt(training, "unbroken").result, "", 2)
    assert not any(b"SECRET" in content for content in files_in("run").values())
