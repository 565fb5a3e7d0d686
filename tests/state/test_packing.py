"""Large containers are stored by column, and come back as if each item had been stored alone."""

import collections
import dataclasses
import enum
import gc
import itertools
import json
import random
import struct
import types
import weakref
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from torch import nn
from torch.utils.data import DataLoader

import runmgr
from runmgr.objects import packing
from runmgr.objects.compare import fingerprint
from runmgr.objects.records import children
from runmgr.tensors.tensorfile import as_bytes
from tests.state.resuming import attempt, each, load, resumes_exactly, save
from tests.support import memory_growth

MANY = 1200
TRAINER = "trainer_state.safetensors"
Transition = collections.namedtuple("Transition", "obs action reward next_obs done")
Action = enum.Enum("Action", "LEFT RIGHT", module=__name__)


@dataclasses.dataclass(frozen=True)
class Frozen:
    obs: object
    reward: object


@dataclasses.dataclass(slots=True)
class Slotted:
    obs: object
    reward: object


class Plain:
    def __init__(self, obs, reward):
        self.obs, self.reward = obs, reward


class Batch(collections.namedtuple("Batch", "obs reward")):
    def __len__(self):
        return 7


def assert_alike(found, expected):
    """The same types and bits, and one thing wherever `expected` has one."""
    pending, ours, theirs = [(found, expected)], {}, {}
    while pending:
        a, b = pending.pop()
        assert type(a) is type(b)
        if isinstance(a, np.ndarray | torch.Tensor | list | dict | deque | set | Plain | Slotted):
            if id(a) in ours or id(b) in theirs:
                assert ours.get(id(a)) is b
                continue
            ours[id(a)], theirs[id(b)] = b, a
        if isinstance(a, torch.Tensor):
            assert (a.dtype, a.shape, as_bytes(a)) == (b.dtype, b.shape, as_bytes(b))
        elif isinstance(a, np.ndarray) and a.dtype.hasobject:
            assert a.shape == b.shape
            pending += zip(a.flat, b.flat, strict=True)
        elif isinstance(a, np.ndarray | np.generic):
            assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
        elif isinstance(a, float):
            assert struct.pack("d", a) == struct.pack("d", b)
        elif items := list(children(a)):
            assert getattr(a, "maxlen", None) == getattr(b, "maxlen", None)
            for mine, other in zip(items, children(b), strict=True):
                pending += zip(mine, other, strict=True)
        else:
            assert a == b


def stored_size(checkpoint):
    """The characters of JSON that describe the tracked objects."""
    with safetensors.safe_open(checkpoint.path / TRAINER, "pt") as file:
        return len(json.dumps(json.loads(file.metadata()["state"])["objects"]))


def saved_in_a_step(**values):
    """As training leaves them: none of it was there in `restore`."""
    tracked = {name: {} for name in values}
    with runmgr.Run("run") as run:
        run.restore(**tracked)
        for _ in run.steps(until=1):
            for name, value in values.items():
                tracked[name].update(value)
    return run.latest()


def round_trip(value):
    checkpoint = saved_in_a_step(state={"value": value})
    load(state=(state := {}))
    return state["value"], checkpoint


def obs(i):
    return np.full(3, i, "f4")


ITEMS = {
    "floats": lambda i: [i / 7, float("nan"), -0.0, float("inf")][i % 4],
    "tuples": lambda i: (obs(i), i, 0.5, obs(-i), i % 2 == 0),
    "namedtuples": lambda i: Transition(obs(i), np.int8(1), np.float32(i), None, np.bool_(i % 2)),
    "a namedtuple with its own length": lambda i: Batch(obs(i), i),
    "lists": lambda i: [obs(i), i, [1.0, 2]],
    "dicts": lambda i: {"obs": OrderedDict(eye=obs(i)), "info": {"end": i} if i % 9 else {}},
    "keys that compare equal": lambda i: {[1, True, 1.0][i % 3]: i},
    "dataclasses": lambda i: Frozen(obs(i), i),
    "slots": lambda i: Slotted(obs(i), i),
    "objects": lambda i: Plain(obs(i), types.SimpleNamespace(total=i)),
    "tensors": lambda i: (torch.full((1, 2), i), torch.tensor(i / 3), torch.ones(i % 3).bfloat16()),
    "ragged arrays": lambda i: np.arange(i % 6).astype(["i2", "f8", "?"][i % 5 % 3]),
    "other arrays": lambda i: (np.array(i), np.arange(6.0).reshape(2, 3).T, np.full((20, 20), i)),
    "mixed": lambda i: [None, i, 1.5, True, "é\ud83d", "\ude00", b"\0", 1j, obs(i), ()][i % 10],
    "long numbers": lambda i: (-3) ** (i % 90),
    "enums": lambda i: (Action(i % 2 + 1), Path("a") if i == 5 else f"text {i}"),
    "episodes": lambda i: deque([(obs(i), j) for j in range(i % 4)], maxlen=3 + i % 2),
}


