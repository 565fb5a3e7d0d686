import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from runmgr import Checkpoint, CheckpointError, ConfigError, Run, RunError, RunWarning
from runmgr.commands.reports import history
from runmgr.commands.upkeep import prune
from runmgr.store import lease
from tests.store.keeping import leftovers, pretend_to_be_on, save_each_step, steps
from tests.support import Child, cli, expect, files_in, flip_bit, in_child, wait_until


def score_all(pause=0.0, host=None, freeze_at=None):
    """The score is best at step 7."""
    if host:
        pretend_to_be_on(host)
    following = Run("run").follow()
    Path("following").touch()
    for checkpoint in following:
        if checkpoint.step == freeze_at:
            signal.raise_signal(signal.SIGSTOP)
        time.sleep(pause)
        checkpoint.add_metrics(error=abs(checkpoint.load("state")["step"] - 7))


def follower(**options):
    child = Child(score_all, **options)
    wait_until(Path("following").exists)
    Path("following").unlink()
    return child


def scored():
    return {row["step"]: row["error"] for row in Run("run").metrics() if "error" in row}


def kill_at(step):
    return lambda run: run.step == step and signal.raise_signal(signal.SIGKILL)


@pytest.mark.parametrize("host", [None, "elsewhere"])
def test_a_follower_scores_every_checkpoint_of_a_fast_run_across_a_kill(host):
    scoring = follower(pause=0.03, host=host)
    in_child(save_each_step, 24, kill_at(12), best_metric="error", code=-9)
    in_child(save_each_step, 24, best_metric="error")
    assert "warning" not in expect(scoring.wait()).err.lower()
    assert scored() == {step: abs(step - 7) for step in range(1, 25)}
    assert (steps(), Run("run").best().step) == ([7, 24], 7)
    assert not leftovers() and not os.listdir("run/.followers")


def test_a_best_metric_that_a_follower_has_yet_to_add_is_no_cause_for_a_warning():
    following = Run("run").follow()
    assert "best_metric" not in in_child(save_each_step, 3, best_metric="error").err
    following.close()
    assert "has not been logged" in in_child(save_each_step, 4, best_metric="error").err


def test_once_the_follower_is_killed_pruning_goes_on(capfd):
    scoring = follower(freeze_at=2)

    def at(run):
        if run.step == 3:
            wait_until(lambda: scoring.is_frozen)
        if run.step == 14:
            assert steps() == list(range(2, 14))
            scoring.signal(signal.SIGKILL)
            scoring.wait()

    save_each_step(14, at)
    assert steps() == [14] and not os.listdir("run/.followers")
    assert capfd.readouterr().err.count(f"until a follower has read them (pid {scoring.pid}") == 1


def age_the_hold():
    (hold,) = Path("run/.followers").iterdir()
    os.utime(hold, (then := time.time() - 2.1 * lease.DURATION, then))


def test_a_suspended_follower_on_this_host_keeps_its_hold_however_long_it_is_silent():
    scoring = follower(freeze_at=1)

    def at(run):
        if run.step == 2:
            wait_until(lambda: scoring.is_frozen)
            age_the_hold()

    save_each_step(4, at)
    assert "not yet read by a follower: step 1, 2, 3" in cli("prune", "run").out
    scoring.signal(signal.SIGCONT)
    expect(scoring.wait())
    assert (list(scored()), steps()) == ([1, 2, 3, 4], [4])


def test_on_another_host_a_silent_follower_loses_its_hold_and_says_what_it_missed():
    def sleepy():
        pretend_to_be_on("elsewhere")
        for checkpoint in Run("run").follow():
            print(checkpoint.step)
            if checkpoint.step == 1:
                signal.raise_signal(signal.SIGSTOP)

    child, clock = Child(sleepy), time.time
    wait_until(lambda: list(Path("run/.followers").glob("[0-9a-f]*")))

    def train():
        time.time = lambda: clock() + 3600  # The writer's own clock must not matter.
        save_each_step(5, at)

    def at(run):
        if run.step == 2:
            wait_until(lambda: child.is_frozen)
        if run.step == 4:
            assert steps() == [1, 2, 3]
            time.time = clock
            age_the_hold()

    in_child(train)
    assert steps() == [5]
    child.signal(signal.SIGCONT)
    result = expect(child.wait())
    assert result.out.split() == ["1", "5"] and "missed 3 of the checkpoints" in result.err


