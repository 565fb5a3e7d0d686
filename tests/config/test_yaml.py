import math
import resource
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from runmgr import ConfigError, Run
from runmgr.config import experiment, yaml_io
from runmgr.config.hparams import same
from tests.support import in_child, write

TRICKY = [
    "1e-4",
    "1E3",
    "010",
    "0o7",
    "yes",
    "null",
    "",
    "12:30",
    "<<",
    "=",
    "2020-01-01",
    "a:b",
    "\xa0",
]
texts = st.text(max_size=12) | st.sampled_from(TRICKY)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3)
)
CLEAN = "# café\nlr: 1e-3\nname: été\nmodel:\n  sizes: [1, 2]\n  text: |\n    a\n    b\n"


def load(content):
    Path("x.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return experiment.load(Path("x.yaml")).values


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        ("1E+3", 1e3),
        (".5", 0.5),
        ("-3", -3),
        ("010", 10),
        ("1_000", 1000),
        ("0x1f", 31),
        ("yes", True),
        ("Off", False),
        ("~", None),
        ("-.inf", -math.inf),
        ("12:00:00", "12:00:00"),
        ("2026-01-02", "2026-01-02"),
        ("12e45678", "12e45678"),
        ("'1e-4'", "1e-4"),
        ("!!float 1", 1.0),
        ("!!str 1", "1"),
        ("${a.b}", "${a.b}"),
    ],
)
def test_values_are_typed_as_people_mean_them(text, value):
    found = load(f"key: {text}")["key"]
    assert found == value
    assert type(found) is type(value)


def test_pyyamls_own_loaders_are_left_alone():
    load("lr: 1e-4")
    assert yaml.safe_load("lr: 1e-4") == {"lr": "1e-4"}


def test_merge_keys_give_way_to_own_keys_and_aliases_are_separate_copies():
    write("x.yaml", "a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}\nc: *a\non: 1")
    found = experiment.load(Path("x.yaml"), ["c.x=9"]).values
    assert found == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 3}, "c": {"x": 9, "y": 2}, "on": 1}


