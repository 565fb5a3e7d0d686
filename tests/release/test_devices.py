"""Devices other than the CPU. The tests for a GPU and for XLA have never run on one.

Each test for a GPU also runs on the CPU, with stand-ins for CUDA graphs and cuDNN's dropout.
`scripts/gpu-check` runs those for a GPU. For XLA, set XLA_PYTHON to the Python of an environment
that has runmgr and torch_xla.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from runmgr import Run
from runmgr.objects.compare import fingerprint
from runmgr.store.paths import RunFolder
from runmgr.store.record import read_record
from tests import on_accelerator
from tests.support import (
    REPOSITORY,
    Result,
    cli,
    expect,
    has_warned,
    in_child,
    on_ranks,
    outcome,
    write,
)


def environment(**more):
    """As it was before the tests hid every GPU."""
    paths = filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")])
    found = os.environ | {"PYTHONPATH": os.pathsep.join(paths), **more}
    found["CUDA_VISIBLE_DEVICES"] = found["TEST_VISIBLE_DEVICES"]
    if found["CUDA_VISIBLE_DEVICES"] == "all":
        del found["CUDA_VISIBLE_DEVICES"]
    return found


def in_new_python(*arguments, python=sys.executable, **variables):
    command, env = [python, *arguments], environment(**variables)
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=180)
    return Result(done.returncode, done.stdout, done.stderr)


@functools.cache
def count_gpus():
    probe = "import torch; torch.ones(1).cuda(); print(torch.cuda.device_count())"
    return int(in_new_python("-c", probe).out or 0) if torch.version.cuda else 0


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not count_gpus():
        pytest.skip("there is no GPU")
    return request.param


def train(device, training, *attempts, code=0, **options):
    """Each attempt is PATH:STOP_AT."""
    if device == "cpu":
        result = in_child(on_accelerator.main, device, training, *attempts, code=code)
    else:
        command = "-m", "tests.on_accelerator", device, training, *attempts
        result = expect(in_new_python(*command, **options), code)
    assert not has_warned(result.err), result.err
    return result


def found(path):
    return json.loads(Path(f"{path}.json").read_text())


def resumes_exactly(device, training, attempts=("run:4", "run:0")):
    train(device, training, "unbroken:0", *attempts)
    assert outcome("run") == outcome("unbroken")


def states_at(path, step):
    (checkpoint,) = (each for each in Run(path).checkpoints() if each.step == step)
    return [fingerprint(checkpoint.load(name)) for name in ("model", "optimizer")]


@pytest.mark.parametrize("training", ["mixed_precision", "fused", "third_partys_optimizer"])
def test_it_resumes_exactly_with_state_in_place_and_no_higher_peak(device, training):
    resumes_exactly(device, training)
    assert states_at("unbroken", 4) == states_at("run", 4)  # In the background, and waited for.
    assert found("run").get("places") == found("unbroken").get("places")
    if device == "cuda":
        assert found("run")["peak"] <= found("unbroken")["peak"] + (1 << 20)


def test_a_run_moves_to_the_cpu_and_back(device):
    for where, attempt in ((device, "run:3"), ("cpu", "run:5"), (device, "run:0")):
        train(where, "third_partys_optimizer", attempt)
    assert Run("run").step == 8
    assert all(tensor.is_cpu for tensor in Run("run").latest().load().values())


def test_an_rnn_with_dropout_is_changed_by_neither_saves_nor_resumes(device):
    resumes_exactly(device, "rnn_with_dropout", ["run:3", "run:5", "run:0", "rarely_saved:0"])
    assert outcome("rarely_saved") == outcome("unbroken")


@pytest.mark.parametrize("when", ["in_a_graph", "captured_first"])
@pytest.mark.parametrize("kind", ["adam", "sgd"])
def test_a_step_in_a_graph_resumes_exactly(device, kind, when):
    resumes_exactly(device, f"{kind}_{when}")
    assert states_at("unbroken", 4) == states_at("run", 4)
    assert not found("unbroken")["copies_late"]


def test_our_threads_keep_still_during_a_capture(device):
    train(device, "captures_while_saving", "run:0")
    assert found("run")["was_quiet"] == [True, True]
    assert [each.step for each in Run("run").checkpoints()] == [2, 4, 5]
    assert len(Run("run").metrics()) == 5


@pytest.mark.parametrize("training", ["skips_its_first_steps", "saves_first"])
def test_buffers_are_ready_and_pinned_although_the_optimizer_starts_late(device, training):
    # In `run`, the saves themselves come first.
    train(device, training, "rarely_saved:0", "run:0")
    for path in ("rarely_saved", "run"):
        assert found(path)["ready"] > 3  # The weights, and Adam's two moments.
        assert found(path)["pinned"] == [device == "cuda"] * 2


def test_an_index_out_of_range_is_recorded_with_its_traceback(device):
    train(device, "indexes_out_of_range", "run:0", code=1)
    attempt = read_record(RunFolder(Path("run"))).attempts[-1]
    assert (attempt.ending, attempt.last_step) == ("failed", 4)
    assert ("device-side assert" if device == "cuda" else "IndexError") in attempt.reason
    assert "in indexes_out_of_range" in Path("run/logs/output.log").read_text()


def test_an_experiment_can_hide_the_gpus_as_it_is_imported(device):
    source = """
        import os

        os.environ["CUDA_VISIBLE_DEVICES"] = ""

        def main(run):
            print("training on", run.device)
        """
    write("experiments/hides.py", source)
    write("experiments/hides.yaml", "seed: 0")
    if device == "cpu":
        result = cli("launch", "hides")
    else:
        result = expect(in_new_python("-m", "runmgr", "launch", "hides"))
    assert "training on cpu" in result.out


def test_fsdp2_with_cpu_offload_resumes_exactly_and_stays_offloaded(device):
    resumes_exactly(device, "offloaded")
    assert found("run")["places"] == ["cpu"]


def test_fsdp2_with_cpu_offload_resumes_exactly_on_two_ranks(device):
    if device == "cuda" and count_gpus() < 2:
        pytest.skip("there is only one GPU")

    def rank(path, stop_at):
        train(device, "offloaded", f"{path}:{stop_at}")

    for path, stop_at in (("unbroken", 0), ("run", 3), ("run", 0)):
        on_ranks(2, rank, path, stop_at)
    assert outcome("run") == outcome("unbroken")
    assert found("run")["places"] == ["cpu"]


def test_a_checksum_is_the_same_wherever_its_sums_are_computed(device):
    train(device, "checksums", "run:0")
    assert found("run")["is_as_on_the_cpu"]


@pytest.mark.parametrize("kind", ["lazy", "xla"])
@pytest.mark.slow
def test_a_device_that_computes_lazily_resumes_exactly(kind):
    if not (python := os.environ.get("XLA_PYTHON") if kind == "xla" else sys.executable):
        pytest.skip("XLA_PYTHON is not set")
    attempts = "unbroken:0", "run:3", "run:0"
    train(
        kind,
        "mixed_precision",
        *attempts,
        python=python,
        PJRT_DEVICE="CPU",
        TEST_VISIBLE_DEVICES="",
    )
    assert outcome("run") == outcome("unbroken")
    assert ["exp_avg", kind] in found("run")["places"]
