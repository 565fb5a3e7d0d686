"""A resume reads what it only copies through the page cache, and then lets go of the files."""

import os
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from runmgr import Run
from runmgr.commands.weights import export
from runmgr.interchange.weights import read_weights, write_weights
from runmgr.store import files
from runmgr.tensors import tensorfile, tensorread
from runmgr.tracked.reader import Saved
from tests.support import files_in, in_child, same_weights


def mapped():
    return re.findall(rf"{Path.cwd()}/\S*safetensors", Path("/proc/self/maps").read_text())


def anonymous():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Adopting(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.weight.data = state[f"{prefix}weight"]
        self.bias.data = state[f"{prefix}bias"]


def train(until, kind=nn.Linear, path="run", after_step=lambda: None, **more):
    torch.manual_seed(0)
    model = nn.Sequential(kind(200, 200), nn.BatchNorm1d(200))
    optimizer = torch.optim.Adam(model.parameters())
    with Run(path, {"runmgr": {"keep_last": "all"}}) as run:
        run.restore(model=model, optimizer=optimizer, **more)
        for _ in run.steps(until=until):
            optimizer.zero_grad()
            model(torch.randn(4, 200)).pow(3).mean().backward()
            optimizer.step()
            after_step()
    return model.state_dict()


def test_no_file_is_still_mapped_once_training_goes_on():
    train(2, state={"table": torch.rand(100_000)})
    seen = []
    train(3, after_step=lambda: seen.append(mapped()), state={"table": torch.rand(100_000)})
    assert seen == [[]]


def test_a_module_that_keeps_what_it_is_given_never_changes_the_checkpoint():
    train(2, Adopting)
    before = files_in(first := Run("run").latest().path)
    assert same_weights(train(4, Adopting), train(4, Adopting, "whole"))
    assert files_in(first) == before


def test_a_view_that_outlives_its_reader_no_longer_depends_on_the_file():
    tensors = {"kept": torch.rand(50_001), "dropped": torch.rand(50_000)}
    files.write_file(Path("file"), tensorfile.stream(tensors, {}))
    views = tensorread.Views()
    kept = tensorread.read(Path("file"), views=views).tensors["kept"]
    assert views.detach() == kept.nbytes
    with open("file", "r+b") as file:
        file.write(bytes(os.path.getsize("file")))
    assert torch.equal(kept, tensors["kept"])


@pytest.mark.parametrize(("device", "copies"), [("cpu", 2), ("cuda", 0)])
def test_only_what_a_cpu_optimizer_takes_over_is_read_into_the_process(device, copies):
    def save():
        model = nn.Linear(3000, 3000)
        optimizer = torch.optim.Adam(model.parameters())
        with Run("run") as run:
            run.restore(model=model, optimizer=optimizer)
            for _ in run.steps(until=1):
                model(torch.ones(3000)).sum().backward()
                optimizer.step()

    def read():
        latest, before = Run("run").latest(), anonymous()
        (saved := Saved(latest.path, latest._manifest, 0, torch.device(device))).read_share(1)
        assert saved.state("optimizer")["state"][0]["exp_avg"].sum() > 0
        print(round((anonymous() - before) / 36e6))

    in_child(save)
    assert int(in_child(read).out) == copies


def test_every_mix_of_sizes_is_hashed_and_read_whole():
    sizes = [0, 1, 9000, 1 << 20, 3, (5 << 20) + 1, 8192, *[7] * 1500, 7 << 20]
    tensors = {str(i): torch.randint(255, (n,), dtype=torch.uint8) for i, n in enumerate(sizes)}
    digest = files.write_file(Path("file"), tensorfile.stream(tensors, {}))
    for views, every in [(None, 1), (None, 2), (tensorread.Views(), 1), (tensorread.Views(), 3)]:
        wanted = {name: each for name, each in tensors.items() if int(name) % every == 0}
        found = tensorread.read(Path("file"), wanted.__contains__, views)
        assert found.digest == digest and same_weights(found.tensors, wanted)


@pytest.mark.parametrize(
    "name", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"]
)
def test_the_newer_dtypes_resume_and_agree_with_safetensors(name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    raw = torch.arange(24, dtype=torch.uint8).view(4, 6)
    for start in (raw, torch.zeros_like(raw)):
        model = nn.Module()
        model.register_buffer("table", start.clone().view(getattr(torch, name)))
        with Run("run", {"runmgr": {"untracked": "start"}}) as run:
            run.restore(model=model)
            for _ in run.steps(until=1):
                pass
    export("run", "ours.safetensors")
    write_weights(Path("again.safetensors"), found := read_weights(Path("ours.safetensors")), "{}")
    results = [model.table, found["table"]]
    if safetensors.__version__ >= "0.8":
        safetensors.torch.save_file(model.state_dict(), "theirs.safetensors")
        results.append(read_weights(Path("theirs.safetensors"))["table"])
        results.append(safetensors.torch.load_file("again.safetensors")["table"])
    for each in results:
        assert each.dtype == model.table.dtype and torch.equal(each.view(torch.uint8), raw)
