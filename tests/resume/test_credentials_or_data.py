"""What has the name of a credential may be data. It comes back, or the resume is not `exact`."""

import collections
import functools
import os
import random
import types
from contextvars import ContextVar

import pytest
import torch

from runmgr import Run
from tests.state import resuming
from tests.stops import attempts
from tests.support import files_in, in_child

WORDS = ("internationalization", "Counterrevolutionary", "ACGTACGTACGTACGTAC")
CODES = ("Zq3" * 6, "7Kp" * 6, "w9X" * 6)


def in_a_variable(run, tick, texts):
    token, seen = "", []
    for step in run.steps(until=5):
        seen.append(token[:3])
        token = texts()[step % 3]
        tick()
    return seen


def in_an_attribute(run, tick, texts):
    state, seen = types.SimpleNamespace(token=""), []
    for step in run.steps(until=5):
        seen.append(state.token[:3])
        state.token = texts()[step % 3]
        tick()
    return seen


def in_new_dicts(run, tick, texts):
    rows = []
    for step in run.steps(until=5):
        rows.append({"token": texts()[step % 3]})
        tick()
    return rows


def in_a_context_variable(run, tick, texts):
    last, seen = ContextVar("token", default=""), []
    for step in run.steps(until=5):
        seen.append(last.get()[:3])
        last.set(texts()[step % 3])
        tick()
    return seen


def as_a_caches_key(run, tick, texts):
    @functools.cache
    def vector(token):
        return random.random()

    total = 0
    for step in run.steps(until=5):
        total += vector(texts()[step % 3])
        tick()
    return total


def as_a_caches_result(run, tick, texts):
    @functools.lru_cache
    def draw_token(index):
        return random.choice(texts())

    seen = []
    for step in run.steps(until=5):
        seen.append(draw_token(step % 2)[:3])
        tick()
    return seen


def in_a_loops_header(run, tick, texts):
    seen = []

    def train(start):
        for _ in run.steps([start]):
            seen.append(start)
            tick()

    for _ in run.epochs(2):
        for token in texts()[:: -1 if len(seen) % 3 else 1]:
            train(token[:3])
    return seen


everywhere = resuming.each(
    in_a_variable,
    in_an_attribute,
    in_new_dicts,
    in_a_context_variable,
    as_a_caches_key,
    as_a_caches_result,
    in_a_loops_header,
)


def stopped_once(training, texts, **settings):
    """The verdict, and whether the run's files have any of the texts."""
    for stop in (2, None):
        resuming.attempt(lambda run, tick: training(run, tick, texts), stop, runmgr=settings)
    stored = b"".join(files_in("run").values())
    return attempts()[-1].verdict, any(each.encode() in stored for each in texts())


@everywhere
def test_a_long_word_is_data(training):
    resuming.resumes_exactly(lambda run, tick: training(run, tick, lambda: WORDS))
    assert {each.verdict for each in attempts()[1:]} == {"exact"}


@everywhere
def test_what_may_be_either_is_withheld_and_named_and_the_resume_is_unchecked(training, capfd):
    assert stopped_once(training, lambda: CODES) == ("unchecked", False)
    assert "has the name of a credential" in capfd.readouterr().err


@everywhere
def test_untracked_says_that_it_is_a_credential(training, capfd):
    assert stopped_once(training, lambda: CODES, untracked=["*token"]) == ("exact", False)
    assert "credential" not in capfd.readouterr().err


@everywhere
@pytest.mark.parametrize("value", ["givenintheenvironment", "hf_" + "aB" * 17])
def test_a_certain_one_is_withheld_and_changes_no_verdict(training, value, monkeypatch, capfd):
    monkeypatch.setenv("OTHER" if value.startswith("hf_") else "SERVER_TOKEN", value)

    def texts():
        return [os.environ.get("SERVER_TOKEN") or os.environ["OTHER"]] * 3

    assert stopped_once(training, texts) == ("exact", False)
    assert "credential" not in capfd.readouterr().err


@pytest.mark.parametrize("limit", [None, 100])
def test_a_cache_keeps_the_withheld_entries_that_the_set_up_gave_it(limit):
    def training(run, tick):
        @functools.lru_cache(limit)
        def vector(token):
            return random.random()

        total = sum(map(vector, CODES))
        for step in run.steps(until=5):
            total += vector(CODES[step % 3]) + vector(str(step))
            tick()
        return total

    resuming.resumes_exactly(training)


