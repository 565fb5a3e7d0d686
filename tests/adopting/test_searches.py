"""A search with Optuna inside one script: its study is state like any other."""

from pathlib import Path

import pytest

from tests.adopting.beside_python import TORCH, assert_same_bits, lay_out, record, runmgr, start
from tests.support import has_warned

SEARCH = """
import optuna
from optuna.storages import journal

def objective(trial):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), trial.suggest_float("lr", 1e-3, 0.1, log=True))
    for epoch in range(2):
        for x, y in DataLoader(Noisy(), 8):
            optimizer.zero_grad()
            (loss := (model(x) - y).square().mean()).backward()
            optimizer.step()
            tick()
        trial.report(loss.item(), epoch)
        PRUNE
    return loss.item()

seed()
sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=2)
pruner = optuna.pruners.MedianPruner(n_startup_trials=1)
study = optuna.create_study(sampler=sampler, pruner=pruner, STORE)
SEARCH
finish(repr([(each.params, each.intermediate_values, each.state) for each in study.trials]))
"""
ASKING = "for _ in range(5):\n    trial = study.ask()\n    study.tell(trial, objective(trial))"
OPTIMIZING = "study.optimize(objective, 5)"


def lay_out_search(search, prune="", store=""):
    lay_out(SEARCH.replace("SEARCH", search).replace("PRUNE", prune).replace("STORE", store))


@pytest.mark.parametrize(
    ("search", "prune"),
    [
        (ASKING, ""),
        (ASKING, "if trial.should_prune(): break"),
        (OPTIMIZING, ""),
        (OPTIMIZING, "if trial.should_prune(): raise optuna.TrialPruned"),
    ],
    ids=["asking", "asking and pruning", "optimizing", "optimizing and pruning"],
)
def test_it_finds_the_same_trials(search, prune):
    lay_out_search(search, prune)
    assert_same_bits(stops=("SIGTERM 9", "SIGKILL 6"), imported=TORCH)
    assert ("PRUNED" in Path("ours/result").read_text()) == ("raise" in prune)


@pytest.mark.parametrize(
    "storage",
    ["'sqlite:///a.db'", "optuna.storages.JournalStorage(journal.JournalFileBackend('a.log'))"],
    ids=["database", "journal"],
)
def test_a_study_that_lies_outside_the_process_is_not_called_exact(storage):
    lay_out_search(ASKING, store=f"storage={storage}, study_name='a', load_if_exists=True")
    command = "launch", "train.py", "--name=job"
    runmgr(*command, stop="SIGTERM 8", codes=(75,), imported=TORCH)
    assert "study._storage" in runmgr(*command, imported=TORCH)
    assert record().attempts[-1].verdict == "unchecked"


RUN_FOR_EACH_TRIAL = """
import optuna, runmgr

def objective(trial):
    lr = trial.suggest_float("lr", 1e-3, 0.1)
    with runmgr.Run(f"runs/{trial.number}", {"lr": lr, "runmgr": {"untracked": UNTRACKED}}) as run:
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr)
        for step in run.steps(until=4):
            (loss := model(torch.rand(3, 4)).square().mean()).backward()
            optimizer.step()
            trial.report(loss.item(), step)
            tick()
        return loss.item()

study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), STORE)
for number in range(2):
    trial = study.ask() if number == len(study.trials) else optuna.Trial(study, number + 1)
    if not study.trials[number].state.is_finished():
        study.tell(trial, objective(trial))
print([(each.value, each.intermediate_values) for each in study.trials])
"""


@pytest.mark.parametrize(
    ("store", "untracked"),
    [
        ("", []),
        ("storage='sqlite:///a.db', study_name='a', load_if_exists=True", ["trial", "study"]),
    ],
    ids=["memory", "database"],
)
def test_a_run_for_each_trial(store, untracked):
    lay_out(RUN_FOR_EACH_TRIAL.replace("STORE", store).replace("UNTRACKED", repr(untracked)))
    expected = start("plain", "train.py", imported=TORCH)
    assert start("ours", "train.py", stop="SIGTERM 2", imported=TORCH).returncode == 75
    found = start("ours", "train.py", imported=TORCH)
    assert (found.returncode, found.stdout) == (0, expected.stdout), found.stderr
    assert record("0").attempts[-1].verdict == "exact" and not has_warned(found.stderr)
