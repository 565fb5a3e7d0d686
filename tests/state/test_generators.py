"""Generators that training makes, and that the code of a resume does not make again."""

import contextlib
import csv
import gc
import heapq
import itertools
import os
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from tests.stops import assert_exact, attempt, every_resume

ITEMS = list(range(10, 13))


def shuffled(items, *more, size=1, **options):
    order = torch.randperm(len(items))
    for start in range(0, len(items), size):
        yield [items[at] for at in order[start : start + size]], more, options


def nested():
    for outer in "ab":
        yield from ((outer, inner) for inner in range(2))


def counting_in_a_cell():
    count = 0

    def add():
        nonlocal count
        count += 2

    while count < 5:
        add()
        yield count
        count -= 1


def passing_on(iterator):
    for item in iterator:
        yield item, torch.rand(())


def answered():
    total = 0
    for _ in range(3):
        try:
            total += 1
            answer = yield total
            total += answer or 0
        finally:
            total *= 2


def after_a_branch():
    if torch.rand(()) < 0.5:
        sign = -1
        yield sign
    else:
        sign = 1
    yield sign * 2
    yield sign * 3


def catching():
    items = iter(ITEMS[:1])
    for _ in range(3):
        try:
            yield next(items)
        except StopIteration:
            try:
                yield 1 / 0
            except ZeroDivisionError as error:
                del error
                yield from ITEMS[:2]
            yield "again"


def deleting():
    first = 1
    yield first
    del first
    yield sorted(locals())
    yield sorted(locals())


class Stream:
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        for item in ITEMS:
            yield item, self.passes


MAKERS = {
    "shuffled": lambda: shuffled(ITEMS, "more", other=1),
    "nested": nested,
    "cell": counting_in_a_cell,
    "passing_on": lambda: passing_on(iter(dict.fromkeys(ITEMS))),
    "two_deep": lambda: passing_on(passing_on(iter(ITEMS))),
    "answered": answered,
    "deleting": deleting,
    "bound_next": lambda: (take() for take in [iter(ITEMS).__next__] * 3),
    "branch": after_a_branch,
    "method": lambda: iter(Stream()),
    "expression": lambda: (item * 2 for item in zip(ITEMS, "abc", strict=True)),
    "loader": lambda: (batch + 1 for batch in DataLoader(ITEMS, shuffle=True)),
    "sampler": lambda: iter(BatchSampler(RandomSampler(range(5)), 2, False)),
    "wrapped": lambda: enumerate(map(str, nested())),
    "catching": catching,
    "one_of_two": lambda: nested() if torch.rand(()) < 0.5 else passing_on(iter(ITEMS)),
}


def taking(make, remakes_early=False):
    def training(run, tick):
        seen, holder = [], SimpleNamespace(items=make())
        for step in run.steps(until=9):
            try:
                seen.append(repr(next(holder.items)))
            except StopIteration:
                holder.items = make()
            if remakes_early and step % 3 == 2:
                holder.items = make()
            tick()
        return seen

    return training


@pytest.mark.parametrize("remakes_early", [False, True])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_it_goes_on_from_its_yield(make, remakes_early):
    assert_exact(taking(make, remakes_early), places=6)


def test_an_iterator_that_only_its_bound_next_holds_comes_back():
    def training(run, tick):
        take, merged, seen = iter(range(9)).__next__, heapq.merge([1, 3, 5], [2, 4, 6]), []
        for _ in run.steps(until=5):
            seen += [take(), next(merged)]
            tick()
        return seen

    assert_exact(training)


def test_it_takes_what_it_is_sent_and_runs_its_finally():
    def training(run, tick):
        seen, items = [], None
        for step in run.steps(until=3):
            items = items or answered()
            seen.append(items.send(None if step == 1 else step))
            tick()
        items.close()
        return seen

    assert_exact(training)


def test_no_finally_runs_on_the_way(capsys):
    def closing():
        try:
            yield from ITEMS
        finally:
            print("closed")

    def training(run, tick):
        items = None
        for _ in run.epochs(1):
            for _ in run.steps(range(3)):
                next(items := items or closing())
                tick()
            assert capsys.readouterr().out == ""

    attempt(training, stop_at=1)
    gc.collect()
    capsys.readouterr()
    assert isinstance(attempt(training).result, tuple)


