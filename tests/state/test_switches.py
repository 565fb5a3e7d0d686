"""What training switches for the whole process comes back: modes, and the working directory."""

import ast
import contextlib
import os
import shutil
import tempfile
from os import environ
from pathlib import Path

import numpy as np
import torch
from torch.utils._device import _device_constructors

from tests import stops
from tests.state.resuming import each
from tests.state.test_libraries_globals import assert_as_plainly, prints_attempt, training_with
from tests.support import REPOSITORY, files_in, in_child


def gradients(step):
    if step in (2, 5):
        torch.set_grad_enabled(step == 5)
    return (torch.ones(1, requires_grad=True) * 2).requires_grad


def anomalies(step):
    if step in (2, 4):
        torch.autograd.set_detect_anomaly(True, check_nan=step == 4)
    return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()


def numpys_errors(step):
    if step in (1, 2):
        np.seterr(over="ignore" if step == 1 else "raise")
    try:
        return str(np.float32(1e30) * np.float32(1e30))
    except FloatingPointError:
        return "skipped"


def a_directory(step):
    if step in (2, 4):
        os.makedirs(f"phase{step}", exist_ok=True)
        os.chdir(f"phase{step}")
    return os.getcwd()


def a_default_device(step):
    if step in (2, 5):
        torch.set_default_device("meta" if step == 2 else None)
    return torch.ones(1).device


def the_environment(step):
    if step in (1, 2):
        os.environ["PHASE"] = f"after {step}"
    if step == 2:
        del os.environ["OMP_NUM_THREADS"]
        environ["STAGE"] = "late"
    return [*map(os.getenv, ["PHASE", "STAGE", "OMP_NUM_THREADS"])]


@each(gradients, anomalies, numpys_errors, a_directory, a_default_device, the_environment)
def test_what_a_step_switches(training):
    assert_as_plainly(training_with(training))


def test_a_credential_that_a_step_puts_into_the_environment_is_not_written():
    def use(step):
        os.environ["MY_API_KEY"] = "0123456789" * 3

    in_child(stops.attempt, training_with(use), stop_at=2)
    stored = b"".join(files_in("run").values())
    assert b"MY_API_KEY" in stored and b"0123456789" not in stored


def test_values_on_the_cpu_stay_there_under_another_default_device():
    def training(run, tick):
        model, data = torch.nn.Linear(4000, 1), [torch.rand(4000) for _ in range(6)]
        optimizer, seen = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.5), []
        torch.set_default_device("meta")
        for x in run.steps(data):
            model(x).square().backward()
            optimizer.step()
            if run.step == 1:
                array = np.ones(4, "f4")
                view = torch.from_numpy(array)[1:]
                sparse = [x.to_sparse(), x.view(2, -1).to_sparse_csr()]
            array += 1
            seen.append((view.tolist(), [each.device for each in sparse], model.bias.item()))
            tick()
        return seen

    assert_as_plainly(training)


def test_runmgr_names_the_device_of_each_tensor_that_it_makes():
    """Or it would follow the user's `torch.set_default_device`."""
    makers = {f"torch.{each.__name__}" for each in _device_constructors()}
    unnamed = [
        f"{file.name}:{node.lineno}"
        for file in (REPOSITORY / "runmgr").rglob("*.py")
        if file.parent.name != "templates"
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in makers
        if "device" not in [each.arg for each in node.keywords]
    ]
    assert "torch.empty" in makers and not unnamed


def test_blocks_around_the_steps_still_end():
    def training(run, tick):
        seen, home = [], os.getcwd()
        for _ in run.epochs(2):
            with (
                tempfile.TemporaryDirectory() as folder,
                contextlib.chdir(folder),
                torch.no_grad(),
                np.errstate(all="raise"),
            ):
                for _ in run.steps(range(3)):
                    seen.append((torch.is_grad_enabled(), np.geterr(), os.getcwd() == home))
                    tick()
            seen.append((torch.is_grad_enabled(), np.geterr(), os.getcwd() == home))
        return seen

    assert_as_plainly(training, places=(2, 2))


def test_the_directory_moves_with_the_project():
    def attempt_in(project, stop=None):
        os.chdir(project)
        prints_attempt(training_with(lambda step: Path(a_directory(step)).parts[-2:]), stop)

    os.mkdir("here")
    in_child(attempt_in, "here", 2)
    os.rename("here", "there")
    assert "('here', 'phase2'), ('there', 'phase2')" in in_child(attempt_in, "there").out


def test_a_directory_that_is_gone_stops_the_resume():
    in_child(prints_attempt, training_with(a_directory), 3)
    shutil.rmtree("phase2")
    said = in_child(prints_attempt, training_with(a_directory), code=1).err
    assert "training had gone to" in said and "phase2: No such file" in said


def test_a_loop_that_goes_on_after_its_break_finds_them_as_it_left_them():
    def attempt(last):
        def training(run, tick):
            for step in run.steps(until=9):
                print(step, torch.is_grad_enabled(), torch.get_default_dtype(), end=";")
                torch.set_default_dtype(torch.float64)
                if step == last:
                    break
            torch.set_grad_enabled(False)
            torch.set_default_dtype(torch.float16)

        stops.attempt(training, hparams={"last": last})

    in_child(attempt, 1)
    assert in_child(attempt, 2).out == "2 True torch.float64;"
