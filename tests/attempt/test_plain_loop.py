"""An unbroken run does what the same loop does without runmgr."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from runmgr import Run
from runmgr.objects.loaders import draws
from tests.stops import attempt, digest
from tests.support import unseed


class Plain:
    """The same calls, as plain Python."""

    step = 0

    def restore(self, **objects):
        pass

    def save(self):
        pass

    def epochs(self, n):
        return range(n)

    def steps(self, data):
        for batch in data:
            self.step += 1
            yield batch


def draw():
    return torch.randn(()).item() + random.gauss(0, 1) + np.random.randn()


def in_phases(loops):
    def training(run, tick):
        model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        own = np.random.default_rng(0)
        run.restore(model=model, optimizer=optimizer, scheduler=scheduler, own=own)

        def train_on(data, shift):
            for x in run.steps(data):
                (model(x + shift) - torch.rand(()) - own.random()).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                tick()
                if run.step % 5 == 0:
                    break

        for _ in run.epochs(2):
            train_on(torch.randn(3, 4, 2), random.random())
            scheduler.step()
            run.save()
        for _ in range(loops):
            train_on(torch.randn(1, 4, 2), random.random() + own.random())
        return model, optimizer.state_dict(), torch.rand(()).item()

    return training


@pytest.mark.parametrize("loops", [0, 80])
def test_weights_optimizer_and_random_numbers_are_the_plain_loops(loops):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    expected = digest(in_phases(loops)(Plain(), lambda: None))
    unseed()
    assert attempt(in_phases(loops), save_every=2).result[0] == expected


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_that_has_seeded_puts_the_generators_back_on_exit(fails):
    before = draws.snapshot({})
    attempt(lambda run, tick: (draw(), 1 / (not fails)))
    assert draws.snapshot({}) == before


SEEDINGS = {"python": random.seed, "numpy": np.random.seed, "torch": torch.manual_seed}


@pytest.mark.parametrize("names", [["python"], ["numpy"], ["torch"], SEEDINGS])
def test_what_the_script_has_seeded_is_neither_seeded_again_nor_put_back(names):
    def numbers():
        found = {"python": random.random(), "numpy": np.random.rand(), "torch": torch.rand(())}
        return [found[name] for name in names]

    def seed():
        unseed()
        for name in names:
            SEEDINGS[name](7)

    seed()
    expected = [numbers() for _ in range(3)]
    seed()
    found = [numbers()]
    with Run("run"):
        found.append(numbers())
    assert [*found, numbers()] == expected


def test_another_seed_among_the_hyperparameters_wins_with_a_notice(capfd):
    torch.manual_seed(7)
    with Run("run", {"seed": 3}):
        assert torch.initial_seed() == 3
    assert "seeded torch with 7, but the hyperparameter seed=3 wins" in capfd.readouterr().err


def test_every_attempt_enters_with_the_random_state_of_the_first():
    found = []
    for until in (1, 2):
        torch.manual_seed(until)  # As a seed from the clock would be.
        with Run("run", {"runmgr": {"untracked": ["found"]}}) as run:
            found.append(torch.rand(()))
            for _ in run.steps(until=until):
                pass
    assert found[0] == found[1]


def test_a_pass_has_a_length():
    with Run("run") as run:
        lengths = len(run.steps("abcde")), len(run.steps("abcde", accumulate=2)), len(run.epochs(4))
        assert (*lengths, len(run.steps(until=7))) == (5, 3, 4, 7)
        with pytest.raises(TypeError):
            len(run.steps(iter("ab")))


def test_a_step_of_the_users_own_is_logged_beside_the_runs():
    with Run("run") as run:
        run.log({"loss": 1, "step": 0})
        run.log({"loss": 2, "step": 7})
    assert run.metrics() == [{"step": 0, "loss": 1}, {"step": 0, "loss": 2, "own_step": 7}]


def test_hparams_take_a_device_and_come_back_as_a_plain_dict():
    given = {"device": torch.device("cpu"), "type": torch.half, "model": {"sizes": [1]}}
    values = Run("run", given | {"runmgr": {"keep_last": 1}}).hparams.to_dict()
    assert values == {"device": "cpu", "type": "torch.float16", "model": {"sizes": [1]}}
    assert type(values["model"]) is dict
    assert Run("run", {"to_dict": 3}).hparams.to_dict == 3


def test_a_new_interpreter_draws_the_same_numbers_with_a_run_as_without():
    code = """if True:
        import contextlib, random, sys, numpy, torch, runmgr
        random.seed(5), numpy.random.seed(5), torch.manual_seed(5)
        with runmgr.Run("run") if sys.argv[1:] else contextlib.nullcontext() as run:
            for _ in run.steps(until=2) if run else range(2):
                run and (run.save(loss=1), run.tensorboard.add_text("a", "b"))
                print(random.random(), numpy.random.rand(), torch.rand(()))
    """
    plain, ours = (
        subprocess.check_output([sys.executable, "-c", code, *more]) for more in ([], ["run"])
    )
    assert ours == plain
