"""A script's arguments: the names that they give, sweeps, and Hydra's config as hyperparameters."""

import argparse
import dataclasses
import enum
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import MISSING, OmegaConf

from runmgr import ConfigError
from runmgr.config.arguments import extended, grouped, script_name, swept
from runmgr.config.hparams import plain


@pytest.mark.parametrize(
    ("commands", "name"),
    [
        ([""], "train"),
        (["--lr 3e-4 --amp", "--amp --lr=3e-4", "--lr 3e-4 --local-rank=1 --amp"], "_amp_lr=3e-4"),
        (["lr=1 +tag=a", "+tag=a lr=1 hydra.run.dir=x +runmgr.retries=2"], "_tag=a_lr=1"),
        (["fit --bias -1 --layers 8 4", "fit --layers 8 4 --bias=-1"], "_fit_bias=-1_layers=8+4"),
    ],
)
def test_a_name_does_not_depend_on_order_or_joining(commands, name):
    names = {script_name("src/train.py", command.split()) for command in commands}
    assert names == {"train" + name.removeprefix("train")}


def test_other_values_give_other_names():
    commands = [
        "--v 1.1",
        "--v 1.10",
        "--v a/b",
        "--v a-b",
        "a b",
        "b a",
        "--v 1 --v 2",
        "--v 2 --v 1",
    ]
    assert len({script_name("t.py", command.split()) for command in commands}) == len(commands)


@given(st.lists(st.text(max_size=30) | st.sampled_from(["--a", "-b=", "c=1", "--", "../"])))
def test_any_arguments_give_one_safe_name_and_are_left_as_they_are(words):
    assert re.fullmatch(r"t[\w.=+-]{0,80}", script_name("t.py", words), re.ASCII)
    assert [word for group in grouped(words) for word in group] == words
    assert extended(words, []) == words
    assert swept(words, []) == [([], words)]


@pytest.mark.parametrize(
    ("before", "more", "after"),
    [
        ("--lr 1", "--lr 2", "--lr 1 --lr 2"),
        ("lr=1 --config-name a", "lr=2", "lr=1 lr=2 --config-name a"),
        ("--config-name a lr=1", "lr=2", "--config-name a lr=1 lr=2"),
        ("--set lr=1 --amp", "--set lr=2", "--set lr=1 --amp --set lr=2"),
    ],
)
def test_added_arguments_go_where_they_win(before, more, after):
    assert extended(before.split(), more.split()) == after.split()


def test_a_sweep_fills_in_only_its_own_keys_and_only_once():
    words = ["--a={a}{b.c}", "x=${a}", "{other}", '{"k": {a}}']
    assert [filled for _, filled in swept(words, ["a={b.c},'1,2'", r"b.c=\1"])] == [
        [r"--a={b.c}\1", "x=${a}", "{other}", '{"k": {b.c}}'],
        [r"--a=1,2\1", "x=${a}", "{other}", '{"k": 1,2}'],
    ]


def test_a_configs_references_are_resolved_but_not_text_from_a_resolver(monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    monkeypatch.setenv("RATE", "0.5")
    written = {
        "model": {"name": "mlp", "sizes": [4, "${width}"], "rate": "${oc.decode:${oc.env:RATE}}"},
        "width": 8,
        "same": "${model}",
        "title": "${model.name}-${width}",
        "token": "${oc.env:TOKEN}",
        "url": "to/${token}",
        "open": "???",
        "broken": "${nowhere}",
        "runmgr": {"best_metric": "${oc.env:TOKEN}"},
    }
    config = OmegaConf.create(written)
    OmegaConf.set_readonly(config, True)
    model = {"name": "mlp", "sizes": [4, 8], "rate": 0.5}
    assert plain(config) == written | {
        "model": model,
        "same": model,
        "title": "mlp-8",
        "url": "to/${oc.env:TOKEN}",
        "runmgr": {"best_metric": "secret"},
    }
    assert plain({"part": config.model}) == {"part": model}
    assert config.url == "to/secret"


class Size(enum.Enum):
    SMALL = "small"


@dataclasses.dataclass(frozen=True)
class Structured:
    size: Size = Size.SMALL
    data: Path = Path("data")
    home: Path = "${oc.env:PATH}"
    later: int = MISSING


def test_a_structured_config_is_taken():
    expected = {"size": "small", "data": "data", "home": "${oc.env:PATH}", "later": "???"}
    assert plain(OmegaConf.structured(Structured)) == expected


def test_what_argparse_puts_into_a_namespace_is_taken():
    with open("log", "w") as file:
        found = plain(argparse.Namespace(func=grouped, kind=Path, log=file, tags={"b", "a"}))
    assert found == {"func": "grouped", "kind": "Path", "log": "log", "tags": ["a", "b"]}
    with pytest.raises(ConfigError, match="func is a function"):
        plain(argparse.Namespace(func=lambda: 0))
