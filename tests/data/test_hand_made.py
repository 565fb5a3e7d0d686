"""Batches that the user's own code makes, from whatever it finds in its globals and attributes."""

import logging
import textwrap

import pytest

from runmgr.objects.loaders import places
from tests.data.attempts import (
    assert_exact,
    assert_exact_or_reported,
    attempt,
    loop_over,
    plain_loop,
    verdict,
)
from tests.support import files_in

STREAMS = {
    "a global generator": """
        def data():
            yield from generator.permutation(4)
        """,
    "a generator that the steps draw from too": """
        data = lambda own=generator: (own.integers(99) for _ in range(4))
        step = generator.random
        """,
    "a generator of a helper": """
        own = random.Random(0)
        pick = lambda: own.randrange(99)
        data = lambda: (pick() for _ in range(4))
        """,
    "a generator of a class": """
        class Config:
            own = torch.Generator().manual_seed(0)

        data = lambda: (torch.rand(1, generator=Config.own) for _ in range(4))
        """,
    "a global generator in a dataset": """
        class Stream(IterableDataset):
            def __iter__(self):
                yield from generator.permutation(8)

        data = lambda loader=DataLoader(Stream(), 2): loader
        """,
    "a global array, shuffled": """
        def data():
            np.random.shuffle(order)
            yield from order.reshape(4, 2)
        """,
    "an array of lists, shuffled": """
        rows = np.array([[0], [1, 1], [2], [3, 3]], object)

        def data():
            np.random.shuffle(rows)
            yield from map(list, rows)
        """,
    "a global list, shuffled": """
        rows = list(range(4))

        def data():
            random.shuffle(rows)
            yield from rows
        """,
    "a global tensor, replaced": """
        rows = torch.arange(4)

        def data():
            global rows
            rows = rows[torch.randperm(4)]
            yield from rows
        """,
    "a global count": """
        def data():
            global count
            for _ in range(4):
                yield (count := count + 3)
        """,
    "a count in a dict, beside one that the steps raise": """
        state = {"at": 0, "weight": 0}

        def data():
            for _ in range(4):
                state["at"] += 3
                yield state["at"], state["weight"]

        def step():
            state["weight"] += 1
        """,
    "an attribute, replaced": """
        class Batches:
            def __init__(self):
                self.rows = np.arange(4)

            def __iter__(self):
                self.rows = np.random.permutation(self.rows)
                return iter(self.rows)

        data = lambda batches=Batches(): batches
        """,
    "its own iterator, which shuffles": """
        class Batches:
            def __init__(self):
                self.rows = np.arange(4)

            def __iter__(self):
                np.random.shuffle(self.rows)
                self.at = 0
                return self

            def __next__(self):
                if self.at == 4:
                    raise StopIteration
                self.at += 1
                return self.rows[self.at - 1]

        data = lambda batches=Batches(): batches
        """,
    "its own iterator, which starts over at its end": """
        class Batches:
            def __init__(self):
                self.at = self.laps = 0

            def __iter__(self):
                return self

            def __next__(self):
                self.at += 1
                if self.at > 4:
                    self.at, self.laps = 0, self.laps + 1
                    raise StopIteration
                return self.at, self.laps

        data = lambda batches=Batches(): batches
        """,
    "buffers that the steps fill": """
        ring, sums = [[0], [1], [2]], np.array([0, np.nan])
        data = lambda: (random.choice(ring) + [sums[0]] for _ in range(4))

        def step():
            sums[0] += 1
            ring[int(sums[0]) % 3] = [random.random()]
        """,
}
SAMPLERS = {
    "a global generator": "return iter(generator.permutation(8))",
    "a global array": "np.random.shuffle(order); return iter(order)",
    "buckets, each shuffled in its turn": """
        for bucket in self.buckets.values():
            np.random.shuffle(bucket)
            yield from bucket
        """,
}
# The batch after a stop looks right even if the state is lost, since only the last one shows it.
IN_WORKERS = {
    "a global generator": "return generator.random() if index in (0, 7) else 0.0",
    "a count": "self.count += 1; return self.count * (index == 7)",
    "a global count": "global count; count += 1; return count * (index == 7)",
}
UNNOTED = {
    "a generator that it makes": """
        self.own = getattr(self, "own", None) or random.Random(torch.initial_seed())
        return self.own.random() if index in (0, 7) else 0.0
        """,
    "a list": "self.seen.append(index); return len(self.seen) * (index == 7)",
    "an order": "random.shuffle(self.order); return self.order[0] * (index == 7)",
    "a cache": "return self.cache.setdefault(index % 3, random.random()) * (index == 7)",
    "a tensor": "self.tensor[7] += 1; return self.tensor[index].item()",
    "an array": "self.array[7] += 1; return self.array[index]",
    "a text": "self.text += 'x'; return len(self.text) * (index == 7)",
}