@pytest.mark.parametrize("name", ITEMS)
def test_many_small_values_are_packed_and_keep_their_types(name):
    items = deque(map(ITEMS[name], range(MANY)), maxlen=2 * MANY)
    found, checkpoint = round_trip(items)
    assert_alike(found, items)
    assert stored_size(checkpoint) < 4000
    if name != "objects":
        assert_alike(checkpoint.load("state")["value"], items)


def ring(items):
    (array := np.zeros((2, len(items)), object))[1] = np.fromiter(items, object)
    return array


class Memory(list):
    pass


CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "subclass": Memory,
    "array of objects": ring,
    "episodes": lambda items: [items[start : start + 60] for start in range(0, MANY, 60)],
    "table": lambda items: collections.defaultdict(
        list, {(i, "a"): v for i, v in enumerate(items)}
    ),
    "counter": lambda items: collections.Counter(range(MANY)),
    "set": lambda items: {(i, i % 3) for i in range(MANY)},
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_kind_of_container_is_packed(name):
    container = CONTAINERS[name]([(obs(i), i) for i in range(MANY)])
    found, checkpoint = round_trip(container)
    assert_alike(found, container)
    assert stored_size(checkpoint) < 2000
    plain = {"subclass": list, "array of objects": np.ndarray.tolist}.get(name, lambda same: same)
    assert_alike(checkpoint.load("state.value"), plain(container))


@pytest.mark.parametrize("make", [obs, lambda i: torch.full((2,), i), lambda i: {"eye": obs(i)}])
def test_an_observation_in_many_places_is_one_thing_again(make):
    seen = list(map(make, range(MANY + 1)))
    buffer = [Transition(seen[i], 0, 1.0, seen[i + 1], False) for i in range(MANY)]
    values = {
        "before": {"first": seen[0]},
        "state": {"early": seen[5], "buffer": buffer, "copy": buffer[::-1], "obs": seen[-1]},
        "other": {"last": buffer[-1], "seen": seen},
    }
    checkpoint = saved_in_a_step(**values)
    load(**(found := {name: {} for name in values}))
    assert_alike(found, values)
    assert stored_size(checkpoint) < 5000
    assert_alike(checkpoint.load("other"), values["other"])


def test_a_shared_observation_is_stored_once():
    seen = [np.full(1000, i, "u1") for i in range(200)] * 6
    _, checkpoint = round_trip(list(itertools.pairwise(seen)))
    assert checkpoint._manifest.size < 300_000


def test_a_tensor_and_its_detached_twin_stay_one_memory():
    seen = [torch.full((2,), i + 1j) for i in range(MANY)]
    saved_in_a_step(state={"all": [(t.detach(), t.detach()) for t in seen], "last": seen[-1]})
    load(state=(state := {}))
    assert state["all"][-1][0] is state["all"][-1][1] is state["last"]


def test_a_conjugate_is_not_taken_for_the_tensor_that_it_views():
    items = [(t := torch.tensor([i + 1j]), t.conj() if i == 3 else None) for i in range(MANY)]
    assert round_trip(items)[0][3][1].item() == 3 - 1j


def test_views_into_stored_arrays_stay_views():
    table, items = np.zeros((2, 3)), [[obs(i)] for i in range(MANY)]
    items[7].append(table[1])
    items[8].append(items[2][0][1:])
    saved_in_a_step(state={"table": table, "items": items, "part": items[9][0][:1]})
    load(state=(state := {}))
    for view in (state["items"][7][1], state["items"][8][1], state["part"]):
        view += 100
    assert state["table"][:, 0].tolist() == [0, 100]
    assert [state["items"][i][0].tolist() for i in (2, 9)] == [[2, 102, 102], [109, 9, 9]]


def test_each_restored_array_owns_its_memory():
    found, _ = round_trip([(obs(i), torch.ones(2)) for i in range(MANY)])
    assert (found[5][0].base, found[5][0].flags.writeable) == (None, True)
    assert found[5][1].untyped_storage().nbytes() == 8


def test_items_that_lead_to_each_other_and_to_their_container_come_back():
    items = [Plain(obs(i), None) for i in range(MANY)]
    for item, following in zip(items, [*items[1:], items], strict=True):
        item.reward = following
    assert_alike(round_trip(items)[0], items)


def test_what_cannot_be_stored_is_named_by_its_place():
    items = [{"info": [0, 1]} for _ in range(MANY)]
    items[77]["info"].append(iter(()))
    with pytest.raises(runmgr.CheckpointError, match="Cannot store buffer/77/info/2"):
        save(buffer=items)


