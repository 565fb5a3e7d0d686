"""A script whose own `state_dict`s lose state, in new interpreters and beside plain Python."""

from tests.adopting.beside_python import ON_TWO_RANKS, TORCH, assert_same_bits, lay_out

SCRIPT = """
    class Adapted(nn.Sequential):
        def state_dict(self, *arguments, **options):
            whole = super().state_dict(*arguments, **options)
            for key in [key for key in whole if "running" in key or key.endswith("3.bias")]:
                del whole[key]
            for key in [key for key in whole if key.endswith("0.weight")]:
                whole[key] = whole[key].half()
            return whole

    class Anchored(torch.optim.Adam):
        @torch.no_grad()
        def step(self):
            super().step()
            for p in self.param_groups[0]["params"]:
                p.lerp_(self.state["anchors"].setdefault(p, p.clone()), 0.1)

    seed()
    inner = model = Adapted(*network())
    if "RANK" in os.environ:
        serve_on_loopback()
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = Anchored(model.parameters(), 0.01)
    for epoch in range(3):
        order = torch.Generator().manual_seed(2 * epoch + int(os.environ.get("RANK", 0)))
        for x, y in DataLoader(Noisy(), 4, shuffle=True, generator=order):
            (model(x + int(os.environ.get("RANK", 0))) - y).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            tick()
    finish([*inner.parameters(), *inner.buffers()])
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
"""


def test_alone():
    lay_out(SCRIPT)
    assert_same_bits(imported=TORCH)


def test_on_two_ranks():
    lay_out(SCRIPT)
    assert_same_bits(options=["--nproc=2"], launcher=ON_TWO_RANKS)