def in_a_method(body):
    return textwrap.indent(textwrap.dedent(body).strip(), " " * 8)


@pytest.mark.parametrize("source", STREAMS.values(), ids=STREAMS)
def test_a_stream_gives_the_plain_loops_batches(source):
    assert assert_exact(loop := loop_over(source)) == plain_loop(loop)
    assert verdict(loop, 6) == "exact"


@pytest.mark.parametrize(
    "body",
    [
        "start = count\nfor index in range(4): yield start * (index == 3)",
        "for item in [0, 0, 0, count]: yield item",
    ],
    ids=["in a variable", "in a loop's items"],
)
def test_a_stream_that_began_from_what_the_steps_have_changed_since_is_not_exact(body, capfd):
    loop = loop_over(f"""
def data():
{in_a_method(body)}

def step():
    global count
    count += 1
""")
    assert verdict(loop, 2) == "unchecked"
    assert "in data came out differently" in capfd.readouterr().err


@pytest.mark.parametrize("body", SAMPLERS.values(), ids=SAMPLERS)
def test_a_sampler_gives_the_plain_loops_batches(body):
    loop = loop_over(f"""
class Sampler:
    def __init__(self):
        self.buckets = {{"short": [0, 1, 2, 3], "long": np.arange(4, 8)}}

    def __iter__(self):
{in_a_method(body)}

data = lambda loader=DataLoader(range(8), 2, sampler=Sampler()): loader
""")
    assert assert_exact(loop) == plain_loop(loop)


def in_a_worker(body, is_persistent):
    source = f"""
class Samples:
    def __init__(self):
        self.count, self.seen, self.order, self.cache, self.text = 0, [], [*range(9)], {{}}, ""
        self.tensor, self.array = torch.zeros(8), np.zeros(8)

    def __len__(self):
        return 8

    def __getitem__(self, index):
{in_a_method(body)}

data = lambda own=DataLoader(Samples(), 2, num_workers=1, persistent_workers={is_persistent}): own
"""
    return loop_over(source, epochs=2)


@pytest.mark.parametrize("body", IN_WORKERS.values(), ids=IN_WORKERS)
@pytest.mark.parametrize("is_persistent", [False, True])
def test_a_workers_state_comes_back_although_the_next_batch_does_not_show_it(body, is_persistent):
    loop = in_a_worker(body, is_persistent)
    assert assert_exact(loop, stops=(1, 2, 6)) == plain_loop(loop)
    assert verdict(loop, 6) == "exact"


@pytest.mark.parametrize("body", UNNOTED.values(), ids=UNNOTED)
def test_any_other_change_in_a_worker_has_its_batches_loaded_again(body):
    loop = in_a_worker(body, is_persistent=False)
    assert assert_exact(loop, stops=(2, 6)) == plain_loop(loop)


@pytest.mark.parametrize("body", UNNOTED.values(), ids=UNNOTED)
@pytest.mark.parametrize("why", ["it would take too long", "an earlier pass has made it"])
def test_the_resume_is_not_exact_if_that_cannot_be_done(body, why, monkeypatch):
    if not (is_persistent := "earlier" in why):
        monkeypatch.setattr(places, "_WORTH_LOADING", 0)
    assert verdict(in_a_worker(body, is_persistent), 6) in ("unchecked", "inexact")


