"""A wrapped model that training copies, as the best so far or as an average, comes back."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel

from tests.adopting.beside_python import ON_TWO_RANKS, assert_same_bits, lay_out
from tests.state.test_libraries_globals import assert_as_plainly, prints_attempt
from tests.stops import learn, parts
from tests.support import in_child

X = torch.arange(6.0).view(2, 3)


def compiled(model, **options):
    return torch.compile(model, **{"backend": "eager"} | options)


def ddp(model, **options):
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return nn.parallel.DistributedDataParallel(model, **options)


WRAPPERS = {
    "parallel": nn.DataParallel,
    "compiled": compiled,
    "distributed": ddp,
    "both": lambda model: compiled(ddp(model)),
}


def the_best(held, model):
    return held or [copy.deepcopy(model)]


def each_epochs(held, model):
    return [*held, copy.deepcopy(model).eval().requires_grad_(False)]


def an_average(held, model):
    (held := held or [AveragedModel(model)])[0].update_parameters(model)
    return held


def training_with(wrap, keep):
    def training(run, tick):
        loader, model, optimizer = parts(6)
        model, other = wrap(model), wrap(nn.Linear(3, 1))
        held, newest, seen = [], other, []
        for _ in run.epochs(4):
            for batch in run.steps(loader):
                learn(model, optimizer, batch)
                with torch.no_grad():
                    seen += [each(X).tolist() for each in (*held, newest, other)]
                tick()
            held, newest = keep(held, model), copy.deepcopy(model)
        return seen, [list(each.state_dict()) for each in held]

    return training


@pytest.mark.parametrize("keep", [the_best, each_epochs, an_average])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_copy_comes_back(wrap, keep):
    assert_as_plainly(training_with(wrap, keep))


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_copy_that_is_trained_on(wrap):
    def training(run, tick):
        loader, model, optimizer = parts(6)
        model = wrap(model)
        for _ in run.epochs(4):
            for batch in run.steps(loader):
                learn(model, optimizer, batch)
                tick()
            model = copy.deepcopy(model)
            optimizer = torch.optim.Adam(model.parameters())
        return model(X).tolist()

    assert_as_plainly(training)


@pytest.mark.parametrize(
    ("wrap", "late", "cause"),
    [
        (nn.DataParallel, lambda m: nn.DataParallel(nn.Linear(3, 1)), "none like it"),
        (ddp, lambda m: ddp(copy.deepcopy(m), find_unused_parameters=True), "none like it"),
        (ddp, ddp, "also held elsewhere"),
    ],
)
def test_one_that_is_no_copy_stops_the_resume(wrap, late, cause):
    def training(run, tick):
        model, made = parts()[1], None
        wrapped = wrap(model)
        for _ in run.steps(until=4):
            made = made if run.step > 1 else late(model)
            tick()
        return wrapped(X), made(X)

    in_child(prints_attempt, training, 2)
    assert cause in in_child(prints_attempt, training, code=1).err


@pytest.mark.parametrize(
    ("first", "when", "kept"),
    [
        ("None", "(epoch, rank) == (0, 0)", "model"),
        ("None", "(epoch, rank) == (0, 0)", "model.module"),
        ("None", "epoch == rank", "model"),
        ("copy.deepcopy(model)", "epoch == rank", "model"),
    ],
)
def test_each_rank_keeps_its_own_best_model(first, when, kept):
    lay_out(f"""
        import copy
        import torch.distributed as dist
        serve_on_loopback()
        dist.init_process_group("gloo")
        seed()
        model, rank = nn.parallel.DistributedDataParallel(network()), dist.get_rank()
        optimizer, data, best = torch.optim.Adam(model.parameters()), Noisy(), {first}
        for epoch in range(3):
            for x, y in DataLoader(data, 2, sampler=DistributedSampler(data)):
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()
                tick()
            if {when} and best is None:
                best = copy.deepcopy({kept})
            elif {when}:
                best.load_state_dict(model.state_dict())
        sums = torch.zeros(2)
        sums[rank] = sum(each.sum().item() for each in best.parameters()) if best else 0
        dist.all_reduce(sums)
        finish(model, [sums])
    """)
    assert_same_bits(stops=("SIGTERM 10",), options=["--nproc=2"], launcher=ON_TWO_RANKS)
