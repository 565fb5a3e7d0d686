import collections
import copy
import datetime
import enum
import io
import itertools
import json
import mmap
import random
import sys
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from runmgr import Run, RunWarning
from runmgr.errors import Misfit
from runmgr.objects.decoder import Decoder
from runmgr.tracked.tracker import Tracker
from tests.state.resuming import each, load, resumes_exactly, save


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1
        return self


class Slotted:
    __slots__ = ("__secret", "late", "seen")

    def __init__(self):
        self.__secret, self.seen = 1, []

    def add(self, value):
        self.__secret *= 2
        self.late = value
        self.seen.append(self.__secret * value)


def meters(run, tick):
    meter, slotted, state = Meter(), Slotted(), {"all": [], "named": SimpleNamespace(n=0)}
    run.restore(meter=meter, slotted=slotted, state=state)
    for _ in run.steps(until=4):
        meter.add(value := random.random())
        slotted.add(value)
        state["all"].append((Meter().add(value), copy.copy(slotted)))
        state["named"].n += sum(each.total + other.late for each, other in state["all"])
        tick()
    return meter.total, slotted.seen, state["named"].n


def classes_of_a_function(run, tick):
    Transition = collections.namedtuple("Transition", "state reward")
    Phase = enum.Enum("Phase", "WARM COLD")

    @dataclass
    class Episode:
        steps: list = field(default_factory=list)

        def total(self):
            return sum(step.reward for step in self.steps)

    state = {"episodes": [], "phase": Phase.WARM}
    run.restore(state=state)
    for step in run.steps(until=5):
        if step % 2:
            state["episodes"].append(Episode())
        assert (state["phase"] is Phase.COLD) == (step > 1)
        state["phase"] = Phase.COLD
        state["episodes"][-1].steps.append(Transition(torch.rand(2), random.random()))
        assert type(state["episodes"][0].steps[0]) is Transition
        tick()
    return [episode.total() for episode in state["episodes"]]


def extended_containers(run, tick):
    class Ring(list):
        at = 0

    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    class Window(collections.deque):
        pushes = 0

    ring, state = Ring([0, 0]), {"rows": [], "window": Window(maxlen=2)}
    run.restore(ring=ring, state=state)
    for step in run.steps(until=5):
        ring[ring.at], ring.at = step, 1 - ring.at
        state["window"].append(step)
        state["window"].pushes += 1
        state["rows"].append(Attributes(age=0))
        for row in state["rows"]:
            row.age += 1
        tick()
    assert ring == [5, 4]
    return [row["age"] for row in state["rows"]], list(state["window"]), state["window"].pushes


class Replay:
    def __init__(self):
        self.rows = np.zeros(3, [("state", "f4", (2,)), ("done", "?")])
        self.notes = np.empty(3, object)
        self.at, self.rng, self.kind = 0, np.random.default_rng(1), np.dtype("f4")


class Agent:
    def __init__(self, model, optimizer):
        self.model, self.optimizer, self.target = model, optimizer, copy.deepcopy(model)
        self.parameters = list(model.parameters())
        self.replay, self.squash, self.lock = Replay(), lambda x: x.tanh(), threading.Lock()
        self.loader, self.file, self.on_step = DataLoader(range(4)), sys.stderr, self.count
        self.steps, self.replay.owner = 0, self

    def count(self):
        self.steps += 1


def an_agent_with_a_replay_buffer(run, tick):
    model = nn.Linear(2, 1)
    agent = Agent(model, torch.optim.Adam(model.parameters(), 0.1))
    run.restore(agent=agent, model=model)
    replay = agent.replay
    for _ in run.steps(until=5):
        replay.rows[replay.at] = replay.rng.normal(size=2), False
        replay.notes[replay.at], replay.at = {"step": agent.steps}, (replay.at + 1) % 3
        x = torch.tensor(replay.rows["state"][replay.rng.integers(3)].copy())
        with agent.lock:
            (agent.squash(model(x)) - agent.target(x).detach() - 1).square().sum().backward()
        agent.optimizer.step()
        agent.optimizer.zero_grad()
        agent.target.bias.data.lerp_(agent.parameters[1].data, 0.5)
        agent.on_step()
        tick()
    assert agent.model is model and replay.owner is agent and agent.parameters[0] is model.weight
    return model.state_dict(), agent.target.state_dict(), replay.notes.tolist()


