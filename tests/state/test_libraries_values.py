"""Libraries' values that training makes or changes, compared as those libraries compare."""

import copy
import logging
import struct
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import RLock
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
from PIL import Image
from sklearn.neighbors import KDTree
from torch import nn
from torch.optim import swa_utils
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from tests.state.resuming import beside_plain
from tests.stops import assert_exact, attempt, attempts, learn, parts, resumed


def mixed():
    columns = {
        "loss": np.float32([0.5, np.nan, 2]),
        "name": ["a", None, "c"],
        "objects": pd.Series([pd.NA, [1], None], dtype=object),
        "texts": pd.Series(list("abc"), dtype=object),
        "count": pd.array([1, None, 3], "Int16"),
        "flag": pd.array([True, None, False]),
        "kind": pd.Categorical(["b", None, "a"], ["b", "a"], ordered=True),
        "when": pd.to_datetime([0, None, 10**15]),
        "local": pd.date_range("2020-03-28", periods=3, tz="Europe/Berlin"),
        "span": pd.to_timedelta([1, 2, 3], "s"),
    }
    table = pd.DataFrame(columns)
    table.attrs["source"] = "made up"
    return table


TABLES = {
    "mixed": mixed,
    "empty": lambda: pd.DataFrame(columns=["epoch", "loss"]),
    "no columns": lambda: pd.DataFrame(index=[3, 1]),
    "repeated labels": lambda: pd.DataFrame([[1, 2.0], [3, 4.0]], [7, 7], ["a", "a"]),
    "grouped": lambda: mixed().groupby(["name", "kind"]).agg({"loss": ["min", "max"]}),
    "by day": lambda: pd.DataFrame({"a": [1, 2]}, pd.date_range("2020", periods=2, name="day")),
    "long": lambda: pd.DataFrame({"a": range(3000), "b": list(map(str, range(3000)))})[::-2],
    "bins": lambda: pd.Series([4, 5], pd.interval_range(0, 2)),
    "counts": lambda: mixed()["kind"].value_counts(),
}


def assert_same_table(found, expected):
    assert found.attrs == expected.attrs
    is_series = isinstance(expected, pd.Series)
    compare = pd.testing.assert_series_equal if is_series else pd.testing.assert_frame_equal
    compare(found, expected, check_exact=True, check_index_type=True)


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_a_table_that_training_makes_comes_back_once(make):
    def training(run, tick):
        held = []
        for step in run.steps(until=5):
            held = [make()] * 2 if step == 1 else held
            tick()
        return held

    (found, again), (expected, _) = beside_plain(training)
    assert_same_table(found, expected)
    assert found is again


def test_tables_that_training_changes_come_back_in_place():
    def training(run, tick):
        history, scores = pd.DataFrame(columns=["step", "loss"]), pd.Series(0.0, list("ab"))
        table = mixed()
        holder = SimpleNamespace(history=history)
        for step in run.steps(until=5):
            history.loc[len(history)] = [step, 1 / step]
            scores["ab"[step % 2]] += step
            table[f"extra {step}"] = table["loss"] * step
            tick()
        assert holder.history is history
        return history, scores, table

    for found, expected in zip(*beside_plain(training), strict=True):
        assert_same_table(found, expected)


def test_a_table_that_the_top_of_the_epoch_changes_is_changed_once():
    def training(run, tick):
        table = pd.DataFrame({"weight": [1.0, 2.0]})
        for _ in run.epochs(2):
            table["weight"] *= 2
            for _ in run.steps(range(3)):
                tick()
        return table

    assert_same_table(*beside_plain(training))


def test_a_table_that_a_state_dict_leaves_out_comes_back():
    class Tracker:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    def training(run, tick):
        (tracker := Tracker()).table = pd.DataFrame({"seen": [0.0]})
        run.restore(tracker=tracker)
        for _ in run.steps(until=5):
            tracker.table += 1
            tracker.graphs = torch.eye(2).to_sparse_csr(), torch.eye(2).to_sparse()
            tick()
        return tracker.table

    assert_same_table(*beside_plain(training))


def test_rows_as_batches_are_the_same_although_using_one_fills_a_cache():
    def training(run, tick):
        table, seen = pd.DataFrame({"x": range(6), "name": list("abcdef")}), []
        for _, row in run.steps(table.sample(frac=1).iterrows()):
            seen.append(row.x)
            tick()
        return seen

    assert_exact(training)


def test_a_table_goes_on_sharing_the_memory_of_an_array():
    def training(run, tick):
        table = pd.DataFrame(numbers := np.zeros((2, 2)), copy=False)
        for _ in run.steps(until=5):
            numbers += 1
            tick()
        return table

    assert_same_table(*beside_plain(training))


@pytest.mark.parametrize("order", "CF")
def test_a_table_of_numbers_sums_to_the_same_bits(order):
    def training(run, tick):
        table = None
        for step in run.steps(until=5):
            if step == 1:
                numbers = np.random.default_rng(0).random((300, 5), np.float32)
                table = pd.DataFrame(np.asarray(numbers, order=order), copy=False)
            tick()
        return table.sum().tolist(), table.to_numpy().sum(0).tolist()

    found, expected = beside_plain(training)
    assert found == expected