@settings(max_examples=300)
@given(st.dictionaries(texts, values, max_size=4))
def test_a_snapshot_reads_back_the_same_with_either_loader(mapping):
    text = yaml_io.dump(mapping)
    assert repr(yaml_io.parse(text, "x")[0]) == repr(mapping)
    assert repr(yaml.safe_load(text)) == repr(mapping)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-16"),
        "\n\n---\n" + CLEAN.replace("lr: 1e-3", "lr  :\t1e-3  \t") + "...\n",
        CLEAN + "---\n",
    ],
    ids=["bom", "crlf", "cr", "utf-16", "spacing", "empty-second-document"],
)
def test_a_file_as_people_save_it_equals_a_clean_one(content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1\nb: 2\na: 3", r"x.yaml:3: duplicate key a, first set at x.yaml:1"),
        (
            "a: 1\nb: !!python/object/apply:os.mkdir [made]",
            r"x.yaml:2: the tag !!python/object/apply:os.mkdir",
        ),
        ("a: !custom x", r"x.yaml:1: the tag !custom"),
        ("model:\n\twidth: 1", r"(?s)x.yaml:2: .*not tabs"),
        ("a: 1\nlr:0.1\nb: 2", r"(?s)x.yaml:2: .*a space follows each colon"),
        ("model:\n  width:128", r"x.yaml:2: write `key: value`"),
        ("model:\n\xa0\xa0width: 1", r"x.yaml:2: .*U\+00A0"),
        ("a: 1\nlr:\xa00.1", r"(?s)x.yaml:2: .*U\+00A0"),
        ("a: 1\nb: é\nc: 1".encode("latin-1"), r"x.yaml:2: .*UTF-8"),
        ("- a", r"x.yaml:1: expected `key: value`"),
        ("a: 1\n---\nb: 2", r"x.yaml:3: a second document"),
        ("a: &a [*a]", r"x.yaml:1: \*a needs a complete"),
        ("a: 1\nrunmgr:\n  keep_lst: 2", r"x.yaml:3: .*Did you mean keep_last"),
        ("runmgr:\n  save_every: often", r"x.yaml:2: runmgr.save_every must be a number of steps"),
        ("runmgr:\n  keep_last: 0", r"x.yaml:2: runmgr.keep_last must be 1 or more, or all"),
        ("runmgr:\n  slurm:\n    output: x", r"x.yaml:3: runmgr sets the sbatch option output"),
        ("seed: abc", r"x.yaml:1: seed must be an integer"),
        ("runmgr: {base: nowhere.yaml}", r"x.yaml:1: the base nowhere.yaml does not exist"),
        ("runmgr: {base: x.yaml}", r"is its own base"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)
    assert not Path("made").exists()


def bomb(leaf):
    return f"a0: &a0 {leaf}\n" + "".join(
        f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(30)
    )


@pytest.mark.parametrize(
    "content",
    [
        bomb("x"),
        bomb("x" * 100_000),
        "a: " + "[" * 100_000,
        "a: " + "x" * 5_000_000,
        "a0: &a0 []\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(300)),
    ],
    ids=["aliases", "long-aliases", "nesting", "size", "nesting-by-alias"],
)
def test_a_file_past_a_limit_is_refused_in_little_memory_and_time(content):
    def refuse():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 200_000_000,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        with pytest.raises(ConfigError, match="limit"):
            load(content)

    in_child(refuse)


@settings(max_examples=500)
@given(
    st.lists(
        st.sampled_from(
            [
                *"a:-[]{},&*!|>'\"#?\n\t 1.",
                ": ",
                "\n  ",
                "!!int ",
                "<<: ",
                "runmgr: ",
                "seed: ",
                "slurm: ",
                "base: ",
            ]
        )
    ).map("".join)
    | st.binary()
)
def test_any_file_gives_values_or_a_config_error(content):
    try:
        found = load(content)
    except ConfigError as error:
        assert "x.yaml" in str(error)
    else:
        assert same(yaml_io.parse(yaml_io.dump(found), "x")[0], found)


def test_bases_merge_in_order_and_hand_on_their_code_but_not_their_name():
    write("common/a.yaml", "lr: 1\nmodel: {width: 1, depth: 1}\nrunmgr: {name: a, keep_last: 9}")
    write("common/a.py", "")
    write("b.yaml", "model: {depth: 2}")
    write("c.yaml", "lr: 3\nrunmgr: {base: [common/a.yaml, b]}")
    found = experiment.load(Path("c.yaml"))
    assert found.values == {"lr": 3, "model": {"width": 1, "depth": 2}, "runmgr": {"keep_last": 9}}
    assert found.entry == f"{Path.cwd()}/common/a.py:main"


def test_other_peoples_configs_load(samples):
    def read(name):
        return Run("unused", samples / "configs" / name).hparams

    assert read("ppgvc_seq2seq.yaml").model
    assert read("espnet_dumped_config.yaml").encoder
    assert "${" in repr(read("hydra_experiment.yaml"))
    assert read("dora_demucs.yaml").optim.lr == 3e-4
    makani = read("makani_sfnonet.yaml")
    assert "<<" not in repr(makani)
    assert {config.lr for config in makani.values()} >= {1e-3}
    assert read("rlzoo_a2c.yml").atari.n_timesteps == 1e7
    assert "'yes'" not in repr(asteroid := read("asteroid_yes.yml"))
    assert asteroid.training.half_lr is True
    assert read("masr_conformer_zh.yml").encoder_conf
    with pytest.raises(ConfigError, match=r":1: the tag !!python/object:argparse\.Namespace"):
        read("lightning_hparams_python_tags.yaml")
    with pytest.raises(ConfigError, match=":4: the tag !apply:"):
        read("speechbrain_ctc.yaml")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("_BASE_: base.yaml", "runmgr.base"),
        ("_base_: [a.yml, b.yml]", "runmgr.base"),
        ("defaults:\n  - model: small\n  - _self_", "runmgr launch SCRIPT.py"),
    ],
)
def test_another_tools_includes_get_one_notice_and_stay_plain_values(text, advice, capsys):
    for _ in range(3):  # As in a sweep.
        assert load(f"lr: 1\n{text}") == yaml.safe_load(f"lr: 1\n{text}")
    said = capsys.readouterr().err
    assert said.count("x.yaml:2:") == 1
    assert advice in said


@pytest.mark.parametrize(
    "text",
    [
        "defaults: &defaults {lr: 1}\nmodel: {<<: *defaults}",
        "defaults: [0.9, 0.99]",
        "defaults: [_self_]",
        "optimizer: {defaults: [a]}",
        "_BASE_: base.yaml\nrunmgr: {base: base.yaml}",
    ],
)
def test_a_key_that_only_looks_like_an_include_gets_no_notice(text, capsys):
    write("base.yaml", "lr: 1")
    load(text)
    assert capsys.readouterr().err == ""
