"""A run is finished only if its loops ran to their end, or the user ended them."""

import contextlib
import shutil
import signal
import sys
from pathlib import Path

import pytest

from runmgr import CheckpointError, Run, RunWarning, Stopped
from tests.stops import Crash, assert_exact, attempt, attempts, learn, parts, resumed
from tests.support import cli, in_child, write


def steps_saved(path="run"):
    return [each.step for each in Run(path).checkpoints()]


def saves_in_finally(run, tick):
    loader, model, optimizer = parts()
    run.restore(model=model, optimizer=optimizer)
    try:
        for _ in run.epochs(2):
            for x, y in run.steps(loader):
                (model(x) - y).square().mean().backward()
                tick()
                optimizer.step()
                optimizer.zero_grad()
        model[0].weight.data /= 2
        tick()
        for batch in run.steps(loader, until=10):
            learn(model, optimizer, batch)
            tick()
    finally:
        run.save()
    return model


@pytest.mark.parametrize(("how", "ending"), [(signal.SIGTERM, "stopped"), (Crash, "failed")])
def test_a_save_in_finally_neither_finishes_the_run_nor_stores_half_a_step(how, ending):
    attempt(saves_in_finally, stop_at=3, how=how, save_every=2)
    assert steps_saved() == ([2, 3] if ending == "stopped" else [2])
    assert attempts()[-1].ending == ending


def test_a_save_in_finally_resumes_exactly_also_from_between_two_loops():
    unbroken = attempt(saves_in_finally, "unbroken")
    assert resumed(saves_in_finally, 9, Crash)[:2] == (unbroken.result, "")
    assert resumed(saves_in_finally, 5, path="other")[:2] == (unbroken.result, "")


def catching(after):
    def training(run, tick):
        run.restore(state={})
        with contextlib.suppress(Crash):
            for _ in run.steps(until=9):
                tick()
        after(run)

    return training


def test_an_exception_that_the_code_swallows_does_not_finish_the_run():
    outcome = attempt(catching(lambda run: None), stop_at=5, how=Crash, save_every=2)
    assert "An exception ended the loop in step 5" in outcome.said
    assert (steps_saved(), attempts()[-1].ending) == ([2, 4], "failed")
    assert attempt(catching(lambda run: None)).ticks == 5


def test_a_save_after_a_swallowed_exception_is_kept_and_its_resume_says_so():
    attempt(catching(Run.save), stop_at=5, how=Crash)
    assert (steps_saved(), attempts()[-1].ending) == ([5], "failed")
    again = attempt(catching(Run.save))
    assert (again.ticks, "saved after an exception" in again.said) == (0, True)
    assert attempt(catching(Run.save), on_inexact="warn").ticks == 4


def test_an_exception_followed_by_finish_is_the_users_way_to_end():
    assert attempt(catching(Run.finish), stop_at=5, how=Crash).said == ""
    assert (steps_saved(), attempts()[-1].ending) == ([5], "finished")
    assert attempt(catching(Run.finish)).ticks == 0


@pytest.mark.parametrize("when", ["before", "in", "between"])
def test_exit_0_from_a_librarys_sigterm_handler_is_a_stop(when):
    def train():
        with Run("run") as run:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            run.restore(state={})
            for moment, until in (("before", 1), ("between", 2)):
                when == moment and signal.raise_signal(signal.SIGTERM)
                for _ in run.steps(until=until):
                    when == "in" and signal.raise_signal(signal.SIGTERM)

    in_child(train, code=75)
    assert (attempts()[-1].ending, attempts()[-1].cause) == ("stopped", "signal")


def test_a_break_on_the_users_own_sigterm_flag_is_a_stop_and_carries_on():
    def train(stop_at):
        with Run("run") as run:
            asked = []
            signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
            run.restore(state={})
            for step in run.steps(until=5):
                print(step)
                step == stop_at and signal.raise_signal(signal.SIGTERM)
                if asked:
                    break

    in_child(train, 2, code=75)
    assert attempts()[-1].ending == "stopped"
    assert in_child(train, None).out.split() == ["3", "4", "5"]


@pytest.mark.parametrize(("at", "ending"), [(2, "failed"), (None, "finished")])
def test_exit_0_finishes_the_run_only_after_its_loops(at, ending):
    with pytest.raises(SystemExit), Run("run") as run:
        run.restore(state={})
        for step in run.steps(until=3):
            step == at and sys.exit(0)
        sys.exit(0)
    assert attempts()[-1].ending == ending


