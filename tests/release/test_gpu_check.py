"""`scripts/gpu-check`, as far as it can be tried without a GPU."""

import subprocess
import sys

import pytest
import torch

from tests.support import REPOSITORY

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="it needs torch 2.11")


def gpu_check(*arguments, python=()):
    command = [sys.executable, *python, REPOSITORY / "scripts/gpu-check", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.stderr
    return done.returncode, done.stdout


def test_it_says_so_if_there_is_no_gpu():
    code, report = gpu_check()  # The tests hide any that there is.
    assert code == 2 and "There is no GPU" in report and torch.__version__ in report


def test_it_names_the_packages_that_are_missing():
    code, report = gpu_check(python=["-I", "-S"])
    assert code == 2 and "pip install torch numpy pyyaml" in report


def test_it_keeps_to_its_time_limit():
    code, report = gpu_check("--minutes", "0")
    assert code == 2 and "nothing was checked" in report


@pytest.mark.slow
def test_it_reports_the_tests_and_the_benchmark():
    code, report = gpu_check("--cpu", "-k", "out_of_range", "--gigabytes", "0.01")
    assert code == 0, report
    assert "1 of 1 passed" in report and "| torch.save |" in report
