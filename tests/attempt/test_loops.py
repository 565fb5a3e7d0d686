import signal
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

from runmgr import CheckpointError, ConfigError, Run, RunError, RunWarning, Stopped
from tests.support import in_child

KEEP_ALL = {"runmgr": {"keep_last": "all"}}


def saved(run):
    return [(each.step, each.epoch, each.metrics) for each in run.checkpoints()]


def stop():
    signal.raise_signal(signal.SIGTERM)


def test_steps_count_from_one_and_epochs_from_zero():
    with Run("run") as run:
        run.restore(state={})
        assert [(e, run.epoch, run.step, x) for e in run.epochs(2) for x in run.steps("ab")] == [
            (0, 0, 1, "a"),
            (0, 0, 2, "b"),
            (1, 1, 3, "a"),
            (1, 1, 4, "b"),
        ]
        assert list(run.steps(until=6.0)) == [5, 6]
        assert [(run.epoch, x) for x in run.steps("abc", until=9, accumulate=2)] == [
            (2, ["a", "b"]),
            (2, ["c"]),
            (3, ["a", "b"]),
        ]
        assert list(run.steps("a", accumulate=1)) == [["a"]]


def test_one_checkpoint_serves_every_reason_and_has_its_own_steps_metrics():
    with Run("run", {"runmgr": {"save_every": 2, "keep_last": "all"}}) as run:
        run.restore(state={})
        for epoch in run.epochs(2):
            for _ in run.steps("abc"):
                if run.step != 2:
                    run.log(loss=run.step)
            run.save(val=epoch)
    assert saved(run) == [
        (2, 0, {}),
        (3, 0, {"loss": 3, "val": 0}),
        (4, 1, {"loss": 4}),
        (6, 1, {"loss": 6, "val": 1}),
    ]


def test_a_timer_saves_at_the_next_place():
    with Run("run", {"runmgr": {"save_every": "0.000001s", "keep_last": "all"}}) as run:
        run.restore(state={})
        for _ in run.steps(until=3):
            run.checkpoints()
    assert [each.step for each in run.checkpoints()] == [1, 2, 3]


def test_nothing_is_saved_after_an_exception():
    with pytest.raises(ZeroDivisionError), Run("run", {"runmgr": {"save_every": 2}}) as run:
        run.restore(state={})
        for step in run.steps(until=9):
            run.save() if step == 3 else None
            1 / (step - 3)
    assert run.latest().step == 2
    assert "ZeroDivisionError" in (run.path / "logs" / "output.log").read_text()


def test_steps_left_by_a_break_are_saved_at_exit_without_metrics():
    with Run("run") as run:
        run.restore(state={})
        for letter in (steps := run.steps("abcd")):
            run.log(loss=1)
            if letter == "b":
                break
    assert saved(run) == [(2, 0, {})]
    assert list(steps) == []
    with run:
        run.restore(state={})
        assert list(run.steps("abcd")) == []  # It stays ended.


def test_a_break_of_the_inner_loop_ends_only_that_epoch():
    with Run("run") as run:
        run.restore(state={})
        assert [next(run.steps("abc")) for _ in run.epochs(3)] == ["a"] * 3
    assert saved(run) == [(3, 2, {})]


def test_finish_within_an_epoch_lets_its_body_end_and_stays_ended():
    def train():
        with Run("run") as run:
            run.restore(state={})
            seen = []
            for _ in run.epochs(5):
                for letter in run.steps("abc"):
                    seen.append(letter)
                    run.finish() if run.step == 5 else None
                seen.append("|")
            return "".join([*seen, *run.steps("xyz")])

    assert (train(), train()) == ("abc|ab|", "abc|ab|")


def test_code_after_the_loop_never_runs_after_a_stop():
    reached = []
    with pytest.raises(Stopped) as stopped, Run("run") as run:
        run.restore(state={})
        for _ in run.steps(until=1):
            stop()
        reached.append(True)
    assert (stopped.value.code, reached, run.latest().step) == (75, [], 1)