TOKEN = "hf_" + "aB" * 17
Login = collections.namedtuple("Login", "user code")
COPIES = {
    "a variable": lambda text: text,
    "a list": lambda text: ["--with", text],
    "a namedtuple": lambda text: Login("me", text),
    "a dict of other keys": lambda text: {1: 2, "auth": f"Bearer {text}"},
    "a URL": lambda text: f"https://me:{text}@example.org/data",
    "many rows": lambda text: [{"auth": text, "note": str(index)} for index in range(1200)],
    "a default": lambda text: lambda code=text: code,
}


def copying(copy, given):
    def training(run, tick):
        config, held = {"hub": given()}, None
        for step in run.steps(until=3):
            held = copy(config["hub"]) if step == 1 else held
            tick()
        return held() if callable(held) else held

    return training


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("is_in_environment", [False, True])
def test_a_copy_without_a_name_is_not_written_and_is_renewed(copy, is_in_environment, monkeypatch):
    def attempt(token, stop):
        monkeypatch.setenv("HUB_TOKEN" if is_in_environment else "OTHER", token)
        given = functools.partial(os.getenv, "HUB_TOKEN" if is_in_environment else "OTHER")
        return in_child(lambda: print(resuming.attempt(copying(copy, given), stop), end="")).out

    first, second = ("a1" * 12, "b2" * 12) if is_in_environment else (TOKEN, TOKEN + "c")
    attempt(first, 2)
    assert attempt(second, None) == str(made() if callable(made := copy(second)) else made)
    stored = b"".join(files_in("run").values())
    assert first.encode() not in stored and second.encode() not in stored


@pytest.mark.parametrize("count", [3, 1200])
@pytest.mark.parametrize("is_of_the_set_up", [False, True])
def test_data_that_has_the_form_of_a_credential_comes_back(count, is_of_the_set_up):
    def links():
        return [f"https://example.org/{index}?sig={index:012}" for index in range(count)]

    def training(run, tick):
        known, failed = links() if is_of_the_set_up else [], []
        for step in run.steps(until=4):
            failed += (known or links())[::-step]
            tick()
        return failed

    resuming.resumes_exactly(training)


class Client:
    def __init__(self, key):
        self.api_key, self.calls = key, 0


class Saving(Client):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Pages(Saving):
    def __iter__(self):
        while self.calls < 3:
            self.calls += 1
            yield self.calls


class Layer(torch.nn.Module):
    def __init__(self, key):
        super().__init__()
        self.api_key = key

    def get_extra_state(self):
        return {"api_key": self.api_key}

    def set_extra_state(self, state):
        self.api_key = state["api_key"]


NAMED = {
    "a dict": (lambda key: {"api_key": key}, lambda held: held["api_key"]),
    "a list": (lambda key: ["--with", key], lambda held: held[1]),
    "many rows": (lambda key: [[key, str(i)] for i in range(1200)], lambda held: held[-1][0]),
    "an object": (Client, lambda held: held.api_key),
    "a state_dict": (Saving, lambda held: held.api_key),
    "a module": (Layer, lambda held: held.api_key),
    "a stream": (Pages, lambda held: held.api_key),
}


@pytest.mark.parametrize("kind", NAMED)
@pytest.mark.parametrize("known_by", ["the environment", "its form", "its name"])
def test_a_named_object_holds_none_either(kind, known_by, monkeypatch):
    make, read = NAMED[kind]
    variable = "HUB_TOKEN" if known_by == "the environment" else "OTHER"

    def training(run, tick):
        config = {"password": os.environ[variable]}
        held = make(config["password"])
        run.restore(**{} if kind == "a stream" else {"held": held})
        for _ in run.steps(held if kind == "a stream" else range(3)):
            tick()
        return read(held), config["password"]

    def attempt(token, stop):
        monkeypatch.setenv(variable, token)
        return in_child(lambda: print(*resuming.attempt(training, stop) or (), end="")).out

    first, second = (TOKEN, TOKEN + "c") if known_by == "its form" else ("a1" * 12, "b2" * 12)
    attempt(first, 2)
    assert attempt(second, None) == f"{second} {second}"
    assert attempts()[-1].verdict in ("exact", "changed" if kind == "a list" else "exact")
    stored = b"".join(files_in("run").values())
    assert first.encode() not in stored and second.encode() not in stored
    if kind != "a stream" and known_by != "the environment":
        assert "<hidden:" in str(Run("run").latest().load("held"))


def test_a_page_token_that_training_puts_into_a_state_dict_is_state():
    def training(run, tick):
        client, seen = Saving(""), []
        run.restore(client=client)
        for step in run.steps(until=4):
            seen.append(client.api_key[:3])
            client.api_key = CODES[step % 3]
            tick()
        return seen

    resuming.resumes_exactly(training)
