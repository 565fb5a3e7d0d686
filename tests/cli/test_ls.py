import csv
import io
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runmgr import ConfigError, Run, RunWarning
from runmgr.commands.reports import history, ls, show
from runmgr.store import logs
from runmgr.store.paths import RunFolder
from tests.cli.sweeps import annotate, train, val
from tests.support import cli, refused, write

pytestmark = pytest.mark.filterwarnings("error::runmgr.RunWarning")


def names(*patterns, **options):
    return [run["name"] for run in ls(*patterns, **options)]


def column(name, *patterns, **options):
    return [row["columns"][name] for row in ls(*patterns, columns=name, **options)]


def rows(*arguments):
    return list(csv.DictReader(io.StringIO(cli("ls", "--csv", *arguments).out)))


def test_patterns_are_names_groups_or_paths_and_a_run_inside_another_is_listed():
    for name in ("g", "g/x", "gx", "h/a[1]", "h/a1", "../other/g"):
        write(f"runs/{name}/run.json", '{"format": 1, "attempts": []}')
    assert names() == ["g", "g/x", "gx", "h/a1", "h/a[1]"]
    assert names("g") == names("g/") == names("runs/g") == names("g", "*/x") == ["g", "g/x"]
    assert names("g*") == names("runs/g*") == ["g", "g/x", "gx"]
    assert names("h/a[1]") == names("runs/h/a[1]") == ["h/a[1]"]
    assert names("h/a[0-9]") == ["h/a1"]
    assert names(Path("other").absolute(), "gx") == ["gx", "other/g"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("net", r"Did you mean 'net\*'"),
        ("lr=0.1*", r"Did you mean '\*lr=0.1\*'"),
        ("nett*", r"Did you mean net\*"),
        ("net_lr=0.1_sed2", r"Did you mean net_lr=0.1_seed2\?"),
        ("rnus/net_lr=0.1_sed2", r"Did you mean runs/net_lr=0.1_seed2\?"),
        ("net.py", "put it in quotes"),
    ],
)
def test_a_pattern_that_matches_nothing_warns_with_what_was_meant(sweep, pattern, message):
    write("net.py", "")
    with pytest.warns(RunWarning, match=message):
        assert len(ls(pattern, "*seed0")) == 2


def test_a_root_that_does_not_exist_warns_only_if_it_was_given():
    assert ls() == []
    Path("results").mkdir()
    with pytest.warns(RunWarning, match=r"resluts does not exist.*Did you mean results\?"):
        ls(root="resluts")


@pytest.mark.parametrize(
    ("where", "count"),
    [
        ("lr=2e-2", 3),
        ("lr == .1", 3),
        ("seed=0,2", 4),
        ("seed!=0,2", 2),
        (["lr>0.05", "seed>=1"], 2),
        ("model.width=8.0", 6),
        ("status=finished", 6),
        ("runmgr.best_metric=val", 6),
        ("val<0.05", 2),
        ("val@latest<0.5", 3),
        ("size>1000", 6),
    ],
)
def test_where_compares_values_and_not_their_spelling(sweep, where, count):
    assert len(ls(where=where)) == count


def test_where_tells_text_from_numbers_only_where_the_user_does():
    train("text", tag="1e-3", flag=True)
    train("number", tag=1e-3, flag=1)
    train("without")
    assert names(where="tag=1e-3") == ["number", "text"]
    assert names(where="tag='1e-3'") == names(where="flag=true") == ["text"]
    assert names(where="tag!=1e-3") == ["without"]


def test_a_wrong_option_says_what_is_possible(sweep):
    for options, message in [
        ({"where": "width=8"}, "Did you mean model.width"),
        ({"where": "val"}, "Put quotes around"),
        ({"where": "lr=>1"}, "a condition such as"),
        ({"where": "lr<a"}, "one number"),
        ({"columns": "vall"}, "Did you mean val"),
        ({"mean_over": "sed"}, r"Did you mean seed\? The runs differ in: lr, seed"),
    ]:
        with pytest.raises(ConfigError, match=message):
            ls(**options)
    with pytest.warns(RunWarning, match="No run has lr=0.2. The values of lr are: 0.02, 0.1"):
        assert ls(where="lr=0.2") == []
    assert "either" in refused("ls", "--csv", "--json")


def test_columns_give_the_best_or_the_latest_value_and_say_which(sweep):
    run = "net_lr=0.1_seed1"
    assert ls(run, columns="val,val@latest,acc,acc@best,model.*,step")[0]["columns"] == {
        "val": val(0.1, 1, 3),
        "val@latest": val(0.1, 1, 6),
        "acc": 7,
        "acc@best": 4,
        "model.width": 8,
        "step": 6,
    }
    titles = cli("ls", "--columns", "lr, val", "--columns=acc").out.splitlines()[0]
    assert titles.split() == ["run", "status", "lr", "best", "val", "acc"]
    assert column("seed", where="lr=0.1", sort="seed", reverse=True) == [2, 1, 0]