def test_a_file_that_a_worker_opens_for_its_first_batch_is_no_change(capfd):
    body = "self.file = getattr(self, 'file', None) or open(os.devnull); return index"
    assert verdict(in_a_worker(f"import os; {body}", is_persistent=False), 6) == "exact"
    assert "replaying" not in capfd.readouterr().err


def test_a_global_that_only_the_steps_change_does_not_make_checkpoints_grow():
    loop = loop_over("""
        import types

        args = types.SimpleNamespace(steps=500, step=0)
        data = lambda: (index for index in range(args.steps) if args.step >= 0)

        def step():
            args.step += 1
        """)
    for stop_at in (10, 400):
        attempt(loop, f"run{stop_at}", stop_at)
    small, large = (sum(map(len, files_in(f"run{n}/checkpoints").values())) for n in (10, 400))
    assert large < small + 20 * 400  # The test's own list of batches takes 10 bytes for each.


def test_an_array_that_is_too_large_to_copy_for_each_pass_stops_the_resume():
    source = """
        rows = np.arange(4 + (4 << 20)).reshape(4, -1)

        def data():
            np.random.shuffle(rows)
            yield from rows[:, 0]
        """
    assert assert_exact_or_reported(loop_over(source, epochs=1), "differs at batch")


CHANGED_BY_STEPS = {
    "a list": "samples.rows[count % 8] += 10",
    "a list that grows": "samples.rows.insert(0, count)",
    "a dict": "samples.table[count % 8] += 10",
    "an array": "samples.array[count % 8] += 10",
    "a tensor": "samples.tensor[count % 8] += 10",
    "a global": "order[count % 8] += 10",
}


@pytest.mark.parametrize("change", CHANGED_BY_STEPS.values(), ids=CHANGED_BY_STEPS)
@pytest.mark.parametrize("is_stream", [False, True])
def test_new_workers_get_the_dataset_as_it_was_when_the_pass_began(change, is_stream):
    source = f"""
class Samples:
    def __init__(self):
        self.rows, self.table = [*range(8)], dict.fromkeys(range(8), 0)
        self.array, self.tensor = np.zeros(8), torch.zeros(8)

    def __len__(self):
        return 8

    def __getitem__(self, at):
        return self.rows[at] + self.table[at] + self.array[at] + self.tensor[at].item() + order[at]

class Stream(Samples, IterableDataset):
    def __iter__(self):
        return map(Samples.__getitem__.__get__(self), range(8))

samples, count = {"Stream" if is_stream else "Samples"}(), 5
data = lambda own=DataLoader(samples, 2, num_workers=1): own

def step():
    global count
    count += 1
    {change}
"""
    assert assert_exact(loop := loop_over(source, epochs=2), stops=(2, 5)) == plain_loop(loop)


def test_a_sampler_may_order_a_pass_by_a_list_that_the_steps_change():
    loop = loop_over("""
        class HardestFirst:
            def __init__(self):
                self.losses = [0.0] * 8

            def __iter__(self):
                return iter(sorted(range(8), key=self.losses.__getitem__))

        sampler = HardestFirst()
        data = lambda own=DataLoader(range(8), 2, sampler=sampler): own

        def step():
            sampler.losses[random.randrange(8)] = -random.random()
        """)
    assert assert_exact(loop, stops=(2, 6, 7)) == plain_loop(loop)


def test_the_insides_of_a_logger_that_a_dataset_holds_are_left_alone():
    loop = loop_over("""
        import logging

        class Samples(list):
            def __init__(self):
                self += range(8)
                self.log = logging.getLogger("samples")

        data = lambda own=DataLoader(Samples(), 2, num_workers=1): own
        step = lambda: logging.getLogger(f"made by a step {random.random()}")
        """)
    attempt(loop, "run", stop_at=2)
    made = set(logging.root.manager.loggerDict)
    attempt(loop, "run", stop_at=3)
    assert made <= set(logging.root.manager.loggerDict)
