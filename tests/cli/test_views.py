import json
import re
from pathlib import Path

import pytest
from rich.cells import cell_len

from runmgr import Run
from tests import trainings
from tests.support import Child, cli, in_child, on_terminal, refused, run_main, wait_until, write


@pytest.fixture(autouse=True)
def experiment(in_an_empty_folder):
    trainings.experiment(settings="{save_every: 2, best_metric: val, best_mode: min}")


def listing(*arguments):
    return json.loads(cli("ls", "--json", *arguments).out)


def test_ls_tells_every_status_apart_and_one_unreadable_run_hides_no_other():
    cli("launch", "tiny", "--name=finished")
    cli("launch", "tiny", "--name=stopped", code=75, env={"STOP_AT": "3"})
    cli("launch", "tiny", "--name=dead", code=-9, env={"STOP_AT": "3", "HOW": "9"})
    cli("launch", "tiny", "--name=failed", "+fail=true", code=1)
    write("runs/unreadable/run.json", "{")
    Child(run_main, "launch", "tiny", "epochs=99", "--name=running", env={"HOLD_AT": "1"})
    wait_until(Path("holding").exists)
    runs = listing()
    assert len(runs) == 6
    assert [run["status"] for run in runs] == [run["name"] for run in runs]
    for name in ("dead", "failed", "running"):
        assert cli("show", name).out.startswith(f"{name}: {name} at step")


def test_ls_shows_the_hparams_that_differ_and_sorts_by_a_metric():
    cli("launch", "tiny", "--sweep", "lr=1e-1,1e-3,1e-5")
    titles = cli("ls").out.splitlines()[0].split()
    assert "lr" in titles
    assert "epochs" not in titles
    scores = [run["best"]["value"] for run in listing("--sort=val")]
    assert scores == sorted(scores)
    assert [run["best"]["value"] for run in listing("--sort=val", "--reverse")] == scores[::-1]
    assert "Did you mean val" in refused("ls", "--sort=vall")


def test_history_marks_latest_and_best_and_has_its_documented_json():
    cli("launch", "tiny", "--name=run")
    run, found = Run("runs/run"), json.loads(cli("history", "run", "--json").out)
    assert [(e["path"], e["step"], e["epoch"], e["created"], e["metrics"]) for e in found] == [
        (str(c.path), c.step, c.epoch, c.created.isoformat(), c.metrics) for c in run.checkpoints()
    ]
    rows = [line.split() for line in cli("history", "run").out.splitlines()]
    assert [int(row[2]) for row in rows if "best" in row] == [run.best().step]
    assert [int(row[2]) for row in rows if "latest" in row] == [12]


def test_every_view_fits_80_columns_and_prints_names_as_text():
    name, metric = "[red]é 漢\x1b[2J", "[bold]\x1b]0;title\x07"

    def train():
        with Run(f"runs/{name}", {f"key_{index}": name * 2 for index in range(9)}) as run:
            run.restore(state={})
            for step in run.steps(until=3):
                print(metric)
                run.save({metric: step, "nan": float("nan")} | {f"m/{i}": i / 7 for i in range(9)})

    in_child(train)
    cli("launch", "tiny")
    for command in (
        ["ls"],
        ["history", name],
        ["show", name],
        ["show", "tiny_seed0"],
        ["logs", name],
    ):
        text = re.sub(r"\x1b\[\d+m", "", on_terminal(*command))
        assert max(map(cell_len, text.splitlines())) <= 80, text
        assert not re.search("[\x07\x1b]", text)
    assert r"[red]é 漢\x1b[2J" in cli("ls").out
    assert r"[bold]\x1b]0;title\x07" in cli("show", name).out
    assert "NaN" not in cli("show", name, "--json").out


def test_show_draws_curves_and_says_what_saving_cost():
    cli("launch", "tiny", "--name=run")
    page = cli("show", "run").out
    assert re.search("[\u2801-\u28ff]{10}", page)
    assert re.search(r"saving took \d+\.\d+% of", page)
