"""`launch`, `pull`, `ls`, `history` and `warm_start` with a mirror, and what they refuse."""

import json
from pathlib import Path

import pytest
import torch

from runmgr import ConfigError, Run, RunError, RunWarning
from runmgr.commands import reports
from runmgr.commands.pull import pull
from runmgr.config import urls
from runmgr.mirror import address, layout, view
from runmgr.mirror.folder import Folder
from runmgr.store.manifest import seal
from tests.mirror.mirrors import count, head_file, steps, unbroken, wipe
from tests.s3 import contents
from tests.support import (
    cli,
    files_in,
    in_child,
    outcome,
    refused,
    same_weights,
    wait_until,
)
from tests.trainings import experiment


def test_launch_carries_on_under_the_runs_whole_name_on_any_disk(mirror):
    experiment()
    command = "launch", "tiny", "--name", "paper/one", "--root"
    cli(*command, "a", code=75, env={"STOP_AT": "3"})
    cli("resume", "a/paper/one", code=75, env={"STOP_AT": "5"})
    assert contents("mirror/paper/one")["steps"][-1] == 5
    assert "carrying on" in cli(*command, "b").out
    assert outcome("b/paper/one") == unbroken()
    assert "already finished" in cli(*command, "c").out
    assert "already finished" in cli("resume", "paper/one", "--root", "d").out
    assert outcome("d/paper/one") == unbroken()


def test_launch_on_an_empty_disk_keeps_what_resume_changed(mirror):
    experiment()
    cli("launch", "tiny", code=75, env={"STOP_AT": "3"})
    cli("resume", "tiny_seed0", "lr=0.5", code=75, env={"STOP_AT": "5"})
    wipe("runs")
    assert "keeps what `resume` changed" in cli("launch", "tiny").err
    assert Run("runs/tiny_seed0").hparams.lr == 0.5


def test_launch_sends_a_finished_run_that_the_mirror_lacks(mirror):
    experiment()
    cli("launch", "tiny", env={"RUNMGR_MIRROR": "off"})
    assert "already finished" in cli("launch", "tiny").out
    assert contents("mirror/tiny_seed0")["steps"] == steps("runs/tiny_seed0")


def test_a_mirror_reads_as_the_disk_does(mirror):
    for name in ("a", "a/inner", "paper/b"):
        count(f"runs/{name}", 4, best_metric="score", best_mode="min")
    before = files_in("mirror")

    def without_paths(rows):
        return [row | {"path": None} for row in rows]

    assert [run["name"] for run in reports.ls("mirror")] == ["a", "a/inner", "paper/b"]
    assert without_paths(reports.ls("mirror")) == without_paths(reports.ls())
    assert without_paths(reports.history("mirror/a")) == without_paths(reports.history("a"))
    assert "paper/b" in cli("ls", f"file://{Path('mirror').absolute()}").out
    assert "copy/paper/b is at step 4" in cli("pull", "mirror/paper/b", "--root", "copy").out
    assert Run("copy/paper/b").best().step == 2
    assert files_in("mirror") == before


def test_pull_follows_a_live_run_without_taking_it(mirror):
    def at(run):
        if run.step in (3, 6):
            wait_until(lambda: reports.ls("mirror"))
            wait_until(lambda: pull(mirror, root="copy").step == run.step - 1)
            assert reports.ls("mirror")[0]["status"] == "running"

    count("run", 7, at)
    assert pull(mirror, root="copy").metrics() == Run("run").metrics()
    assert not list(Path("copy").rglob("*.replaced"))


def test_pull_starts_again_if_the_writer_prunes_under_it(mirror, monkeypatch):
    count("run", 1, keep_last=1)
    fetch = view.MirrorView.fetch_checkpoint

    def overtaken(*arguments):
        monkeypatch.setattr(view.MirrorView, "fetch_checkpoint", fetch)
        in_child(count, "run", 3, keep_last=1)
        return fetch(*arguments)

    monkeypatch.setattr(view.MirrorView, "fetch_checkpoint", overtaken)
    assert pull(mirror, root="copy").step == 3


@pytest.mark.parametrize(("which", "step"), [("", 4), ("@best", 2), ("@3", 3)])
def test_warm_start_from_a_mirror(mirror, which, step, capfd):
    count("run", 4, change=1, best_metric="score", best_mode="min")
    with Run("new", {"runmgr": {"warm_start": mirror + which}}) as run:
        model = torch.nn.ParameterDict({"fixed": torch.zeros(4)})
        run.restore(model=model)
    (source,) = (each for each in Run("run").checkpoints() if each.step == step)
    assert same_weights(model.state_dict(), source.load())
    assert f"from mirror/run@{step}" in capfd.readouterr().err
    assert not list(Path("new").rglob(".runmgr-*"))