def a_gymnasium_environment(run, tick):
    gymnasium = pytest.importorskip("gymnasium")
    env = gymnasium.make("CartPole-v1", max_episode_steps=3)
    env = gymnasium.wrappers.NormalizeObservation(gymnasium.wrappers.RecordEpisodeStatistics(env))
    seen = []
    run.restore(env=env, seen=seen)
    env.reset(seed=3)
    env.action_space.seed(4)
    for _ in run.steps(until=7):
        observation, _, ended, cut, _ = env.step(env.action_space.sample())
        seen.append(env.reset()[0] if ended or cut else observation)
        tick()
    return seen, list(env.env.return_queue)


def attributes_that_come_and_go(run, tick):
    holder = Meter()
    holder.warm_up = 2
    run.restore(holder=holder)
    for step in run.steps(until=4):
        holder.add(getattr(holder, "warm_up", 10) + getattr(holder, "bonus", 0))
        if step == 2:
            del holder.warm_up
            holder.bonus = 100
        tick()
    assert holder.total == 224
    return holder.total


@each(
    meters,
    classes_of_a_function,
    extended_containers,
    an_agent_with_a_replay_buffer,
    a_gymnasium_environment,
    attributes_that_come_and_go,
)
def test_plain_objects_resume_exactly(training):
    resumes_exactly(training)


def test_no_constructor_runs_and_a_reader_gets_plain_data(monkeypatch):
    checkpoint = save(state={"meters": [Meter().add(2.0)]})
    monkeypatch.setattr(Meter, "__init__", lambda self: pytest.fail("The constructor ran."))
    load(state=(state := {}))
    assert vars(state["meters"][0]) == {"total": 2.0, "count": 1}
    assert checkpoint.load("state") == {"meters": [{"total": 2.0, "count": 1}]}


def test_an_attribute_that_the_code_has_gained_stays():
    save(meter=Meter().add(2.0))
    (meter := Meter()).unit = "ms"
    load(meter=meter)
    assert vars(meter) == {"total": 2.0, "count": 1, "unit": "ms"}


def test_values_of_the_standard_library_come_back():
    (stream := io.BytesIO(b"scales")).seek(2)
    values = [slice(1, None), datetime.datetime(2020, 1, 2, 3), datetime.timedelta(1, 2)]
    save(state={"stream": stream, "values": values})
    load(state=(state := {}))
    assert (state["stream"].read(), state["values"]) == (b"ales", values)


def test_what_cannot_be_looked_into_is_named():
    (holder := Meter()).shared = mmap.mmap(-1, 8)
    with pytest.warns(RunWarning, match=r"cannot look into holder\.shared \(a mmap\)"):
        save(holder=holder)


def test_a_function_and_an_iterator_that_a_step_made_come_back():
    def training(run, tick):
        run.restore(state=(state := {"jobs": []}))
        for step in run.steps(until=4):
            job = SimpleNamespace(tickets=itertools.count(step), scale=lambda x, by=step: x * by)
            state["jobs"].append(job)
            state["sum"] = sum(each.scale(next(each.tickets)) for each in state["jobs"])
            tick()
        return state["sum"]

    assert resumes_exactly(training) == 40


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("wave:Wave_read", {}),
        ("subprocess:Popen", {}),
        (f"{__name__}:Meter", {"add": {"$": "supplied", "description": "code os:makedirs"}}),
    ],
)
def test_a_checkpoint_imports_nothing_and_reaches_no_library(name, fields):
    fields = {key: node | {"path": None} for key, node in fields.items()}
    tree = json.loads(json.dumps({"$": "object", "class": name, "fields": fields}))
    before = set(sys.modules)
    with pytest.raises(Misfit):
        Tracker().lookup().loader().revived(None, Decoder({}, shared={}).decode(tree), "state")
    assert set(sys.modules) == before


def test_a_changed_hyperparameter_reaches_an_attribute_that_training_never_moved():
    def last(limit):
        with Run("run", {"limit": limit}, allow_changes=True) as run:
            (meter := Meter()).limit = limit
            run.restore(meter=meter)
            for _ in run.steps(until=limit):
                meter.add(meter.limit)
        return meter.total

    assert (last(2), last(3)) == (4, 7)