def test_one_that_its_own_closure_leads_to_comes_back_once():
    def training(run, tick):
        seen, box = [], None
        for _ in run.steps(until=3):
            box = box or SimpleNamespace()
            if not seen:
                box.items = ((item, len(vars(box))) for item in ITEMS)
            seen.append(next(box.items))
            tick()
        return seen

    assert_exact(training)


def test_another_function_s_generator_in_its_place_is_not_taken_for_it():
    def evens():
        yield from range(0, 20, 2)

    def sums():
        yield from range(0, 20, 3)
        yield "the end"

    def training(run, tick):
        seen = []
        for _ in run.epochs(1):
            items = evens()
            for step in run.steps(range(10)):
                items = sums() if step == 1 else items
                seen.append(next(items, None))
                tick()
        return seen

    assert_exact(training)


@pytest.mark.parametrize("warm_up", [nested, counting_in_a_cell])
@pytest.mark.parametrize("is_delegating", [False, True])
def test_one_of_the_set_up_is_set_down_at_a_yield_that_is_far_off(warm_up, is_delegating):
    def phases():
        for _ in range(8000):
            yield from warm_up()
        for factor in (2, 3):
            if is_delegating:
                yield from passing_on(iter(ITEMS))
            for item in ITEMS:
                yield item * factor

    def training(run, tick):
        items, seen = phases(), []
        for step in run.steps(until=6):
            seen += itertools.islice(items, 8000 * len([*warm_up()]) if step == 1 else 1)
            del seen[:-5]
            tick()
        return repr(seen)

    assert_exact(training, places=5)


def test_a_method_such_as_str_strip_comes_back():
    def training(run, tick):
        words, seen = None, []
        for _ in run.steps(until=4):
            words = words or map(str.upper, map(str.strip, [" a", "b ", "c", "d"]))
            seen.append(next(words))
            tick()
        return seen

    assert_exact(training)


def test_one_that_stands_in_a_with_block_stops_the_resume():
    def guarded():
        with contextlib.nullcontext():
            yield from ITEMS

    outcomes = list(every_resume(taking(guarded)))
    assert all(is_same or "inside a `with`" in said for is_same, said in outcomes)
    assert not all(is_same for is_same, _ in outcomes)


def test_one_whose_function_has_been_edited_stops_the_resume():
    def made_by(body):
        exec(compile(f"def items():\n {body}", "items.py", "exec"), globals())
        return taking(globals()["items"])

    assert attempt(made_by("yield 1; yield 2"), stop_at=4).result is None
    assert "has been edited" in attempt(made_by("x = 1; yield x; yield 2")).said


def rows():
    Path("rows").write_text("a;b\n" + "".join(f'{each};"x\ny"\n' for each in range(4)))
    return csv.DictReader(open("rows", newline=""), delimiter=";")


def test_a_csv_reader_comes_back_with_its_dialect_and_its_count_of_lines():
    def training(run, tick):
        reader, numbers, seen = rows(), (int(row["a"]) for _ in range(3) for row in rows()), []
        for _ in run.steps(until=9):
            row = next(reader, None) or next(reader := rows())
            seen.append((row, reader.line_num, next(numbers)))
            tick()
        return seen

    assert_exact(training, places=4)


def test_a_tee_comes_back_with_all_that_it_has_read_ahead():
    def training(run, tick):
        (ahead, behind), seen = itertools.tee([each] for each in range(9999)), []
        for _ in run.steps(until=6):
            behind, peeking = itertools.tee(behind)
            seen += [*itertools.islice(ahead, 400)][-1] + next(behind) + next(peeking)
            tick()
        return seen

    assert_exact(training)


def times(factor):
    return lambda value: value * factor


HOLDING_CODE = {
    "a closure": lambda: map(times(2), range(9)),
    "a class, as in itertuples": lambda: map(namedtuple("Row", "a")._make, zip(range(9))),
}


@pytest.mark.parametrize("make", HOLDING_CODE.values(), ids=HOLDING_CODE)
def test_code_that_only_an_iterator_holds_stays_the_set_ups(make, monkeypatch):
    monkeypatch.setenv("STAGE", "1")

    def training(run, tick):
        items, seen = make(), []
        for _ in run.steps(until=4):
            os.environ["STAGE"] = "1"  # For this, the baseline is noted in two parts.
            seen.append(repr(next(items)))
            tick()
        return seen

    assert_exact(training, places=2)