def test_a_column_finds_a_metric_that_no_checkpoint_has_but_not_one_that_a_resume_would_drop():
    def log(step):
        return {"loss": step} | (
            {"rare": step} if step in (2, 3, 4) else {"early": 1} if step == 1 else {}
        )

    train("done", steps=500, log=log, settings={})
    train("failed", steps=500, log=log, settings={}, fail_at=400)
    assert column("rare") == [4, 3]
    assert column("early") == [1, 1]
    assert [run["metrics"]["rare"] for run in ls()] == [4, 3]


NAMES = st.sampled_from(["a", "b", "é", 'x"a"', "a" * 3000])


@settings(max_examples=60)
@given(st.lists(st.dictionaries(NAMES, st.integers(), min_size=1), max_size=30), st.data())
def test_reading_a_log_backwards_finds_what_reading_it_forwards_does(logged, data):
    lines = [json.dumps({"step": step, **row}) + "\n" for step, row in enumerate(logged)]
    count = data.draw(st.integers(0, len(lines)))
    write("run/metrics.jsonl", "".join(lines) + '{"step": 99, "a": 1')
    expected = {}
    for step, row in enumerate(logged[:count]):
        expected |= row | {"step": step}
    end = len("".join(lines[:count])) if count < len(lines) else None
    wanted = ["a", "b", "é", 'x"a"', "a" * 3000]
    assert logs.last_values(RunFolder("run"), wanted, end) == expected


def test_the_mean_and_deviation_are_those_of_the_statistics_module(sweep):
    groups = ls(mean_over="seed")
    assert [group["hparams"] for group in groups] == [{"lr": 0.02}, {"lr": 0.1}]
    for group in groups:
        values = [val(group["hparams"]["lr"], seed, 3) for seed in range(3)]
        expected = {"mean": statistics.mean(values), "std": statistics.stdev(values), "count": 3}
        assert group["columns"]["val"] == pytest.approx(expected, rel=1e-12)
    assert cli("ls", "--mean-over=seed", "--sort=val", "--reverse").out.splitlines() == [
        "runs               n    lr       best val",
        "net_lr=0.1_seed*   3   0.1  0.117 ± 0.021",
        "net_lr=0.02_seed*  3  0.02  0.037 ± 0.021",
    ]
    assert [len(group["runs"]) for group in ls(mean_over="seed,lr")] == [6]


def test_an_unfinished_run_is_left_out_of_the_mean_and_named_in_every_format(sweep):
    before = ls(mean_over="seed")[1]["columns"]
    train("net_lr=0.1_seed9", seed=9, fail_at=5, model={"width": 8})
    train("net_lr=0.5_seed0", lr=0.5, fail_at=5, model={"width": 8})
    _, mixed, none = ls(mean_over="seed")
    assert (mixed["columns"], mixed["unfinished"]) == (before, ["net_lr=0.1_seed9"])
    assert none["columns"]["val"] == {"mean": None, "std": None, "count": 0}
    text = cli("ls", "--mean-over=seed").out
    assert "3 of 4" in text and "0 of 1" in text and "net_lr=0.1_seed9 (failed)" in text
    found = rows("--mean-over=seed", "--sort=val", "--reverse")
    assert [(row["unfinished"], row["best val count"]) for row in found] == [
        ("1", "3"),
        ("0", "3"),
        ("1", "0"),
    ]


def test_a_nan_spoils_the_mean_and_a_missing_value_lowers_the_count():
    for seed, row in enumerate([{"a": 1, "b": 1}, {"a": math.nan, "b": 3}, {"a": 1}]):
        train(f"s{seed}", seed=seed, log=lambda step, row=row: row)
    found = ls(mean_over="seed", columns="a,b")[0]["columns"]
    assert math.isnan(found["a"]["mean"])
    assert found["b"] == {"mean": 2, "std": pytest.approx(2**0.5), "count": 2}
    assert "nan  2.0 ± 1.4 (n=2)" in cli("ls", "--mean-over=seed", "--columns=a,b").out


def test_two_sweeps_with_the_same_hparams_are_not_averaged_together():
    for name in ("before", "after"):
        for seed in (0, 10):
            train(f"{name}10_seed{seed}", seed=seed)
    assert names(mean_over="seed") == ["after10_seed*", "before10_seed*"]
    train("again", seed=0)
    with pytest.warns(RunWarning, match="including seed: after10_seed0, again"):
        assert len(ls("a*", "before10_seed10", where="run!=after10_seed10", mean_over="seed")) == 3


def test_a_key_that_changes_with_the_seed_is_named():
    for seed in range(2):
        train(f"s{seed}", seed=seed, out=f"out/{seed}")
    with pytest.warns(RunWarning, match="They also differ in out"):
        assert names(mean_over="seed") == ["s0", "s1"]
    assert names(mean_over=["seed", "out"]) == ["s*"]


def test_best_and_latest_values_are_not_averaged_in_silence():
    train("s0"), train("s1", seed=1, settings={})
    with pytest.warns(RunWarning, match="--columns val@latest"):
        ls(mean_over="seed")