@pytest.mark.parametrize("mode", ["RGBA", "P", "1", "F"])
def test_the_frames_of_a_film_come_back(mode):
    def training(run, tick):
        film = []
        for step in run.steps(until=5):
            pixels = np.random.default_rng(step).integers(0, 256, (3, 5, 3), np.uint8)
            film.append(Image.fromarray(pixels).convert(mode))
            tick()
        return film

    found, expected = beside_plain(training)
    assert found == expected


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
@pytest.mark.filterwarnings("ignore:Sparse CS")
def test_compressed_tensors_come_back(layout):
    def training(run, tick):
        scaled, dropped = torch.eye(3).to_sparse(layout=layout), None
        for step in run.steps(until=5):
            scaled.mul_(2)
            dropped = torch.ones(3, 3).tril(1).to_sparse(layout=layout) if step == 1 else dropped
            tick()
        return scaled, dropped

    torch.testing.assert_close(*beside_plain(training), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("is_new", [False, True])
def test_a_nested_tensor_stops_the_resume_only_if_training_made_it(layout, is_new):
    def training(run, tick):
        held = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=layout)
        for _ in run.steps(until=3):
            held = held * 2 if is_new else held
            tick()
        return held.unbind()[1].tolist()

    assert attempt(training, stop_at=1).result is None
    said = attempt(training).said
    assert "cannot be put back" in said if is_new else not said


def test_an_average_that_begins_late_has_its_function_again():
    def training(run, tick):
        loader, model, optimizer = parts()
        average = None
        for batch in run.steps(loader, until=6):
            learn(model, optimizer, batch)
            if run.step == 2:
                function = swa_utils.get_ema_multi_avg_fn(0.5 + model[2].bias.item() / 4)
                average = swa_utils.AveragedModel(model, multi_avg_fn=function)
            if average is not None:
                average.update_parameters(model)
            tick()
        return model, average

    assert_exact(training)


def test_a_closure_under_no_grad_is_state():
    def teacher_of(model):
        scale = model.bias.item()
        return torch.no_grad()(lambda inputs: model(inputs) * scale)

    def training(run, tick):
        model, teacher, seen = nn.Linear(1, 1), None, []
        for step in run.steps(until=4):
            seen += [(out := teacher(torch.ones(1))).item(), out.requires_grad] if teacher else []
            teacher = teacher_of(model) if step == 1 else teacher
            tick()
        return seen

    assert_exact(training)


def test_a_librarys_method_is_bound_to_its_object_again():
    def training(run, tick):
        draw, seen = None, []
        for _ in run.steps(until=4):
            draw = draw or torch.quasirandom.SobolEngine(2, scramble=True).draw
            seen.append(draw(1).tolist())
            tick()
        return seen

    assert_exact(training)


def test_an_object_written_in_c_that_two_variables_hold_stays_one():
    def training(run, tick):
        first = second = None
        for step in run.steps(until=4):
            if step == 1:
                first = second = [np.random.SeedSequence(1), object()]
                second = first[:]
            tick()
        return [a is b for a, b in zip(first, second, strict=True)]

    assert_exact(training)


class Diverged(ArithmeticError):
    def __init__(self, step, *, loss):
        super().__init__(f"at step {step}")
        self.loss = loss


def test_the_errors_that_training_has_gathered_come_back():
    def training(run, tick):
        errors = []
        for step in run.steps(until=5):
            errors.append(Diverged(step, loss=0.5) if step % 2 else OSError(2, "gone", "file"))
            tick()
        return [(type(each), str(each), vars(each)) for each in errors]

    found, expected = beside_plain(training)
    assert found == expected


def test_futures_that_are_done_come_back_with_their_results():
    def training(run, tick):
        futures = []
        with ThreadPoolExecutor(1) as pool:
            for step in run.steps(until=5):
                futures.append(pool.submit(divmod, 7, step % 2))
                wait(futures)
                tick()
        return [repr(each.exception() or each.result()) for each in futures]

    found, expected = beside_plain(training)
    assert found == expected


def test_a_future_that_is_not_done_cannot_be_looked_into():
    def training(run, tick):
        ahead = None
        for _ in run.steps(until=3):
            ahead = ahead or Future()
            tick()

    assert "cannot look into ahead (a Future)" in resumed(training, stop_at=1).said
    assert attempts()[-1].verdict == "unchecked"


def test_a_notice_names_a_service_that_training_had_made(capsys):
    def training(run, tick):
        log = None
        for step in run.steps(until=3):
            log = logging.getLogger("late") if step == 1 else log
            tick()

    assert resumed(training, stop_at=1).said == ""
    assert "training had made log: a service" in capsys.readouterr().err


class Meter:
    def __init__(self, lock):
        self.log, self.lock, self.own, self.total = logging.getLogger("meter"), lock, RLock(), 0


