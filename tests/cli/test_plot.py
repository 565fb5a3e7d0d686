import math
import re
import statistics
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from rich.cells import cell_len

from runmgr import ConfigError, RunWarning
from runmgr.cli.chart import chart
from runmgr.commands import curves
from runmgr.commands.plot import plot
from tests.cli.sweeps import annotate, train, val
from tests.support import cli, in_child, on_terminal, run_main

pytestmark = pytest.mark.filterwarnings("error::runmgr.RunWarning", "error::RuntimeWarning")


def lines(*patterns, **options):
    (found,) = plot(*patterns, **options)
    return found.curves


def labels(*patterns, **options):
    return [curve.label for curve in lines(*patterns, **options)]


def test_curves_are_labelled_by_the_hparams_that_differ_or_else_by_name(sweep):
    assert labels()[2:4] == ["lr=0.02, seed=2", "lr=0.1, seed=0"]
    assert labels(where="lr=0.1") == ["seed=0", "seed=1", "seed=2"]
    assert labels(mean_over="seed") == ["lr=0.02 (n=3)", "lr=0.1 (n=3)"]
    train("again", model={"width": 8}, fail_at=5)
    assert labels("again", "*0.1_seed0") == ["again (failed)", "net_lr=0.1_seed0"]


def test_the_band_is_one_deviation_around_the_mean_of_the_finished_runs(sweep, capsys):
    train("net_lr=0.1_seed9", seed=9, fail_at=5, model={"width": 8})
    train("net_lr=0.5_seed0", lr=0.5, fail_at=5, model={"width": 8})
    _, curve, unfinished = lines(mean_over="seed")
    values = [[val(0.1, seed, step) for seed in range(3)] for step in range(1, 7)]
    mean, std = (np.array(list(map(f, values))) for f in (statistics.mean, statistics.stdev))
    assert curve.steps.tolist() == [1, 2, 3, 4, 5, 6]
    assert np.allclose([curve.values, *curve.band], [mean, mean - std, mean + std])
    assert (curve.label, unfinished.label) == ("lr=0.1 (n=3 of 4)", "lr=0.5 (n=1, unfinished)")
    assert "not finished: net_lr=0.1_seed9" in capsys.readouterr().err


def test_a_mean_interpolates_other_steps_and_says_where_a_shorter_run_ends_it(capsys):
    train("s0", steps=20, log=lambda step: {"y": step})
    train("s1", seed=1, steps=10, log=lambda step: {"y": 3 * step} if step % 3 == 1 else {})
    (curve,) = lines(metric="y", mean_over="seed")
    assert curve.values.tolist() == [2 * step for step in range(1, 11)]
    assert "ends at step 10, because s1 ends there" in capsys.readouterr().err


def test_smoothing_is_a_weighted_mean_of_the_values_so_far(sweep):
    (curve,) = lines("*0.1_seed0", smooth=0.6)
    values = [val(0.1, 0, step) for step in range(1, 7)]
    expected = [np.average(values[:n], weights=0.6 ** np.arange(n)[::-1]) for n in range(1, 7)]
    assert np.allclose(curve.values, expected)


def test_values_that_cannot_be_drawn_leave_gaps_and_are_named():
    train("run", log=lambda step: {"y": [1, math.nan, 2, -1, math.inf, 3][step - 1]})
    with pytest.warns(RunWarning) as said:
        (curve,) = lines(metric="y", log=True)
    assert np.isnan(curve.values).tolist() == [False, True, False, True, True, False]
    assert "run (first at step 2)" in str(said[0].message)
    assert "zero or less" in str(said[1].message)
    with pytest.warns(RunWarning):
        assert np.isfinite(lines(metric="y", smooth=0.5)[0].values).sum() == 4


def test_later_scores_are_drawn_also_those_of_pruned_checkpoints():
    train("run")
    annotate("run", "scores", checkpoint="b", step=5, metrics={"bleu": 2, "acc": 50})
    annotate("run", "scores", checkpoint="a", step=2, metrics={"bleu": 1})
    bleu, acc = (each.curves[0] for each in plot(metric="bleu,acc"))
    assert (bleu.steps.tolist(), bleu.values.tolist()) == ([2, 5], [1, 2])
    assert acc.values.tolist() == [1, 2, 3, 4, 50, 6]


