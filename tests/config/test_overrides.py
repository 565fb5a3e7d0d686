import argparse
import contextlib
import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runmgr import ConfigError, Run
from runmgr.config import experiment, overrides, yaml_io
from tests.config.test_yaml import values
from tests.support import write

BASE = {"lr": 0.1, "note": "", "model": {"width": 8, "sizes": [1, 2]}, "a.b": 1}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        ("[1, 2e0]", [1, 2.0]),
        ("null", None),
        ("'5'", "5"),
        ("a: b # c", "a: b # c"),
        ("x=y", "x=y"),
        ("!!python/name:os.system", "!!python/name:os.system"),
        ("a\nb", "a\nb"),
    ],
)
def test_an_override_is_typed_like_the_file_and_otherwise_stays_text(text, value):
    assert overrides.apply(BASE, [f"note={text}"])["note"] == value


def test_overrides_reach_nested_keys_list_items_and_new_keys():
    changed = overrides.apply(BASE, ["model.sizes.1=5", "+new.deep=1", "a.b=2", "seed=3"])
    assert changed == BASE | {
        "model": {"width": 8, "sizes": [1, 5]},
        "new": {"deep": 1},
        "a.b": 2,
        "seed": 3,
    }
    assert BASE["model"]["sizes"] == [1, 2]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.widht=1", r"Did you mean model\.width\? To add it, write \+model\.widht"),
        ("width=1", r"Did you mean model\.width"),
        ("save_every=5", r"Did you mean runmgr\.save_every\?"),
        ("save_evry=5", r"Did you mean runmgr\.save_every\?"),
        ("runmngr.keep_last=5", r"Did you mean runmgr\.keep_last\?"),
        ("slurm.time=5", r"Did you mean runmgr\.slurm\.time\?"),
        ("notes=x", r"Did you mean note\?"),
        ("lr", "Expected key=value"),
        ("lr.x=1", "leads into 0.1"),
        ("lr=0,1", "decimals with a point"),
        ("note=[1", "quote it twice"),
    ],
)
def test_a_wrong_override_says_what_was_meant(override, message):
    with pytest.raises(ConfigError, match=message):
        overrides.apply(BASE, [override])


@settings(max_examples=300)
@given(values)
def test_a_value_as_we_print_it_can_be_typed_back(value):
    assert repr(overrides.apply(BASE, [f"note={yaml_io.dump_inline(value)}"])["note"]) == repr(
        value
    )


@settings(max_examples=500)
@given(
    st.lists(
        st.sampled_from([*"+=.,[]{}'\"&*! 01\0\udcff", "lr", "model", "sizes", "runmgr"]),
        max_size=9,
    ).map("".join)
)
def test_any_override_gives_values_or_a_config_error(text):
    with contextlib.suppress(ConfigError):
        assert overrides.apply(BASE, [text]).keys() >= BASE.keys()
    with contextlib.suppress(ConfigError):
        assert overrides.combinations([text])


def test_a_sweep_splits_outside_brackets_and_quotes():
    assert overrides.combinations(["a=[1,2],'x,y'", "b=it's,2"]) == [
        ["a=[1,2]", "b=it's"],
        ["a=[1,2]", "b=2"],
        ["a='x,y'", "b=it's"],
        ["a='x,y'", "b=2"],
    ]


def test_a_sweep_past_the_limit_is_refused_without_being_built():
    with pytest.raises(ConfigError, match="limit is 1,000"):
        overrides.combinations([f"k{i}=0,1,2,3,4,5,6,7,8,9" for i in range(30)])


def test_the_same_command_always_names_the_same_run():
    path = write("digits.yaml", "lr: 1\nnote: x\nseed: 0")

    def name(*texts):
        return experiment.run_name(experiment.load(path, texts), texts, (), None)

    assert name() == "digits_seed0"
    assert name("seed=3", "runmgr.keep_last=1") == "digits_seed3"
    assert (
        name("lr=3e-4", "note=y") == name("note=y", "lr=0.0003") == "digits_lr=0.0003_note=y_seed0"
    )
    unsafe = {
        name(f"note={text}") for text in ("../a", "..-a", "a b", "a\nb", "x" * 500, "x" * 501)
    }
    assert len(unsafe) == 6
    assert all(len(each) < 100 and not set(each) & set("/ \n") for each in unsafe)


def test_hparams_come_from_mappings_dataclasses_namespaces_and_files():
    config = dataclasses.make_dataclass("Config", ["lr", "data"])(np.float64(0.5), (Path("a"),))
    for source in (
        config,
        argparse.Namespace(**vars(config)),
        vars(config),
        write("x.yaml", "{lr: .5, data: [a]}"),
    ):
        assert Run("run", source).hparams == {"lr": 0.5, "data": ["a"]}
    with pytest.raises(ConfigError, match=r"model\.act is a builtin"):
        Run("run", {"model": {"act": abs}})
    assert not Path("run").exists()


def test_hparams_are_read_only_and_pickle():
    hp = Run("run", BASE).hparams
    assert (hp.model.width, hp["model"]["width"], dict(**hp.model)["width"]) == (8, 8, 8)
    assert pickle.loads(pickle.dumps(hp)) == BASE
    hp.model.sizes.append(3)
    assert hp.model.sizes == [1, 2]
    with pytest.raises(AttributeError, match="read-only"):
        hp.lr = 1
    with pytest.raises(AttributeError, match="Did you mean model"):
        _ = hp.modle
