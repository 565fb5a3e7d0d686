import gc
import json
import math
import os
import pty
import signal
import sys
import time
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_accumulator import (
    EventAccumulator as ServersAccumulator,
)

from runmgr import Run, RunWarning
from runmgr.logs import progress
from tests.support import curve, in_child, write


def log_until(kill_at):
    with Run("run", {"lr": 0.1, "runmgr": {"save_every": 100}}) as run:
        run.restore(state={})
        for step in run.steps(until=160):
            run.log(loss=step + (kill_at or 0) / 1000)
            if kill_at:
                run.tensorboard.add_scalars("only", {"killed": 1})
            if step == kill_at:
                run.metrics()
                os.kill(os.getpid(), signal.SIGKILL)


def test_two_resumes_leave_one_value_per_step_in_every_reader():
    in_child(log_until, 150, code=-9)
    watching = ServersAccumulator("run/tensorboard", tensor_size_guidance={"scalars": 0})
    watching.Reload()
    assert len(watching.Tensors("loss")) == 150
    in_child(log_until, 140, code=-9)
    in_child(log_until, None)

    steps = list(range(1, 161))
    assert [row["step"] for row in Run("run").metrics()] == steps
    assert [step for step, _ in curve("run", "loss")] == steps
    assert [step for step, _ in curve("run", "only/killed")] == steps[:100]
    assert [
        point.step for point in EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    ] == steps
    assert "hparams" in watching.ActivePlugins()


def test_numbers_of_every_kind_are_logged_as_they_were_at_the_call():
    with Run("run") as run:
        weight = torch.ones(1, requires_grad=True)
        loss = weight * 2
        alive = weakref.ref(loss)
        run.log({"train/loss": loss, "w": weight}, n=np.int64(3), nan=math.nan, inf=-math.inf)
        weight.data += 1
        del loss
        gc.collect()
        assert alive() is None
    (row,) = run.metrics()
    assert math.isnan(row.pop("nan"))
    assert row == {"step": 0, "train/loss": 2.0, "w": 1.0, "n": 3, "inf": -math.inf}
    assert curve("run", "inf") == [(0, -math.inf)]


def test_a_half_written_last_line_is_ignored_and_a_bad_one_is_named():
    write("run/metrics.jsonl", '{"step": 1, "a": 1}\noops\n{"step": 2, "a": 2}\n{"step": 3, "a"')
    with pytest.warns(RunWarning, match=r"metrics\.jsonl:2"):
        assert [row["a"] for row in Run("run").metrics()] == [1, 2]


@pytest.mark.filterwarnings("ignore::runmgr.RunWarning")
@settings(max_examples=200)
@given(
    st.lists(
        st.binary(max_size=9)
        | st.just(b"[" * 5000)
        | st.dictionaries(
            st.sampled_from(["step", "a"]),
            st.none() | st.integers() | st.floats() | st.lists(st.none()),
        ).map(lambda row: json.dumps(row).encode())
    )
)
def test_any_metrics_file_gives_rows_of_numbers(lines):
    write("run/metrics.jsonl", "").write_bytes(b"\n".join(lines))
    for row in Run("run").metrics():
        assert type(row["step"]) is int
        assert all(isinstance(value, int | float) for value in row.values())


def slow_steps():
    progress._FIRST_LINE_SECONDS = 0.7
    with Run("run") as run:
        run.restore(state={})
        for _ in run.steps(until=12):
            run.log(loss=0.5)
            time.sleep(0.1)
        print("the end")


def test_a_log_file_gets_plain_lines():
    result = in_child(slow_steps)
    assert "left  loss=0.5\n" in result.err
    assert "\x1b" not in result.err
    assert "loss=0.5\nthe end\n" in (Run("run").path / "logs/output.log").read_text()


def test_a_notice_does_not_continue_the_line_of_a_progress_bar():
    def training():
        with Run("run") as run:
            for _ in run.steps(until=2):
                print("\r 50%", end="", file=sys.stderr)
                run.stop()

    assert " 50%\nrunmgr: stopped" in in_child(training, code=75).err


def test_a_terminal_gets_a_bar():
    screen, terminal = pty.openpty()

    def on_terminal():
        sys.stderr = open(terminal, "w", encoding="utf-8")  # noqa: SIM115
        slow_steps()

    in_child(on_terminal, env={"TERM": "xterm", "COLUMNS": "80"})
    drawn = os.read(screen, 1 << 16).decode(errors="replace")
    os.close(screen), os.close(terminal)
    assert all(part in drawn for part in ("\r\x1b[K━", "/12  epoch 0", "/s", "left", "loss=0.5"))
