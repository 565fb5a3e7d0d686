import math
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from runmgr import Run, Solver
from tests.support import REPOSITORY, cli, files_in, refused, write


class Fitting(Solver):
    """The gradient of its one weight is whatever the hparams say."""

    def load_data(self):
        self.data, self.seen = list(self.hparams.gradients), []

    def set_model(self):
        self.model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.model.weight)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.criterion = torch.nn.MSELoss()
        if self.hparams.get("scaled"):
            self.scaler = torch.amp.GradScaler("cpu", init_scale=8)

    def exec(self):
        for gradient in self.steps(self.data):
            norm = self.backward(self.model.weight.sum() * gradient)
            self.seen.append((norm, self.model.weight.item()))
        self.log(one=1, group={"a": 2, "b": 3}, words="text", picture=torch.rand(3, 4, 4))


def solve(**hparams):
    with Run("run", hparams) as run:
        (solver := Fitting(run)).solve()
    return solver


@pytest.mark.parametrize("scaled", [False, True])
def test_backward_clips_and_skips_what_is_not_finite(scaled):
    solver = solve(gradients=[1, math.nan, math.inf, 10], grad_clip=2, scaled=scaled)
    norms, weights = zip(*solver.seen, strict=True)
    assert norms == pytest.approx([1, math.nan, math.inf, 10], nan_ok=True)
    assert weights == pytest.approx([-1, -1, -1, -3])
    assert not scaled or solver.run.latest().load("scaler")["scale"] == 2


def test_each_kind_of_value_and_the_timings_are_logged():
    solver = solve(gradients=[1, 2])
    assert solver.run.metrics() == [{"step": 2, "one": 1, "group/a": 2, "group/b": 3}]
    tags = EventAccumulator("run/tensorboard").Reload().Tags()
    assert {"time/data", "time/forward", "time/backward"} <= set(tags["scalars"])
    assert tags["images"] == ["picture"]
    assert "words/text_summary" in tags["tensors"]
    assert min(solver.seconds.values()) > 0


def test_test_mode_takes_the_best_or_a_named_checkpoint_and_changes_nothing():
    write(
        "experiments/counting.yaml",
        "runmgr: {entry: 'counting.py:Counting', best_metric: score, best_mode: min}",
    )
    write(
        "experiments/counting.py",
        """
        import torch, runmgr

        class Counting(runmgr.Solver):
            def load_data(self):
                pass

            def set_model(self):
                self.model = torch.nn.Linear(1, 1)

            def exec(self):
                if self.mode == "test":
                    return self.run.save(bias=self.model.bias, training=self.model.training)
                for step in self.run.steps(until=3):
                    torch.nn.init.constant_(self.model.bias, step)
                    self.run.save(score=abs(step - 2))
        """,
    )
    assert "no checkpoint to test" in refused("launch", "counting", "--test")
    cli("launch", "counting")
    before = files_in("runs")
    assert cli("launch", "counting", "--test").out == "bias = 2\ntraining = False\n"
    assert "bias = 3" in cli("launch", "counting", "--test", "--checkpoint=3").out
    assert files_in("runs") == before


def test_the_example_keeps_its_vocabularies_in_the_checkpoint():
    command = "launch", REPOSITORY / "experiments/numerals.yaml", "epochs=2", "--name=run"
    cli(*command)
    assert Run(Path("runs/run")).best().load("vocab")["target"] == list(".CDILMVX")
    assert float(cli(*command, "--test").out.split()[-1]) > 0.5