def test_an_object_that_training_has_made_gets_its_logger_and_new_locks():
    def training(run, tick):
        meters = []
        for step in run.steps(until=4):
            meters = meters or [Meter(lock := threading.Lock()), Meter(lock)]
            with meters[0].lock, meters[0].own, meters[0].own:
                meters[0].total += step * meters[1].lock.locked()
            tick()
        return meters[0].total, meters[1].log is logging.getLogger("meter")

    assert beside_plain(training) == ((10, True),) * 2


def test_metrics_that_training_has_made_or_copied():
    def training(run, tick):
        mean, kept = torchmetrics.MeanMetric(), []
        for step in run.steps(until=4):
            kept += [copy.deepcopy(mean), torchmetrics.AUROC("binary")] * (step == 1)
            kept[0].update(torch.rand(3))
            kept[1](torch.rand(2), torch.tensor([0, 1]))
            tick()
        return [each.compute().item() for each in kept]

    found, expected = beside_plain(training)
    assert found == expected


@pytest.mark.parametrize("function", ["posix:system", "torch.serialization:load", "numpy:load"])
def test_a_checkpoint_cannot_give_an_object_a_function_of_another_module(function):
    def training(run, tick):
        layer = None
        for _ in run.steps(until=3):
            layer = layer or nn.Identity()
            layer.act = made()
            tick()

    def made():
        return getattr(sys.modules[module], name)

    module, name = function.split(":")
    assert f"{name}, which no checkpoint can hold" in resumed(training, stop_at=1).said


def quantized():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))


USED = {
    "a traced function": (
        lambda: torch.jit.trace(torch.sin, torch.ones(2)),
        lambda f: f(torch.ones(2)),
    ),
    "a quantized teacher": (quantized, lambda model: model(torch.ones(1, 2))),
    "a struct": (lambda: struct.Struct("i"), lambda format: format.pack(1)),
    "groups": (lambda: mixed().groupby("name"), lambda groups: groups.get_group("a").loss.sum()),
    "a tree": (lambda: KDTree(np.random.rand(50, 2)), lambda tree: tree.query([[0, 0]])),
}


@pytest.mark.parametrize(("make", "use"), USED.values(), ids=USED)
@pytest.mark.filterwarnings("ignore")
def test_what_the_set_up_made_and_training_only_uses_gives_no_alarm(make, use):
    def training(run, tick):
        held, seen = make(), []
        for _ in run.steps(until=3):
            seen.append(repr(use(held)))
            tick()
        return seen

    assert_exact(training, places=2)


@pytest.mark.parametrize("is_late", [False, True])
def test_what_the_users_subclass_adds_to_a_service_comes_back(is_late):
    class Writer(SummaryWriter):
        def __init__(self):
            super().__init__("events")
            self.calls, self.losses = 0, []

        def add(self, loss):
            self.calls += 1
            self.losses.append(loss)
            self.add_scalar("loss", loss, self.calls)

    def training(run, tick):
        seen = []
        with Writer() as first:
            for _ in run.epochs(2):
                with Writer() if is_late else first as writer:
                    for step in run.steps(range(1, 4)):
                        writer.add(1 / step)
                        tick()
                seen += [writer.calls, *writer.losses]
        return seen

    assert_exact(training)


def until_the_bar_is_full(run, tick):
    seen = []
    with tqdm(total=20) as bar:
        for step in run.steps(until=99):
            bar.update(step)
            seen.append(bar.n)
            tick()
            if bar.n >= bar.total:
                break
    return seen


def with_a_bar_in_each_epoch(run, tick):
    seen = []
    for _ in run.epochs(2):
        with tqdm(total=6) as bar:
            for size in run.steps([1, 2, 3]):
                bar.update(size)
                seen.append(bar.n)
                tick()
    return seen


@pytest.mark.parametrize("training", [until_the_bar_is_full, with_a_bar_in_each_epoch])
def test_the_count_of_a_bar_that_the_code_updates_comes_back(training):
    found, expected = beside_plain(training)
    assert found == expected


RECORDS = {
    "nested": lambda: np.ones(3, [("seen", [("x", "f4", (2,)), ("lives", "u1")]), ("done", "?")]),
    "some fields": lambda: np.ones(3, [("a", "u1"), ("b", "f8"), ("c", "i2")])[["c", "a"]],
    "aligned": lambda: np.ones(3, np.dtype([("a", "u1"), ("b", [("c", "u1"), ("d", "f8")])], True)),
}


@pytest.mark.parametrize("make", RECORDS.values(), ids=RECORDS)
def test_records_with_gaps_or_inner_records_come_back(make):
    def training(run, tick):
        held = None
        for step in run.steps(until=5):
            held = make() if step == 1 else held
            held[step % 3] = step
            tick()
        return held

    found, expected = beside_plain(training)
    assert found.dtype == expected.dtype
    assert np.array_equal(found, expected)


def test_a_buffer_that_is_a_conjugate_view_comes_back():
    def training(run, tick):
        (model := nn.Linear(1, 1)).register_buffer("phase", torch.tensor([1 + 2j]).conj())
        for _ in run.steps(until=5):
            model.phase.mul_(2j)
            tick()
        return model.phase.tolist()

    found, expected = beside_plain(training)
    assert found == expected
