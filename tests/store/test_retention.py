import math
import signal
from datetime import UTC, datetime

from hypothesis import given
from hypothesis import strategies as st

from runmgr import Run
from runmgr.config.settings import Interval, Settings
from runmgr.store.manifest import Manifest
from runmgr.store.retention import survivors
from tests.support import Child, expect, in_child


def manifests(scores):
    return [
        Manifest(
            "",
            "",
            10 * i,
            0,
            datetime.fromtimestamp(600 * i, UTC),
            {} if s is None else {"m": s},
            {},
            {},
            "",
        )
        for i, s in enumerate(scores, 1)
    ]


def kept(scores, **settings):
    return sorted(survivors(manifests(scores), Settings(**settings)))


def test_whatever_any_rule_keeps_is_kept():
    scores = [math.nan, 1, None, 5, 1, 3, 4]
    assert kept(scores) == [4, 5, 6]
    assert kept(scores, keep_last=None) == list(range(7))
    assert kept(scores, keep_last=1, best_metric="m") == [1, 6]
    assert kept(scores, keep_last=1, best_metric="m", best_mode="max", keep_best=2) == [3, 6]
    assert kept(scores, keep_last=1, keep_every=Interval(steps=25)) == [2, 4, 6]
    assert kept(scores, keep_last=1, keep_every=Interval(seconds=1800)) == [2, 5, 6]


@given(
    st.lists(st.none() | st.floats() | st.integers(0, 3), min_size=1, max_size=20),
    st.builds(
        Settings,
        keep_last=st.integers(1, 3),
        keep_best=st.integers(0, 3),
        best_metric=st.just("m"),
        best_mode=st.sampled_from(["min", "max"]),
        keep_every=st.none() | st.builds(Interval, st.integers(1, 60), st.just(0.0)),
    ),
)
def test_pruning_after_each_save_equals_pruning_once_and_keeps_the_latest(scores, settings):
    everything, left = manifests(scores), []
    for each in everything:
        left.append(each)
        left = [left[index] for index in sorted(survivors(left, settings))]
        assert left[-1] is each
    assert [each.step for each in left] == [
        everything[i].step for i in sorted(survivors(everything, settings))
    ]


def worsening(path, epochs=8, kill_at=None):
    with Run(path, {"runmgr": {"best_metric": "val", "best_mode": "min", "keep_last": 2}}) as run:
        run.restore(state={})
        for epoch in run.epochs(epochs):
            list(run.steps("a"))
            if epoch == kill_at:
                signal.raise_signal(signal.SIGKILL)
            run.save(val=epoch, wait=True)


def test_restarts_leave_the_same_survivors_when_the_best_is_the_oldest():
    for epoch in (2, 4, 7):
        in_child(worsening, "run", kill_at=epoch, code=-9)
    in_child(worsening, "run")
    run = Run("run")
    assert [each.step for each in run.checkpoints()] == [1, 7, 8]
    assert (run.best().step, run.best(mode="max").step, run.best("absent")) == (1, 8, None)


def test_listing_is_safe_beside_a_writer_that_prunes():
    writer, seen = Child(worsening, "run", epochs=150), [0]
    while writer.is_alive:
        seen.append(latest.step if (latest := Run("run").latest()) else 0)
    expect(writer.wait())
    assert seen == sorted(seen)
    assert len(set(seen)) > 10
