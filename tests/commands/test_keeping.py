"""`pin`, `unpin`, `note` and `prune`, as they are typed."""

import os
import shutil
from pathlib import Path

import pytest

from runmgr import Run
from runmgr.commands.annotate import note, pin
from runmgr.commands.fork import fork
from runmgr.commands.pruning import prune_run
from runmgr.commands.upkeep import prune
from runmgr.messages import size
from runmgr.store.annotations import read_annotations
from runmgr.store.manifest import read_manifest
from runmgr.store.paths import RunFolder
from runmgr.store.pruning import freed
from runmgr.store.usage import size_of
from tests.mirror.mirrors import count
from tests.state import test_frozen
from tests.store.keeping import save_each_step, steps
from tests.support import Child, cli, files_in, refused, wait_until


def scored_run(path, until=6, **settings):
    """Its best checkpoints are at steps 2, 1 and 3."""
    count(
        path, until, **{"keep_last": "all", "best_metric": "score", "best_mode": "min"} | settings
    )


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, [2, 6]),
        ({"keep_last": 2}, [2, 5, 6]),
        ({"keep_best": 2}, [1, 2, 6]),
        ({"keep_last": 2, "keep_best": 0}, [5, 6]),
    ],
)
def test_the_options_of_prune_replace_the_settings_for_once(options, left):
    scored_run("run")
    Path("run/hparams.yaml").write_text("runmgr: {keep_last: 1, best_metric: score}")
    settings, planned = Path("run/hparams.yaml").read_text(), prune("run", dry_run=True, **options)
    assert len(steps()) == 6
    assert prune("run", **options) == planned and steps() == left
    assert Path("run/hparams.yaml").read_text() == settings


def test_prune_takes_patterns_and_says_what_it_frees_and_what_it_leaves():
    for name in ("sweep/a", "sweep/b", "other"):
        scored_run(f"runs/{name}", 4)
    assert "Pinned runs/sweep/a/checkpoints/000001" in cli("pin", "sweep/a@1").out
    Path(Run("runs/sweep/b").checkpoints()[0], "mine.txt").write_text("x" * 9000)

    def used():
        return sum(len(data) for path, data in files_in("runs").items() if path.name != "run.json")

    before = used()
    planned = cli("prune", "sweep/*", "runs/sweep/a", "--keep-last=1", "--dry-run").out
    assert used() == before
    done = cli("prune", "sweep/*", "--keep-last=1").out
    total = size(before - used())
    assert f"In all, {total} would be freed." in planned and f"In all, {total} freed." in done
    assert "Not removed, as pinned: step 1" in done and "runs/sweep/b: 2 checkpoints" in done
    assert "Your own files are kept in runs/sweep/b/checkpoints/000001" in done
    assert [steps(f"runs/{name}") for name in ("sweep/a", "sweep/b", "other")] == [
        [1, 2, 4],
        [2, 4],
        [1, 2, 3, 4],
    ]


def test_a_wrong_name_prunes_nothing_and_a_run_that_cannot_be_pruned_spares_only_itself():
    scored_run("runs/good", 3)
    count("runs/unscored", 3)
    assert "Did you mean good?" in refused("prune", "good", "god", "--keep-best=1")
    assert "matches no run" in refused("prune", "good", "x*", "--keep-best=1")
    assert steps("runs/good") == [1, 2, 3]
    said = refused("prune", "unscored", "good", "--keep-best=1", "--keep-last=1", code=1)
    assert "no runmgr.best_metric" in said and "not pruned: runs/unscored" in said
    assert (steps("runs/good"), steps("runs/unscored")) == ([2, 3], [1, 2, 3])


def test_prune_refuses_a_run_that_trains():
    Child(save_each_step, 3, lambda run: run.step == 3 and wait_until(lambda: False), keep_last=3)
    wait_until(lambda: steps() == [1, 2])
    assert "first `runmgr stop` it" in refused("prune", "run", "--keep-last=1", code=1)


def test_what_a_trainer_has_asked_to_keep_goes_only_once_the_run_has_finished():
    def at(run):
        run._attempt.saver.needs = (1, 2)
        if run.step == 4 and not Path("failed").exists():
            Path("failed").touch()
            raise KeyError

    with pytest.raises(KeyError):
        save_each_step(4, at)
    assert "kept for the Trainer: step 1, 2" in cli("prune", "run", "--keep-last=1").out
    save_each_step(4, at)
    assert not prune("run") and len(prune("run", keep_last=1)) == 2


@pytest.mark.parametrize("is_linked_elsewhere", [False, True])
def test_shared_files_count_as_freed_only_when_their_last_link_goes(is_linked_elsewhere):
    def replace_all(model, number):
        if number == 3:
            test_frozen.drift_all(model, number)

    test_frozen.train(until=4, change=replace_all)
    first, folder = Run("run").checkpoints()[0], RunFolder("run")
    if is_linked_elsewhere:
        shutil.copytree(first.path / "frozen", "backup", copy_function=os.link)
    stays = sum(map(len, files_in("backup").values()))
    assert freed(prune_run(folder, len(steps()) - 1, None, None, dry_run=True).files) < 100_000
    before, pruned = size_of(folder), prune_run(folder, 1, None, None, dry_run=False)
    assert freed(pruned.files) + stays == before - size_of(folder) > 1_600_000
    assert len(os.listdir(folder.checkpoints)) == 1


def test_unpin_names_what_is_pinned_and_notes_add_up_until_they_are_cleared():
    scored_run("runs/run", 3)
    cli("pin", "run@best")
    assert "Step 3 of runs/run is not pinned. Pinned steps: 2." in refused("unpin", "run")
    cli("unpin", "run@2")
    assert len(prune("run", keep_last=1, keep_best=0)) == 2

    def notes():
        return [each.text for each in read_annotations(RunFolder("runs/run")).notes]

    cli("note", "run", "for", "table 2")
    note("run", odd := 'naïve\n"\x1b[31m\udcff')
    assert notes() == ["for table 2", odd]
    assert "for table 2" in (shown := cli("show", "run").out) and "\x1b[31m" not in shown
    cli("note", "run", "")
    assert notes() == []


def test_a_fork_takes_the_later_scores_up_to_its_step_but_no_pin_or_note():
    save_each_step(3, keep_last="all")
    for checkpoint in Run("run").checkpoints():
        checkpoint.add_metrics(bleu=checkpoint.step)
    pin("run@2"), note("run", "the parent")
    forked = fork("run@2", name="child")
    assert forked.metrics() == [{"step": 1, "bleu": 1}, {"step": 2, "bleu": 2}]
    assert (
        forked.latest().metrics == {"bleu": 2} and not read_manifest(forked.latest().path).metrics
    )
    assert not (found := read_annotations(RunFolder(forked.path))).pins and not found.notes