def test_an_item_of_a_class_that_is_gone_is_an_error_that_names_it():
    kind = type("Gone", (), {"__module__": "nowhere"})
    saved_in_a_step(state={"items": [kind() for _ in range(MANY)]})
    kind.__qualname__ = "Renamed"
    with pytest.raises(runmgr.CheckpointError, match=r"item of state/items is a nowhere:Gone"):
        attempt(lambda run, tick: (run.restore(state={}), list(run.steps(until=2))))


def random_value(draw, made, depth):
    """Any nesting, with things that were made earlier, and with cycles."""
    if made and draw.random() < 0.15:
        return draw.choice(made)
    kind = draw.randrange(13 if depth else 6)
    if kind < 4:
        return [draw.random(), draw.choice([None, 3, "a", Action.LEFT]), np.float16(1), 2**70][kind]
    made.append(
        [obs(len(made)), torch.ones(len(made) % 3 + 1), [], [], {}, deque(), {1}, Plain(1, 2), []][
            kind - 4
        ]
    )
    value = made[-1]
    items = [
        random_value(draw, made, depth - 1) for _ in range(draw.randrange(4) if kind > 5 else 0)
    ]
    if isinstance(value, list | deque):
        value.extend(items)
    elif isinstance(value, dict | Plain):
        (value if isinstance(value, dict) else vars(value)).update(zip("abc", items, strict=False))
    return tuple(items) if kind == 12 else value


@pytest.fixture
def packs_early(monkeypatch):
    """Containers of a few items are packed, so that tests can be small."""
    monkeypatch.setattr(packing, "FEWEST", 2)
    monkeypatch.setattr(packing, "FEWEST_ROWS", 2)


@pytest.mark.parametrize("seed", range(400))
def test_any_structure_comes_back_and_counts_as_unchanged(seed, packs_early):
    draw, made = random.Random(seed), []
    values = {
        name: {"items": [random_value(draw, made, 3) for _ in range(draw.choice([1, 3, 30]))]}
        for name in "abc"
    }
    saved_in_a_step(**values)
    with runmgr.Run("run") as run:
        run.restore(**(found := {name: {} for name in values}))
        assert not list(run.steps(until=1))
    assert_alike(found, values)
    assert len(run.checkpoints()) == 1


def learns_from_a_buffer(run, tick):
    model, buffer, state = nn.Linear(3, 1), deque(maxlen=MANY), {"obs": obs(0)}
    optimizer = torch.optim.Adam(model.parameters())
    run.restore(model=model, optimizer=optimizer, buffer=buffer, state=state)
    for step in run.steps(until=4):
        state["obs"] += 1  # Which changes the last transition too.
        for _ in range(MANY - 100):
            following = np.random.rand(3).astype("f4")
            buffer.append(Transition(state["obs"], step, random.random(), following, False))
            state["obs"] = following
        batch = np.stack([each.next_obs for each in [*random.sample(buffer, 8), buffer[0]]])
        model(torch.from_numpy(batch)).square().mean().backward()
        optimizer.step()
        tick()
    return model.state_dict(), sum(each.next_obs.sum() for each in buffer)


def holds_items_of_a_prefilled_list(run, tick):
    table, kept = np.zeros((2, 3)), obs(0)
    items = [(obs(i), i) for i in range(5000)]
    items[2999:3002] = (table[0], 0), (kept, 0), (table[1], 0)
    items[3002] = (layer := nn.Linear(1, 1), 0)
    run.restore(items=items)
    taken_later = items[4000][0]
    for _ in run.steps(until=3):
        for index in (3000, 3001, 4000, 4001):
            items[index][0][:] += 1
        layer.bias.data += 1
        tick()
    return kept, table, taken_later, items[4001], layer.state_dict()


class Agent:
    def __init__(self):
        self.total = 0


class Population:
    def __init__(self, agents):
        self.agents, self.history = agents, deque()

    def state_dict(self):
        return {"agents": self.agents, "history": self.history}

    def load_state_dict(self, state):
        self.agents, self.history = state["agents"], state["history"]


def has_objects_in_a_state_dict(run, tick):
    population = Population([Agent() for _ in range(MANY)])
    last = population.agents[-1]
    run.restore(population=population)
    for step in run.steps(until=3):
        last.total += step
        population.history.extend(Frozen(obs(i), step) for i in range(MANY))
        tick()
    return last.total, population.agents[-1].total, list(population.history)[::500]


class Shuffler(torch.utils.data.Sampler):
    def __init__(self):
        self.order = list(range(MANY))

    def __iter__(self):
        self.order.reverse()
        self.order.append(self.order.pop(3))
        return iter(self.order[:3])


