"""Modules that change in more than their weights."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from runmgr import CheckpointError, Run
from runmgr.commands.weights import export
from runmgr.ranks.group import Ranks
from runmgr.resume.restorer import Restorer
from runmgr.tracked.reader import Saved
from runmgr.tracked.tracker import Tracker
from runmgr.tracked.unnamed import Unnamed
from tests.state.resuming import attempt, each, load, resumes_exactly, save
from tests.support import same_weights


def network():
    return nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.5), nn.Linear(4, 1))


def fit(model, optimizer):
    x = torch.randn(5, 2, dtype=model[0].bias.dtype)
    (model(x) - 1).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def phases(change, count=2):
    """`change(model, optimizer)` runs between loops, and may return another optimizer."""

    def training(run, tick):
        optimizer = torch.optim.Adam((model := network()).parameters(), 0.1)
        run.restore(model=model, optimizer=optimizer)
        for phase in range(count):
            if phase and (new := change(model, optimizer)):
                run.restore(optimizer=(optimizer := new))
            for _ in run.steps(until=2 * phase + 2):
                fit(model, optimizer)
                tick()
        return model.state_dict()

    training.__name__ = change.__name__
    return training


def prunes(model, optimizer):
    prune.l1_unstructured(model[0], "weight", 0.25)


def gets_a_new_head(model, optimizer):
    model[2] = nn.Linear(4, 3)
    return torch.optim.Adam(model.parameters(), 0.01)


def gets_a_layer_in_the_same_group(model, optimizer):
    model.append(nn.Linear(1, 1))
    optimizer.param_groups[0]["params"] += model[-1].parameters()


def gets_a_layer_in_a_new_group(model, optimizer):
    model.append(nn.Linear(1, 1))
    optimizer.add_param_group({"params": model[-1].parameters()})


def becomes_double(model, optimizer):
    return torch.optim.Adam(model.double().parameters(), 0.1)


def is_parametrized(model, optimizer):
    parametrizations.weight_norm(model[0])
    return torch.optim.Adam(model.parameters(), 0.1)


@each(
    phases(prunes, 3),
    phases(gets_a_new_head),
    phases(gets_a_layer_in_the_same_group, 3),
    phases(gets_a_layer_in_a_new_group),
    phases(becomes_double),
    phases(is_parametrized),
)
def test_a_model_that_is_changed_between_loops_resumes_exactly(training):
    resumes_exactly(training)


def restorer_of_a_pruned_model(model):
    weights, checkpoint = attempt(phases(prunes)), Run("run").latest()
    saved, tracker = Saved(checkpoint.path, checkpoint._manifest), Tracker()
    restorer = Restorer(saved, Unnamed(tracker), Ranks(), torch.device("cpu"), [])
    restorer.load(tracker.track({"model": model}, set(), 0), 0)
    return restorer, weights


def test_a_model_that_was_built_otherwise_is_an_error_at_once():
    with pytest.raises(CheckpointError, match="Build it as it was"):
        restorer_of_a_pruned_model(nn.Sequential(nn.Linear(2, 5)))


def test_a_model_that_was_pruned_by_code_that_does_not_run_again_is_pruned():
    restorer, weights = restorer_of_a_pruned_model(model := network())
    restorer.require_fit()
    assert same_weights(model.state_dict(), weights)


@pytest.mark.parametrize("change", [prunes, gets_a_new_head, is_parametrized, becomes_double])
def test_a_model_that_is_changed_inside_a_step_resumes_exactly(change):
    def training(run, tick):
        optimizer = torch.optim.Adam((model := network()).parameters(), 0.1)
        run.restore(model=model, optimizer=optimizer)
        for step in run.steps(until=5):
            if step == 2:
                optimizer = change(model, optimizer) or optimizer
            x = torch.randn(4, model[0].in_features, dtype=next(model.parameters()).dtype)
            model(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            tick()
        return model.state_dict()

    resumes_exactly(training)


def changes_its_buffers(run, tick):
    model, start = nn.Module(), torch.zeros(2)
    for name, value in {"queue": torch.zeros(0), "mean": torch.tensor(0), "late": None}.items():
        model.register_buffer(name, value)
    model.register_buffer("hidden", start)
    model.register_buffer("scratch", torch.zeros(2), persistent=False)
    run.restore(model=model)
    for step in run.steps(until=4):
        model.queue = torch.cat([model.queue, torch.rand(1)])
        model.mean, model.hidden = model.mean / 2 + torch.rand(()), model.hidden + 1
        model.late = torch.ones(step) if step != 3 else None
        model.scratch.data += model.queue.sum()
        tick()
    assert start.tolist() == [0, 0]
    return model.state_dict(), model.scratch


def grows_a_parameter(run, tick):
    model = nn.ParameterDict({"points": torch.zeros(1)})
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    run.restore(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        optimizer.state.clear()
        model["points"] = nn.Parameter(torch.cat([model["points"].detach(), torch.rand(1)]))
        optimizer.param_groups[0]["params"] = [model["points"]]
        for _ in run.steps(range(2)):
            (model["points"] - 1).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            tick()
    return model.state_dict()


class Annealed(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.temperature, self.table, self.length = 1.0, None, 0
        self.noise, self.losses = torch.Generator().manual_seed(1), []

    def forward(self, x):
        if self.length < len(x):
            self.table, self.length = torch.arange(len(x))[:, None], len(x)
        self.temperature *= 0.9
        self.losses.append(torch.rand((), generator=self.noise).item())
        return super().forward(x) * self.temperature + self.table + sum(self.losses)


def changes_its_attributes(run, tick):
    optimizer = torch.optim.SGD((model := network().append(Annealed())).parameters(), 0.01)
    run.restore(model=model, optimizer=optimizer)
    model[3].temperature *= 2
    for _ in run.epochs(3):
        model[1].p *= 0.5
        for _ in run.steps(range(2)):
            fit(model, optimizer)
            tick()
    assert model[1].p == 0.0625
    return model.state_dict()


def makes_a_function_behind_a_flag(run, tick):
    model, total = nn.Module(), [0]
    model.is_ready = False
    run.restore(model=model, total=total)
    for step in run.steps(until=3):
        if not model.is_ready:
            model.is_ready, model.double_it = True, lambda x: 2 * x
        total[0] += model.double_it(step)
        tick()
    assert total == [12]


def has_metrics(run, tick):
    metrics = pytest.importorskip("torchmetrics")
    model, scores = nn.Module(), []
    model.seen, model.best = metrics.CatMetric(), metrics.MaxMetric()
    both = metrics.MetricCollection([metrics.Precision("binary"), metrics.Recall("binary")])
    run.restore(model=model, both=both, scores=scores)
    for _ in run.epochs(2):
        for _ in run.steps(range(3)):
            model.seen(torch.rand(2))
            both.update(torch.rand(8), torch.randint(2, (8,)))
            scores.append(both.compute())
            tick()
        model.best.update(model.seen.compute().mean())
        scores.append([model.best.compute(), model.seen.update_count])
        both.reset()
        model.seen.reset()
    return scores


@each(
    changes_its_buffers,
    grows_a_parameter,
    changes_its_attributes,
    has_metrics,
    makes_a_function_behind_a_flag,
)
def test_what_training_changes_besides_the_weights_resumes_exactly(training):
    resumes_exactly(training)


def test_a_large_constant_buffer_is_not_stored_and_an_export_has_only_the_state_dict():
    model = nn.Linear(1, 1)
    model.register_buffer("mask", torch.ones(1000, 1000), persistent=False)
    model.register_buffer("count", torch.zeros(1), persistent=False)
    with Run("run") as run:
        run.restore(model=model)
        model.count = model.count + 1
        run.save()
    assert run.latest()._manifest.size < 100_000
    export(run.latest(), "model.pt")
    assert list(torch.load("model.pt")) == ["weight", "bias"]


def test_a_large_buffer_that_training_changes_in_one_place_comes_back():
    model = nn.Module()
    model.register_buffer("bank", torch.zeros(100_000), persistent=False)
    other = copy.deepcopy(model)
    with Run("run") as run:
        run.restore(model=model)
        model.bank[77] = 1
        run.save()
    load(model=other)
    assert other.bank.nonzero().tolist() == [[77]]


def test_extra_state_may_be_a_stream():
    class Scaled(nn.Linear):
        scales = b""

        def get_extra_state(self):
            return io.BytesIO(self.scales)

        def set_extra_state(self, state):
            self.scales = state.read()

    (model := Scaled(1, 1)).scales = b"amax"
    save(model=model)
    load(model=(other := Scaled(1, 1)))
    assert other.scales == b"amax"


def test_a_new_setting_that_is_applied_after_restore_is_not_undone():
    def training(run, tick):
        run.restore(model=(model := network()))
        model[1].p = run.hparams.p
        for _ in run.steps(until=3):
            tick()
        return model[1].p

    attempt(training, 1, p=0.1)
    assert attempt(training, p=0.2) == 0.2