def test_stepping_between_save_and_its_checkpoint_warns_once():
    with Run("run") as run, pytest.warns(RunWarning, match="describe other weights") as caught:
        model = nn.Linear(1, 1)
        run.restore(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
        for _ in run.steps(until=3):
            run.save(val=1)
            optimizer.step()
    assert len(caught) == 1


def test_a_loop_of_ones_own_resumes_by_its_tracked_counter():
    def train(until):
        with Run("run") as run:
            run.restore(state=(state := {"done": 0, "draws": []}))
            while state["done"] < until:
                state["done"] += 1
                state["draws"].append(torch.rand(()).item())
                run.save()
        return state["draws"]

    train(1), train(3)
    assert train(5) == torch.rand(5, generator=torch.Generator().manual_seed(0)).tolist()


def test_a_cell_without_a_loop_adds_to_a_run_and_loses_nothing():
    run = Run("run", KEEP_ALL)
    with pytest.raises(Stopped), run:
        run.restore(model=nn.Linear(1, 1), state={"n": 7})
        for step in run.steps(until=4):
            stop() if step == 2 else None
    for name in ("first", "second"):
        with run:
            run.restore(model=nn.Linear(1, 1))
            run.save({name: 1})
    assert run.metrics() == [{"step": 2, "first": 1}, {"step": 2, "second": 1}]
    with run:
        run.restore(model=nn.Linear(1, 1), state=(state := {}))
        assert (list(run.steps(until=4)), state) == ([3, 4], {"n": 7})


def test_an_object_first_tracked_inside_a_step_is_restored_there():
    def train(until):
        with Run("run") as run, warnings.catch_warnings(action="ignore"):
            run.restore(state={})
            late = None
            for step in run.steps(until=until):
                if step >= 2 and late is None:
                    run.restore(late=(late := {"n": 0}))
                if late:
                    late["n"] += 1
        return late

    train(3)
    assert train(5) == {"n": 4}


def test_code_that_no_longer_reaches_the_saved_loop_is_an_error():
    with Run("run") as run:
        run.restore(state={})
        list(run.steps(until=1)), list(run.steps(until=2))
    with pytest.raises(CheckpointError, match="saved in loop 2"), run:
        run.restore(state={})
        list(run.steps(until=5))


def test_misuse_is_named():
    run = Run("run")
    with pytest.raises(RunError, match="only inside `with run:`"):
        run.log(loss=1)
    with run:
        run.restore(state={})
        for call, message in [
            (lambda: run.steps(100), r"until=100"),
            (lambda: run.epochs(2.5), "whole number"),
            (lambda: run.log(step=3), "kept for an option"),
            (lambda: run.log(loss=torch.ones(2)), r"loss: it is a Tensor of shape \[2\]"),
        ]:
            with pytest.raises(ConfigError, match=message):
                call()
        with pytest.raises(RunError, match="cannot be nested"):
            [list(run.steps("a")) for _ in run.steps("a")]
        with pytest.raises(RunError, match="data is empty"):
            list(run.steps(iter("a"), until=9))


class Recorded(Dataset):
    def __init__(self, size):
        self.size, self.fetched = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.fetched.append(index)
        return index


def take(loader, until):
    with Run("run") as run:
        run.restore(state={})
        return [index for batch in run.steps(loader, until=until) for index in batch.tolist()]


def test_resuming_late_in_a_million_samples_loads_none_of_the_skipped():
    class Batched(Recorded):
        def __getitems__(self, indices):
            self.fetched += indices
            return indices

    first = take(DataLoader(Batched(10**6), 100_000, shuffle=True), 9)
    taken = take(DataLoader(dataset := Batched(10**6), 100_000, shuffle=True), 10)
    assert taken == first + dataset.fetched
    assert len(set(taken)) == 10**6


def test_another_batch_size_keeps_the_place_in_the_epoch():
    first = take(DataLoader(Recorded(12), 2, shuffle=True), 2)
    taken = take(DataLoader(Recorded(12), 4, shuffle=True), 4)
    assert taken[:4] == first and sorted(taken) == list(range(12))


def test_each_pass_has_another_order_without_set_epoch():
    sampler = DistributedSampler(range(20), num_replicas=1, rank=0)
    indices = take(DataLoader(Recorded(20), 20, sampler=sampler), 2)
    assert indices[:20] != indices[20:]


def test_a_worker_init_fn_finds_the_users_dataset():
    class Marked(Recorded):
        def __getitem__(self, index):
            return self.mark

    def mark(worker):
        get_worker_info().dataset.mark = worker + 5

    def check():
        assert take(DataLoader(Marked(4), num_workers=2, worker_init_fn=mark), 4) == [5, 6, 5, 6]

    in_child(check)
