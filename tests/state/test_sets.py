"""A set's order depends on its history. It must go on as it would have under plain Python."""

import gc
import json
import random
import sys

import pytest

from runmgr.objects import sets
from runmgr.objects.decoder import Decoder
from runmgr.objects.encoder import Encoder
from tests.state.resuming import each, load, resumes_exactly, save

ITEMS = {
    "close": lambda draw: draw.randrange(300),
    "far": lambda draw: draw.randrange(-(10**6), 10**6),
    "pairs": lambda draw: (draw.randrange(30), draw.randrange(30)),
    "floats": lambda draw: draw.randrange(500) / 7,
    "texts": lambda draw: f"word{draw.randrange(500)}",
}


def use(pool, item, seed, count):
    """Returns what `pop` gave, and the order at the end."""
    draw, popped = random.Random(seed), []
    for _ in range(count):
        if (choice := draw.random()) < 0.6:
            pool.add(item(draw))
        elif choice < 0.85:
            pool.discard(item(draw))
        elif choice < 0.99 and pool:
            popped.append(pool.pop())
        else:
            pool -= set(list(pool)[::2])
    return popped, list(pool)


def decoded(value, change=lambda node: None):
    change(node := json.loads(json.dumps(Encoder().encode(value))))
    return Decoder({}).decode(node)


@pytest.mark.parametrize("item", ITEMS.values(), ids=ITEMS)
def test_a_set_with_any_history_goes_on_alike(item):
    for seed in range(200):
        use(pool := set(), item, seed, random.Random(seed).choice([3, 12, 60, 400]))
        sets.fill(refilled := set(range(seed)), list(pool), sets.slots_of(pool))
        others = refilled, sets.copy_of(pool), decoded(pool)
        frozen = frozenset(list(pool)[::-1])
        assert list(decoded(frozen)) == list(frozen)
        expected = use(pool, item, -seed - 1, 100)
        assert [use(other, item, -seed - 1, 100) for other in others] == [expected] * 3


def chosen_samples(run, tick):
    labelled, draw = set(), random.Random(0)
    for _ in run.steps(until=6):
        labelled.update(draw.sample(range(50_000), 400))  # Enough to be packed.
        tick()
    return list(labelled)


def free_slots(run, tick):
    """After each step it has the items that it had, in the same order."""
    free, used = set(range(5)), []
    for _ in run.steps(until=7):
        used.append(free.pop())
        free.add(used[-1])
        tick()
    return used


def emptied_in_each_step(run, tick):
    seen, orders = set(), []
    for step in run.steps(until=6):
        seen.update(range(0, 1000, 100 if step > 2 else 10))
        orders.append(list(seen))
        for item in orders[-1]:
            seen.remove(item)
        tick()
    return orders


class Pool(set):
    pass


def subclass_and_frozen(run, tick):
    pool, frozen, orders = Pool(), frozenset(), []
    for step in run.steps(until=6):
        orders += [list(frozen), use(pool, ITEMS["far"], step, 40)]
        frozen = frozenset(sorted(pool))
        tick()
    return orders


def named(run, tick):
    state, orders = {"pool": set()}, []
    run.restore(state=state)
    for step in run.steps(until=6):
        orders.append(use(state["pool"], ITEMS["pairs"], step, 40))
        tick()
    return orders


@each(chosen_samples, free_slots, emptied_in_each_step, subclass_and_frozen, named)
def test_sets_resume_in_their_order(training):
    resumes_exactly(training)


def test_items_with_other_hashes_are_all_found():
    first, second = ([object() for _ in range(50)] for _ in range(2))
    sets.fill(pool := set(), second, sets.slots_of(set(first)))
    assert len(pool) == 50 and all(item in pool for item in second)


@pytest.mark.parametrize("slots", ["//8=", "/wA=", "AAA=", "8AA=", "//8AAA=="])
def test_slots_that_do_not_fit_lose_nothing(slots):
    pool = decoded({4, 5, 6, 7}, lambda node: node.update(slots=slots))
    assert sorted(pool) == [4, 5, 6, 7] and all(item in pool for item in range(4, 8))
    assert 8 not in pool


def test_a_table_holds_one_reference_to_each_item():
    items = [float(number) for number in range(1000, 1100)]
    before = list(map(sys.getrefcount, items))
    pool = set(items)
    pool.pop()
    copy = sets.copy_of(pool)
    gc.collect()
    assert {*map(id, gc.get_referents(copy))} == {*map(id, pool)}
    del pool, copy
    assert list(map(sys.getrefcount, items)) == before


def test_a_set_that_an_earlier_release_stored_has_the_size_of_its_table(monkeypatch):
    pool = set(range(200))
    for number in set(range(200)) - {7, 100, 129, 160}:
        pool.discard(number)
    monkeypatch.setattr(sets, "slots_of", lambda value: {"size": value.__sizeof__()})
    save(state={"pool": pool})
    load(state=(state := {}))
    assert list(state["pool"]) == [7, 100, 129, 160]
