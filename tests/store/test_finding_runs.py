import pytest

from runmgr import ConfigError, Run, RunWarning
from runmgr.store.paths import FROZEN_NOTE, all_runs, find_run
from tests.support import write

pytestmark = pytest.mark.filterwarnings("error::runmgr.RunWarning")


def add_run(path):
    write(f"{path}/run.json", '{"format": 1, "attempts": []}')


def test_a_run_inside_another_is_found_whatever_its_name_but_not_in_frozen_code():
    names = ["g", "g/checkpoints/a", "g/code/seed0", "g/logs", "g/x", "h"]
    for name in [*names, "h/code/tests/fixture"]:
        add_run(f"runs/{name}")
    write(f"runs/h/code/{FROZEN_NOTE}", "{}")
    assert list(all_runs(None)) == names


@pytest.mark.parametrize("path", ["runs/digts", "rnus/digits", "digits"])
@pytest.mark.parametrize("read", [Run.latest, Run.best, Run.metrics, lambda run: run.hparams])
def test_reading_a_path_that_does_not_exist_warns_once_with_the_nearest(path, read):
    add_run("runs/digits")
    with pytest.warns(RunWarning, match=rf"{path} does not exist.*Did you mean runs/digits\?"):
        assert not read(run := Run(path))
    assert run.step == 0


def test_a_run_that_is_about_to_be_trained_may_be_read_before_it_exists():
    assert Run("runs/new", {"lr": 1}).latest() is None
    with Run("runs/other") as run:
        assert (run.latest(), run.metrics()) == (None, [])


def test_a_command_names_the_nearest_run_outside_the_root_too():
    add_run("results/digits")
    for run, root in [("resluts/digits", None), ("digits", "resluts")]:
        with pytest.raises(ConfigError, match="Did you mean results/digits"):
            find_run(run, root)