def test_the_slower_of_two_followers_decides_and_leaving_the_loop_lets_go():
    quick, slow = Run("run").follow(), Run("run").follow()

    def at(run):
        nonlocal slow
        if run.step > 1:
            assert next(quick).step == run.step - 1
        if run.step == 4:
            assert steps() == [1, 2, 3]
            for _ in zip("ab", slow, strict=False):
                pass
        if run.step == 5:
            assert steps() == [2, 3, 4]
            slow = None

    save_each_step(5, at)
    assert steps() == [4, 5]


def test_a_forked_child_of_the_follower_does_not_release_its_hold():
    following = Run("run").follow()
    in_child(following.close)
    save_each_step(3)
    assert [each.step for each in following] == [1, 2, 3] and steps() == [3]


def test_following_a_finished_run_yields_what_it_has_and_prunes_nothing():
    save_each_step(4, keep_last="all")
    Path("run/hparams.yaml").write_text("runmgr: {keep_last: 1}")
    flip_bit(Run("run").checkpoints()[1].path / "checkpoint.json", -5)
    before = files_in("run")
    with pytest.warns(RunWarning, match="step2 is damaged.*skipped"):
        assert [each.step for each in Run("run").follow()] == [1, 3, 4]
    assert files_in("run") == before


def test_waiting_for_a_run_that_never_starts_is_announced_and_leaves_no_folder(capfd):
    Path("digits").mkdir()
    Run("digts").follow().close()
    assert re.search("digts has not started.*did you mean digits", capfd.readouterr().err)
    assert not Path("digts").exists()


def test_a_follower_that_cannot_write_warns_and_follows_all_the_same():
    Path("run").mkdir()
    Path("run/.followers").touch()
    with pytest.warns(RunWarning, match="may be pruned before"):
        following = Run("run").follow()
    save_each_step(2)
    with pytest.warns(RunWarning, match="missed 1 of"):
        assert [each.step for each in following] == [2]


def test_the_process_that_trains_cannot_follow_its_own_run():
    with Run("run") as run, pytest.raises(RunError, match="second process"):
        run.restore(state={})
        Run("run").follow()


def test_added_metrics_count_everywhere_and_change_no_checkpoint():
    save_each_step(3, keep_last="all")
    before, (first, second, _) = files_in("run/checkpoints"), Run("run").checkpoints()
    first.add_metrics({"val/bleu": torch.tensor([0.5])}, count=np.int64(3))
    Path("link").symlink_to(second.path)
    Checkpoint("link").add_metrics({"val/bleu": np.float32(0.25)})
    assert first.metrics == Checkpoint(first.path).metrics == {"val/bleu": 0.5, "count": 3}
    assert Run("run").best("val/bleu", "min") == second
    first.add_metrics({"val/bleu": 0.125})
    assert [row["metrics"].get("val/bleu") for row in history("run")] == [0.125, 0.25, None]
    assert files_in("run/checkpoints") == before

    Path("run/hparams.yaml").write_text(
        "runmgr: {keep_last: 1, best_metric: val/bleu, best_mode: min}"
    )
    assert prune("run") == [second.path]
    assert [row["step"] for row in Run("run").metrics() if "val/bleu" in row] == [1, 2]


@pytest.mark.parametrize(
    "metrics", [{"a": "0.5"}, {"a": torch.ones(2)}, {"a": None}, {"step": 1}, {1: 1}, 0.5]
)
def test_what_is_not_a_named_number_is_refused_and_nothing_is_stored(metrics):
    save_each_step(1)
    with pytest.raises(ConfigError):
        Run("run").latest().add_metrics(metrics, fine=1)
    assert Run("run").latest().metrics == {}


def test_a_checkpoint_outside_its_run_takes_no_metrics():
    save_each_step(1)
    os.rename(Run("run").latest(), "copy")
    with pytest.raises(CheckpointError, match="outside its run"):
        Checkpoint("copy").add_metrics(a=1)