def test_thinning_keeps_spikes_gaps_and_both_ends():
    steps = np.arange(100_000.0)
    values = np.random.default_rng(0).random(len(steps))
    values[[12_345, 12_346, 54_321]] = 9, math.nan, -9
    thin = curves.thinned(curves.Curve("", [], steps, values, (values - 1, values + 1)), 100)
    assert len(thin.steps) < 210
    assert {0, 12_345, 12_346, 54_321, 99_999} <= set(thin.steps)
    assert np.array_equal(thin.values, values[thin.steps.astype(int)], equal_nan=True)
    assert (thin.band[0].min(), thin.band[1].max()) == (-10, 10)


def test_a_mistake_is_named_and_writes_nothing(sweep):
    for options, message in [
        ({"metric": "vall"}, r"Did you mean val\? There are: val, acc"),
        ({"smooth": 10}, "a weight from 0"),
    ]:
        with pytest.raises(ConfigError, match=message):
            plot(**options)
    with pytest.warns(RunWarning, match=r"'net\*'"), pytest.raises(ConfigError, match="no runs"):
        plot("net")


def test_the_terminal_chart_puts_each_curve_at_its_height():
    train("down", lr=1, log=lambda step: {"y": 10.0 ** (7 - step)})
    train("up", lr=2, log=lambda step: {"y": 10.0**step})
    rows = chart(plot(metric="y", log=True)[0]).splitlines()
    top, middle, bottom = rows[1], rows[9], rows[17]
    assert [row.split()[0] for row in (top, middle, bottom)] == ["1e+06", "3162", "10"]
    for row, expected in [(top, (12, 79)), (middle, (45, 46)), (bottom, (12, 79))]:
        dots = [match.start() for match in re.finditer("[\u2801-\u28ff]", row)]
        assert (dots[0], dots[-1]) == pytest.approx(expected, abs=2)
    assert [row.split() for row in rows[-3:]] == [
        ["step", "1", "2", "3", "4", "5", "6"],
        ["A", "lr=1,", "last", "10"],
        ["B", "lr=2,", "last", "1e+06"],
    ]
    assert ["A" in "".join(rows[2:9]), "B" in "".join(rows[2:9])] == [True, True]


def test_the_terminal_chart_fits_80_columns_and_prints_names_as_text(sweep):
    train("\x1b[2J" + "long" * 30, steps=1)
    for options in (["net*", "--mean-over=seed", "--log", "--metric=val,acc"], [], ["*long"]):
        text = re.sub(r"\x1b\[\d+m", "", on_terminal("plot", *options))
        assert max(map(cell_len, text.splitlines())) <= 80
        assert "\x1b" not in text
        assert ("░" in text) == ("--log" in options)


def test_a_figure_has_the_curves_and_the_same_bytes_each_time(sweep):
    pytest.importorskip("matplotlib")
    from runmgr.commands import figure

    charts = plot(metric="val,acc", mean_over="seed", log=True)
    for axes, each in zip(figure.draw(charts).axes, charts, strict=True):
        assert (axes.get_ylabel(), axes.get_yscale()) == (each.metric, "log")
        assert np.array_equal([x.get_ydata() for x in axes.lines], [c.values for c in each.curves])
        assert len(axes.collections) == 2
    for name, start in [("a.PNG", b"\x89PNG"), ("new/a.pdf", b"%PDF"), ("a.svg", b"<?xml")]:
        plot(output=name)
        assert (content := Path(name).read_bytes()).startswith(start)
    assert cli("plot", "-o", "b.svg").out == "Wrote b.svg.\n"
    assert Path("b.svg").read_bytes() == content
    assert b"/Type3" not in Path("new/a.pdf").read_bytes()
    with pytest.raises(ConfigError, match=r"must end in \.png"):
        plot(output="a.jpg")


def test_text_in_a_figure_stays_text():
    matplotlib = pytest.importorskip("matplotlib")
    for name in ("_first", r"$\bad{$ <b>&-->"):
        train(name, log=lambda step: {"$x^$": step})
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot(output="a.svg")
    assert {"_first", r"$\bad{$ <b>&-->", "$x^$"} <= set(
        ElementTree.parse("a.svg").getroot().itertext()
    )


def test_only_a_figure_needs_matplotlib(sweep):
    def without(*arguments):
        sys.modules["matplotlib"] = None
        sys.modules.pop("runmgr.commands.figure", None)
        vars(sys.modules["runmgr.commands"]).pop("figure", None)
        run_main("plot", *arguments)

    assert "lr=0.1" in in_child(without).out
    assert 'pip install ".[plot]"' in in_child(without, "-o", "a.png", code=2).err