def test_a_signal_after_the_last_loop_finishes_the_run_and_still_ends_the_process():
    with pytest.raises(Stopped), Run("run") as run:
        run.restore(state={})
        for _ in run.steps(until=2):
            pass
        signal.raise_signal(signal.SIGTERM)
        run.log(test=1)
    assert (attempts()[-1].ending, run.metrics()) == ("finished", [{"step": 2, "test": 1}])


def test_a_stop_inside_a_nested_run_saves_both_and_resumes_exactly():
    def training(run, tick):
        loader, model, optimizer = parts()
        run.restore(model=model, optimizer=optimizer)
        for batch in run.steps(loader, until=4):
            learn(model, optimizer, batch)
            if run.step == 2:
                with Run(run.path / "probe") as probe:
                    its_loader, head, its_optimizer = parts()
                    probe.restore(head=head, optimizer=its_optimizer)
                    for its_batch in probe.steps(its_loader, until=3):
                        learn(head, its_optimizer, its_batch)
                        tick()
        return model

    assert attempt(training, stop_at=1).result is None
    assert (steps_saved(), steps_saved("run/probe")) == ([2], [1, 3])
    assert attempts()[-1].cause == "signal"
    assert attempt(training)[:2] == attempt(training, "unbroken")[:2]


def test_two_runs_that_step_together_stop_at_the_same_step():
    def training(run, tick):
        loader, model, optimizer = parts()
        run.restore(model=model, optimizer=optimizer)
        with Run(run.path / "twin", {"runmgr": dict(run.hparams.runmgr)}) as twin:
            _, other, its_optimizer = parts()
            twin.restore(model=other, optimizer=its_optimizer)
            for batch, _ in zip(run.steps(loader, until=6), twin.steps(until=6), strict=True):
                learn(model, optimizer, batch), learn(other, its_optimizer, batch)
                tick()
        return model, other

    assert_exact(training, places=2)


def test_a_stop_that_has_to_wait_says_for_what():
    write(
        "slow.py",
        """
        import signal, time, runmgr.attempt.signals
        runmgr.attempt.signals.PATIENCE = 0.05
        with runmgr.Run("run") as run:
            run.restore(state={})
            for _ in run.steps(until=3):
                signal.raise_signal(signal.SIGTERM)
                time.sleep(1)
        """,
    )
    said = in_child(exec, compile(Path("slow.py").read_text(), "slow.py", "exec"), {}, code=75).err
    assert said.count("got SIGTERM; waiting for step 1 to end") == 1
    assert "(now at slow.py:8)" in said


def test_launch_does_not_go_on_to_the_next_run_after_a_stop_that_the_code_caught():
    write("experiments/tiny.yaml", "")
    write(
        "experiments/tiny.py",
        """
        import signal
        def main(run):
            run.restore(state={})
            try:
                for _ in run.steps(until=3):
                    signal.raise_signal(signal.SIGTERM)
            except SystemExit:
                pass
        """,
    )
    out = cli("launch", "tiny", "--sweep", "seed=0,1", code=75).out
    assert (out.count("new run"), "finished" in out) == (1, False)


def logs_steps(run, tick):
    run.restore(state={})
    for step in run.steps(until=6):
        run.log(loss=step)
        tick()


@pytest.mark.parametrize("how", [signal.SIGTERM, Crash])
def test_a_run_whose_checkpoints_have_vanished_does_not_train_and_keeps_its_metrics(how):
    attempt(logs_steps, stop_at=4, how=how, save_every=2)
    shutil.rmtree("run/checkpoints")
    for _ in range(2):
        with (
            pytest.warns(RunWarning, match="they are gone"),
            pytest.raises(CheckpointError, match="To start over, move or delete"),
            Run("run") as run,
        ):
            logs_steps(run, None)
        assert len(run.metrics()) == 4
    shutil.rmtree("run")
    assert attempt(logs_steps).ticks == 6


def test_a_run_that_never_saved_starts_again_without_a_word():
    attempt(logs_steps, stop_at=4, how=Crash)
    assert attempt(logs_steps)[1:] == ("", 6)


def test_step_and_epoch_are_right_before_restore():
    def training(run, tick):
        counts.append((run.step, run.epoch))
        run.restore(state={})
        for _ in run.epochs(3):
            for _ in run.steps("ab"):
                tick()

    counts = []
    resumed(training, 3)
    assert counts == [(0, 0), (3, 1)]
