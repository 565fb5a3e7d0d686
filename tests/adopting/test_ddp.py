"""DDP's buckets and hooks, beside the same script under plain `torchrun`."""

import pytest

from tests.adopting.beside_python import ON_TWO_RANKS, assert_same_bits, lay_out, record, runmgr

SCRIPT = """
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook as power

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.norm, self.first = nn.Linear(32, 1), nn.LayerNorm(32), nn.Linear(4, 32)
        self.middle = nn.Linear(32, 32)

    def forward(self, x):
        return self.last(self.middle(self.norm(self.first(x))).tanh())

def damped(state, bucket):
    state["calls"] += 1
    bucket.buffer().mul_(1 + 1 / state["calls"])
    return default_hooks.allreduce_hook(None, bucket)

serve_on_loopback()
dist.init_process_group("gloo")
seed()
data, weights = Noisy(), []
{folds}
    model = nn.parallel.DistributedDataParallel(Model(), {options})
    optimizer = torch.optim.Adam(model.parameters())
    {set_up}
    for epoch in range(3):
        for x, y in DataLoader(data, 2, sampler=DistributedSampler(data)):
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
            tick()
        {later}
    weights += model.state_dict().values()
finish(weights)
"""


def lay_out_with(options="", set_up="", later="", folds="if True:"):
    lay_out(SCRIPT.format(options=options, set_up=set_up, later=later, folds=folds))


def assert_same_on(ranks, *stops):
    launcher = *ON_TWO_RANKS[:-1], f"--nproc-per-node={ranks}"
    assert_same_bits(stops=stops, options=[f"--nproc={ranks}"], launcher=launcher)


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        {},
        {"options": "bucket_cap_mb=0.001, gradient_as_bucket_view=True", "folds": "for k in 0, 1:"},
        {"set_up": "model.module.last.bias.register_post_accumulate_grad_hook(lambda p: None)"},
        {"set_up": "model(torch.ones(2, 4)).sum().backward()"},
    ],
    ids=["as it comes", "small buckets and two folds", "a hook on a weight", "a warm-up"],
)
def test_three_ranks_sum_as_they_do_without_us(parts):
    lay_out_with(**parts)
    assert_same_on(3, "SIGTERM 1", f"SIGTERM {4 + 6 * ('folds' in parts)}")


POWER = "power.PowerSGDState(None, start_powerSGD_iter=2), power.powerSGD_hook"
HALVES = "None, default_hooks.fp16_compress_hook"


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        {"set_up": f"model.register_comm_hook({POWER})"},
        {
            "set_up": "model.register_comm_hook({'calls': 0}, damped)",
            "options": "bucket_cap_mb=0.001",
        },
        {"later": f"epoch or model.register_comm_hook({HALVES})"},
    ],
    ids=["PowerSGD", "one's own", "from the second epoch"],
)
def test_a_hook_that_communicates_keeps_its_state(parts):
    lay_out_with(**parts)
    assert_same_on(2, "SIGTERM 6", "SIGTERM 3")


@pytest.mark.slow
def test_a_static_graph_on_three_ranks_is_not_called_exact():
    lay_out_with("static_graph=True")
    command = "launch", "train.py", "--name=job", "--nproc=3"
    runmgr(*command, stop="SIGTERM 4", codes=(75,))
    assert "may now round differently" in runmgr(*command)
    assert record().attempts[-1].verdict == "unchecked"