def rewrite(url, **fields):
    head = layout.decode_head(head_file(url).read_bytes(), url)
    changes = {name: change(getattr(head, name)) for name, change in fields.items()}
    head_file(url).write_bytes(layout.encode_head(head._replace(**changes)))


def _renamed(name):
    return lambda found: found | {name: next(iter(found.values()))}


@pytest.mark.parametrize(
    "fields",
    [
        {"name": lambda _: "../outside"},
        {"texts": _renamed("../../outside")},
        {"logs": _renamed("logs/../../../outside")},
        {"logs": _renamed(".lease")},
        {"checkpoints": _renamed("../../../outside")},
        {"checkpoints": lambda found: {k: v._replace(key="../../x") for k, v in found.items()}},
    ],
)
def test_names_from_a_mirror_cannot_leave_the_runs_folder(mirror, fields):
    count("run", 1)
    rewrite(mirror, **fields)
    with pytest.raises(RunError, match=r"is damaged|cannot name a run"):
        pull(mirror, root="disk/runs")
    assert not Path("disk").exists()


def test_nor_can_the_names_in_a_checkpoint(mirror):
    count("run", 2)
    (index,) = view.look_at(address.parse(mirror), lambda found: [*found.indexes.values()][-1:])
    fields, name = json.loads(index.manifest), "../../../../../outside.safetensors"
    del fields["xxh3"]
    fields["files"][name] = fields["files"]["model.safetensors"]
    files = index.files | {name: index.files["model.safetensors"]}
    data = layout.encode_index(layout.Index(seal(fields).decode(), files))
    piece = layout.Piece(layout.new_key(), len(data), layout.hash_of(data))
    Folder(Path(mirror)).put(piece.key, data)
    rewrite(mirror, checkpoints=lambda found: found | {fields["name"]: piece})
    with pytest.warns(RunWarning, match="step2 is damaged in the mirror"):
        assert pull(mirror, root="disk/runs").step == 1
    assert not list(Path().rglob("outside*"))


def test_a_newer_format_is_refused_as_newer_and_never_overwritten(mirror):
    count("run", 1)
    head_file(mirror).write_text('{"format": 2}')
    with pytest.raises(RunError, match="Upgrade runmgr"):
        count("run", 2)
    assert head_file(mirror).read_text() == '{"format": 2}'


@pytest.mark.parametrize(
    ("text", "shown", "password"),
    [
        ("s3://bucket/runs/a@best", "s3://bucket/runs/a@best", ""),
        ("s3://KEY:se%2Fcret@bucket/runs/", "s3://bucket/runs", "se/cret"),
        ("s3://KEY:se/cr?e@t@bucket/a@best", "s3://bucket/a@best", "se/cr?e@t"),
        ("s3:/KEY:secret@bucket/runs", "s3://bucket/runs", "secret"),
        ("az://container/runs?sig=secret", "az://container/runs", ""),
        ("https://secret@host/runs", "https://host/runs", ""),
    ],
)
def test_a_url_is_shown_without_its_credentials(text, shown, password):
    url = urls.parse(text)
    assert (str(url), repr(url), url.password) == (shown, shown, password)


@pytest.mark.parametrize("setting", ["mirror", "warm_start"])
def test_a_setting_with_credentials_is_refused_before_anything_is_stored(setting, monkeypatch):
    monkeypatch.setattr(address.Address, "open", None)  # No request, even if the guard fails.
    experiment()
    said = refused("launch", "tiny", f"runmgr.{setting}=s3://KEY:hunter2@runs/x")
    assert "s3://runs/x was given with credentials" in said and "hunter2" not in said
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("ftp://host/runs", "cannot be a mirror"),
        ("s3://", "cannot be a mirror"),
        ("s3://KEY@runs/x", "a login or a query that cannot be used"),
        (".", "would overlap"),
        ("run/mirror", "would overlap"),
    ],
)
def test_a_place_that_cannot_be_a_mirror_is_refused(place, message, monkeypatch):
    monkeypatch.setattr(address.Address, "open", None)
    monkeypatch.setenv("RUNMGR_MIRROR", place)
    with pytest.raises(ConfigError, match=message):
        count("run", 1)


def test_commands_say_what_is_not_there():
    assert "no mirrored run at nowhere" in refused("pull", "nowhere")
    assert "runmgr pull s3://runs/x" in refused("show", "s3://runs/x")
    for command in ("show", "verify", "resume"):
        assert "hunter2" not in refused(command, "s3://KEY:hunter2@runs/x")