def samples_from_a_tracked_order(run, tick):
    sampler, seen = Shuffler(), []
    run.restore(sampler=sampler, seen=seen)
    for _ in run.epochs(2):
        for batch in run.steps(DataLoader(range(MANY), sampler=sampler)):
            seen.append(batch.item())
            tick()
    return seen


def keeps_its_memory_in_a_module(run, tick):
    agent = nn.Linear(1, 1)
    agent.memory, agent.last = deque(maxlen=MANY), torch.zeros(1)
    run.restore(agent=agent)
    for step in run.steps(until=3):
        agent.last += 1  # Which changes the last transition too.
        agent.memory.extend((obs(i), step, torch.rand(1)) for i in range(MANY - 5))
        agent.last = agent.memory[-1][2]
        tick()
    return list(agent.memory)[:7]


def test_a_modules_attribute_is_packed_too():
    attempt(keeps_its_memory_in_a_module)
    with safetensors.safe_open(runmgr.Run("run").latest().path / TRAINER, "pt") as file:
        assert len(file.keys()) < 30


@pytest.mark.parametrize(("in_background", "copies"), [(True, 1), (False, 0)])
def test_a_save_makes_no_further_copy_of_packed_arrays(in_background, copies):
    frames = [np.full(50_000, i % 256, "u1") for i in range(2000)]

    def save_once():
        with runmgr.Run("run", {"runmgr": {"background_save": in_background}}) as run:
            run.restore(buffer=deque(frames))
            run.save()

    assert memory_growth(save_once) < (copies + 0.6) * 100e6
    assert_alike(list(runmgr.Run("run").latest().load("buffer")), frames)


@each(
    keeps_its_memory_in_a_module,
    learns_from_a_buffer,
    holds_items_of_a_prefilled_list,
    has_objects_in_a_state_dict,
    samples_from_a_tracked_order,
)
def test_training_with_large_containers_resumes_exactly(training):
    resumes_exactly(training)


def test_a_list_that_was_filled_before_restore_is_packed_too():
    seen = list(np.zeros((5001, 3)))
    items = [Frozen(seen[i], {"next": seen[i + 1]}) for i in range(5000)]
    del seen
    assert stored_size(save(items=items)) < 2000


def test_an_item_is_freed_as_soon_as_its_buffer_drops_it():
    gc.disable()
    try:
        with runmgr.Run("run") as run:
            run.restore(buffer=(buffer := deque((obs(i), torch.ones(1)) for i in range(MANY))))
            run.save()
            dropped = list(map(weakref.ref, buffer[MANY // 2]))
            buffer.clear()
            assert [each() for each in dropped] == [None, None]
    finally:
        gc.enable()


def test_items_refer_to_tracked_objects_and_keep_their_code(packs_early):
    def build():
        model = nn.Linear(1, 1)
        return model, {"items": []}

    model, state = build()
    with runmgr.Run("run") as run:
        run.restore(model=model, state=state)
        for _ in run.steps(until=1):
            state["items"] += [Frozen(model, model.bias.detach()) for _ in range(3)]
            state["items"] += [obs(0), obs(1), Plain(obs, 1)]
    model, state = build()
    load(model=model, state=state)
    assert state["items"][2].obs is model
    assert state["items"][2].reward.data_ptr() == model.bias.data_ptr()
    assert state["items"][-1].obs is obs


def test_a_packed_object_that_is_not_named_is_carried_along():
    items = [Slotted(obs(i), Action.LEFT) for i in range(MANY)]
    saved_in_a_step(state={"items": items, "last": items[-1]}, other={})
    with pytest.warns(runmgr.RunWarning, match="also holds state"), runmgr.Run("run") as run:
        run.restore(other={})
        for _ in run.steps(until=2):
            pass
    assert (run.latest().step, stored_size(run.latest()) < 2000) == (2, True)
    load(state=(state := {}), other={})
    assert_alike(state, {"items": items, "last": items[-1]})


def test_a_change_to_one_packed_value_is_seen():
    items = [(obs(i), i) for i in range(MANY)]
    before = fingerprint(items, {})
    assert fingerprint([(each.copy(), i) for each, i in items], {}) == before
    items[700][0][1] += 1
    assert fingerprint(items, {}) != before


@pytest.mark.parametrize("odd", [-0.0, float("inf"), 1, True, np.float64(1), b"g" * 4, Path("g")])
@pytest.mark.parametrize("at", [1, 1024, 2999])
def test_one_other_value_among_floats_keeps_its_type(odd, at):
    values = [index / 7 for index in range(3000)]
    values[at] = odd
    assert repr(save(values=values).load("values")) == repr(values)
