"""What training assigns in a library comes back, though libraries are not looked into."""

import builtins
import functools
import logging
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from tests import stops
from tests.adopting.beside_python import assert_same_bits, lay_out
from tests.state.resuming import each, plainly
from tests.support import in_child, out_of_sight


def a_function(step):
    if step == 2:
        F.relu = F.silu
    return nn.ReLU()(-torch.ones(1)).item()


def a_closure_over_the_original(step):
    if step in (2, 4):
        original = F.dropout
        F.dropout = lambda x, p, *rest: original(x, p / step, *rest)
    return nn.Dropout(0.8)(torch.ones(20)).tolist()


def an_alias(step):
    functions = torch.nn
    functions = functions.functional
    if step == 2:
        functions.relu = F.silu
    return nn.ReLU()(-torch.ones(1)).item()


def local_imports(step):
    import torch.nn.functional as functions
    import torch.nn.init
    from torch.nn import Sigmoid, Tanh

    def patch():
        Tanh.forward = Sigmoid.forward

    if step == 2:
        functions.relu, torch.nn.init.mine = F.silu, 5
        patch()
    return nn.Tanh()(nn.ReLU()(-torch.ones(1))).item(), hasattr(nn.init, "mine")


def calls(step):
    if step == 2:
        setattr(torch.nn.functional, "relu", F.silu)  # noqa: B010
        delattr(F, "mish")
    return nn.ReLU()(-torch.ones(1)).item(), hasattr(F, "mish")


def a_partial(step):
    if step == 2:
        F.softplus = functools.partial(F.softplus, beta=3.0)
    return F.softplus(torch.ones(1)).item()


def a_method(step):
    if step == 2:
        nn.Tanh.forward = lambda self, x: 3 * x
    return nn.Tanh()(torch.ones(1)).item()


def a_method_for_a_moment(step):
    original = torch.Tensor.sum  # It is inherited, until it is assigned.
    torch.Tensor.sum = torch.Tensor.mean
    try:
        return torch.arange(step + 0.0).sum().item()
    finally:
        torch.Tensor.sum = original


def a_new_attribute_of_a_class(step):
    if step == 1:
        nn.Linear.calls = []
    nn.Linear.calls.append(step)
    return list(nn.Linear.calls)


def a_deleted_attribute(step):
    if step == 2:
        del F.mish
    return hasattr(F, "mish")


def a_builtin(step):
    builtins.total = getattr(builtins, "total", 0) + step
    return builtins.total


def a_count(step):
    np.lib.format.ARRAY_ALIGN += 64
    return np.lib.format.ARRAY_ALIGN


def an_item(step):
    if step == 2:
        np.sctypeDict["mine"] = np.int8
    return "mine" in np.sctypeDict


def settings_that_a_backend_computes(step):
    backends = torch.backends
    if step == 2:
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.quantized.engine = "qnnpack"
        torch.backends.mha.set_fastpath_enabled(False)
    return (
        backends.cuda.matmul.allow_tf32,
        backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        backends.quantized.engine,
        backends.mha.get_fastpath_enabled(),
        torch.get_float32_matmul_precision(),
    )


def training_with(use):
    def training(run, tick):
        seen = []
        for _ in run.epochs(2):
            for _ in run.steps(range(3)):
                seen.append(use(run.step))
                tick()
        return seen

    return training


def prints_plainly(training):
    print(repr(plainly(training)[0]), end="")


def prints_attempt(training, stop=None):
    """Each has a process of its own, or it would find the library as the last one left it."""
    kept = out_of_sight()
    outcome = stops.attempt(
        lambda run, tick: setattr(kept, "result", training(run, tick)), stop_at=stop
    )
    assert not outcome.said, outcome.said
    print(repr(getattr(kept, "result", outcome.result)), end="")


def assert_as_plainly(training, places=(3, 2)):
    expected = in_child(prints_plainly, training).out
    assert [in_child(prints_attempt, training, stop).out for stop in places] == ["None"] * 2
    assert in_child(prints_attempt, training).out == expected


@each(
    a_function,
    a_closure_over_the_original,
    an_alias,
    local_imports,
    calls,
    a_partial,
    a_method,
    a_method_for_a_moment,
    a_new_attribute_of_a_class,
    a_deleted_attribute,
    a_builtin,
    a_count,
    an_item,
    settings_that_a_backend_computes,
)
def test_what_a_step_assigns(training):
    assert_as_plainly(training_with(training))


@pytest.mark.parametrize(
    "make",
    [lambda: logging.getLogger("mine"), lambda: SummaryWriter("board"), lambda: tqdm(disable=True)],
    ids=["a logger", "a writer", "a bar"],
)
def test_what_a_step_gives_to_a_logger_or_the_like(make):
    def training(run, tick):
        held = make()
        held.losses = []

        def use(step):
            held.global_step = getattr(held, "global_step", 0) + 1
            held.losses.append(step)
            return held.global_step, sum(held.losses)

        return training_with(use)(run, tick)

    assert_as_plainly(training)


def test_the_state_of_a_patch_that_only_the_library_holds():
    def patch():
        original, calls = F.relu, []
        F.relu = lambda x, inplace=False: original(x) + (calls.append(0) or len(calls))

    def training(run, tick):
        patch()
        return training_with(lambda step: nn.ReLU()(torch.ones(1)).item())(run, tick)

    assert_as_plainly(training)


def test_a_patch_that_each_epoch_puts_around_the_last():
    def patch(epoch):
        original = F.relu
        F.relu = lambda x, inplace=False: 2 * original(x) + epoch

    def training(run, tick):
        seen = []
        for epoch in run.epochs(3):
            patch(epoch)
            for _ in run.steps(range(2)):
                seen.append(nn.ReLU()(torch.ones(1)).item())
                tick()
        return seen

    assert_as_plainly(training)


def test_what_belongs_to_the_process_is_left():
    def use(step):
        sys.last_step, warnings.last_step = getattr(sys, "last_step", step), step
        return sys.last_step

    in_child(prints_attempt, training_with(use), 3)
    assert in_child(prints_attempt, training_with(use)).out == "[1, 1, 1, 4, 4, 4]"


def test_a_patch_of_what_runmgr_wraps_too():
    lay_out("""
        import builtins, functools
        import torch.nn.functional as F

        def quietly(fold):
            plain_print, plain_save = builtins.print, torch.save
            builtins.print = lambda *words: plain_print(fold, *words)
            torch.save = lambda value, path: plain_save(value, f"{fold}{path}")

        seed()
        torch.load = functools.partial(torch.load, weights_only=True)
        relu, models, opener = F.relu, [], None
        for fold in range(2):
            quietly(fold)
            model = nn.Sequential(network(), nn.ReLU())
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for x, y in DataLoader(Noisy(), 2):
                (loss := (model(x) - y).square().mean()).backward()
                optimizer.step()
                print(loss.item())
                if fold == 0:
                    F.relu, opener = lambda x, inplace=False: relu(x) + 0.1 * x, open
                tick()
            torch.save(model.state_dict(), "model.pt")
            models.append(model)
        opener("end", "w").close()
        finish(*models)
    """)
    assert_same_bits(stops=("SIGTERM 10", "SIGKILL 4"), imported=("torch", "torch._dynamo"))
    assert "01model.pt" in Path("ours/runs/job/outputs.jsonl").read_text()