def test_csv_keeps_every_digit_and_its_text_stays_text():
    risky = ["=1+1", " +cmd", "-x", "@a", "007", "1e5", "3-4", "TRUE", "dec1", "2026-01-02"]
    safe = ['a,"b"', "é", "decoder1", "e", "adam_1e-3"]
    texts = {f"k{index}": text for index, text in enumerate([*risky, *safe])}
    train("=run", lr=-1 / 3, log=lambda step: {"=m": -math.inf}, line="a\n=b", **texts)
    (row,) = rows("--columns=k*,lr,=m,line")
    assert [row[key] for key in texts] == [f"'{text}" for text in risky] + safe
    assert (row["run"], row["'=m"], row["line"]) == ("'=run", "'-inf", r"a\n=b")
    assert float(row["lr"]) == -1 / 3


def test_csv_has_every_metric_under_a_title_of_its_own():
    for lr in (1, 2):
        train(f"r{lr}", lr=lr, log=lambda step: {"lr": 0.5, "a": 1, "b": 2, "c": 3})
    assert [(row["lr"], row["lr@latest"], row["c"]) for row in rows()] == [
        ("1", "0.5", "3"),
        ("2", "0.5", "3"),
    ]


def test_the_size_counts_a_linked_file_once_and_leaves_out_a_run_inside():
    run = train("g")
    files = [path for path in run.path.rglob("[!.]*") if path.is_file()]
    assert column("size") == [before := sum(path.stat().st_size for path in files)]
    write("runs/g/samples/a.txt", "x" * 5000)
    os.link("runs/g/samples/a.txt", run.latest().path / "b.txt")
    train("g/x")
    assert ls()[0]["size"] == show("g")["size"] == before + 5000


def test_frozen_weights_that_checkpoints_share_count_once_also_in_a_mirror():
    settings = {"share_frozen": True, "mirror": "mirror", "keep_last": "all"}
    with Run("runs/run", {"runmgr": settings}) as run:
        run.restore(model=torch.nn.Linear(1000, 1000).requires_grad_(False))
        for _ in run.steps(until=4):
            run.save(wait=True)
    one = history("run")[0]["size"]
    assert 4e6 < one < column("size")[0] < 1.1 * one
    assert column("size", "mirror") == column("size")


def test_a_mirror_takes_patterns_and_gives_the_same_table(monkeypatch):
    monkeypatch.setenv("RUNMGR_MIRROR", str(Path("mirror").absolute()))
    for name, seed in [("a0", 0), ("a1", 1), ("b", 2)]:
        train(name, seed=seed, steps=2000, log=lambda s: {"val": s} if s > 1 else {"early": 7})
    options = {"mean_over": "seed", "columns": "val,early"}
    assert ls("mirror/a*", **options) == ls("a*", **options)
    assert names(f"file://{Path.cwd()}/mirror/a*") == ["a0", "a1"]
    assert ls("mirror/a*", **options)[0]["columns"]["early"]["mean"] == 7


def test_notes_pins_and_later_scores_are_shown():
    first, last = (each.path.name for each in train("run").checkpoints())
    annotate("run", "note", text="the\nbaseline \x1b[2J")
    annotate("run", "pin", checkpoint=first)
    annotate("run", "scores", checkpoint="pruned", step=1, metrics={"bleu": 10})
    annotate("run", "scores", checkpoint=last, step=6, metrics={"bleu": 30, "val": 0})
    annotate("run", "scores", checkpoint=first, step=3, metrics={"bleu": 20, "acc": 99})
    assert r"run: the baseline \x1b[2J" in cli("ls").out
    found = ls(columns="bleu,val,val@latest,acc")[0]["columns"]
    assert found == {"bleu": 30, "val": 0, "val@latest": 0, "acc": 6}
    assert [(each["pinned"], each["metrics"]["bleu"]) for each in history("run")] == [
        (True, 20),
        (False, 30),
    ]
    table = cli("history", "run").out.splitlines()
    assert "bleu" in table[0] and table[1].endswith("pinned") and "pinned" not in table[2]
    curves = show("run")["curves"]
    assert curves["bleu"] == {"steps": [1, 3, 6], "values": [10, 20, 30]}
    assert curves["acc"]["values"] == [1, 2, 99, 4, 5, 6]
    page = cli("show", "run").out
    for text in (r"the baseline \x1b[2J", "pinned      step 3", "bleu  last 30, scored later"):
        assert text in page


def test_a_bare_ls_prints_the_same_table_without_the_slowest_import(sweep):
    command = [sys.executable, "-X", "importtime", "-m", "runmgr", "ls"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == cli("ls", "--root=runs").out
    assert "runmgr.cli.main" in done.stderr
    assert "pydantic" not in done.stderr


def test_many_runs_are_read_on_several_cores_with_the_same_result():
    with Run("runs/0", {"lr": 1}) as run:
        for step in run.steps(until=2):
            run.log(loss=step)
    for index in range(1, 300):
        shutil.copytree("runs/0", f"runs/{index}")
    Path("runs/7/run.json").write_text("{")
    warnings.simplefilter("always", RunWarning)
    printed = cli("ls", "--json")
    assert "runs/7/run.json is damaged" in printed.err
    with pytest.warns(RunWarning, match="is damaged"):
        assert json.loads(printed.out) == ls()
