"""Numbers that the set-up computes after `run.restore`, where a resume sees the loaded state."""

import functools
import time
from types import SimpleNamespace

from torch.utils.data import DataLoader, Subset

from tests.state.resuming import attempt, each
from tests.stops import assert_exact, learn, parts, size


def train(run, tick, loader, model, optimizer, scale):
    for _ in run.epochs(2):
        for batch in run.steps(loader):
            learn(model, optimizer, batch, scale())
            tick()
    return model


def restored(run, samples=12):
    _, model, optimizer = found = parts(samples)
    run.restore(model=model, optimizer=optimizer)
    return found


def containers(run, tick):
    loader, model, optimizer = restored(run)
    norms = {name: each.norm().item() for name, each in model.named_parameters()}
    both = [(size(model),), [size(model)]]
    a, b = size(model), 2 * size(model)
    return train(run, tick, loader, model, optimizer, lambda: norms["0.bias"] + both[1][0] + a * b)


def a_history(run, tick):
    history, scores = {"sizes": []}, {}
    loader, model, optimizer = restored(run)
    history["sizes"].append(size(model))
    scores["first"] = size(model)

    def scale():
        scores["last"] = size(model)
        return history["sizes"][0] + scores["first"]

    return train(run, tick, loader, model, optimizer, scale)


def lists_that_others_hold_too(run, tick):
    loader, model, optimizer = restored(run)
    state, own = {"seen": []}, []
    run.restore(state=state)
    seen = state["seen"]
    state["seen"].append(size(model))
    all_of_them = [seen, own, [size(model)]]

    def scale():
        state["seen"].append(1)
        own.append(1)
        return sum(map(sum, all_of_them)) / len(seen)

    return train(run, tick, loader, model, optimizer, scale)


def the_items_of_a_comprehension(run, tick):
    loader, model, optimizer = restored(run, 6)

    def one_pass(scale):
        for batch in run.steps(loader):
            learn(model, optimizer, batch, scale)
            tick()
        return size(model)

    return [one_pass(scale) for scale in (size(model), 1, size(model) / 2)]


class Stopper:
    def __init__(self, best):
        self.best = best


def a_new_object(run, tick):
    loader, model, optimizer = restored(run)
    stopper = Stopper(size(model))
    return train(run, tick, loader, model, optimizer, lambda: stopper.best)


class Trainer:
    def __init__(self, limit=1000):
        self.loader, self.model, self.optimizer = parts()
        self.options = SimpleNamespace(limit=limit)

    def evaluate(self):
        return size(self.model)

    def fit(self, run, tick):
        run.restore(model=self.model, optimizer=self.optimizer)
        self.first, self.best = self.evaluate(), self.evaluate()
        self.started = time.time()
        self.limit = 2 * self.options.limit
        return train(run, tick, self.loader, self.model, self.optimizer, self.scale)

    def scale(self):
        self.best = max(self.best, self.evaluate())
        return self.first + self.best


def an_attribute_of_a_class(run, tick):
    class Options:
        first = 0.0

    loader, model, optimizer = restored(run)
    Options.first = size(model)
    return train(run, tick, loader, model, optimizer, lambda: Options.first)


def a_list_that_holds_itself(run, tick):
    loader, model, optimizer = restored(run)
    sizes = [size(model)]
    sizes.append(sizes)
    return train(run, tick, loader, model, optimizer, lambda: len(sizes))


def attributes(run, tick):
    return Trainer().fit(run, tick)


def data_that_the_model_chooses(run, tick):
    loader, model, optimizer = restored(run, 30)
    easy = sorted(range(30), key=lambda index: model[0](loader.dataset[index][0]).sum().item())[:9]
    chosen = DataLoader(Subset(loader.dataset, easy), 3, shuffle=True)
    return train(run, tick, chosen, model, optimizer, lambda: 1.0)


@each(
    containers,
    a_history,
    the_items_of_a_comprehension,
    lists_that_others_hold_too,
    a_new_object,
    attributes,
    an_attribute_of_a_class,
    a_list_that_holds_itself,
    data_that_the_model_chooses,
)
def test_they_get_their_first_values_back(training):
    assert_exact(training)


def test_they_keep_them_through_several_resumes():
    def training(run, tick):
        return size(attributes(run, tick))

    assert attempt(training, stop=2) is None
    assert attempt(training, stop=5) is None
    assert attempt(training) == attempt(training, path="unbroken")


def test_a_clock_and_a_setting_beside_them_are_todays():
    def training(run, tick, limit):
        (trainer := Trainer(limit)).fit(run, tick)
        return trainer.started, trainer.limit

    assert attempt(functools.partial(training, limit=1000), stop=3) is None
    now = time.time()
    started, limit = attempt(functools.partial(training, limit=2000))
    assert started >= now and limit == 4000


def test_with_other_hyperparameters_they_are_computed_anew():
    def training(run, tick):
        loader, model, optimizer = restored(run)
        count = len(list(model.parameters())) * run.hparams["factor"]
        train(run, tick, loader, model, optimizer, lambda: 1.0)
        return count

    assert attempt(training, stop=3, factor=100) is None
    assert attempt(training, factor=200) == 800
