import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from runmgr import Run, RunError
from runmgr.commands.weights import export
from runmgr.objects.compare import fingerprint
from runmgr.ranks import ddp
from runmgr.store import files
from tests import ranked
from tests.ranked import train
from tests.support import (
    REPOSITORY,
    TORCHRUN,
    Child,
    cli,
    expect,
    flip_bit,
    in_child,
    on_ranks,
    outcome,
    run_main,
    wait_until,
    write,
)


def ends(path, count):
    return outcome(path), [Path(f"{path}.rank{rank}").read_text() for rank in range(count)]


@pytest.mark.parametrize(("kind", "count"), [("ddp", 2), ("ddp", 3), ("fsdp", 2), ("fsdp", 3)])
@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all_at_one_step_and_the_resume_is_exact(kind, count):
    on_ranks(count, train, "unbroken", kind)
    for step in (1, 4, 5, 7):
        on_ranks(count, train, "run", kind, stop_at=step, who=step % count, code=75)
        assert Run("run").latest().step == step
    on_ranks(count, train, "run", kind)
    assert ends("run", count) == ends("unbroken", count)
    assert len({json.loads(text)[0]["draws"][0] for text in ends("run", count)[1]}) == count


def test_without_settling_ddps_buckets_three_ranks_would_differ(monkeypatch):
    monkeypatch.setattr(ddp.Buckets, "meet", lambda self, modules: None)
    on_ranks(3, train, "unbroken")
    on_ranks(3, train, "run", stop_at=5, code=75)
    on_ranks(3, train, "run")
    assert outcome("run")["model"] != outcome("unbroken")["model"]


def test_a_checkpoint_without_an_order_of_buckets_had_the_last_parameter_first():
    def regrouped(ranks):
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
        model = torch.nn.parallel.DistributedDataParallel(layers)
        ddp.Buckets(ranks, None).meet({"model": layers})
        print(ddp._order(model), end="")

    assert [in_child(regrouped, ranks).out for ranks in (2, 3)] == ["[0, 1, 2, 3]", "[3, 2, 1, 0]"]


def test_each_rank_writes_only_its_shards_and_one_process_can_read_them():
    on_ranks(2, train, "run", "fsdp")
    latest = Run("run").latest()
    assert {path.suffix for path in latest.path.rglob("*") if path.is_file()} == {
        ".json",
        ".safetensors",
    }
    halves = [
        safetensors.torch.load_file(latest.path / folder / "model.safetensors")
        for folder in (".", "rank1")
    ]
    assert [len(half["mix.weight"]) for half in halves] == [19, 18]
    assert torch.equal(
        latest.load()["tied.weight"], torch.cat([half["mix.weight"] for half in halves])
    )
    export("run", "model.safetensors")
    ranked.Network().load_state_dict(safetensors.torch.load_file("model.safetensors"))
    assert len(latest.load_into(ranked.Network(), strict=True).loaded) == 13


@pytest.mark.parametrize(
    ("kind", "before", "after"), [("fsdp", 2, 1), ("fsdp", 2, 3), ("fsdp", 1, 2), ("ddp", 3, 2)]
)
def test_another_number_of_ranks_gets_the_same_state_and_the_rest_of_the_epoch(kind, before, after):
    def compare():
        def whole(state):
            if isinstance(state, dict):
                return {key: whole(value) for key, value in state.items()}
            return state.full_tensor() if hasattr(state, "full_tensor") else state

        with Run("run") as run:
            model, optimizer = ranked.build(run, kind)
            checkpoint = run.restore(model=model, optimizer=optimizer)
            weights, saved = whole(getattr(model, "module", model).state_dict()), checkpoint.load()
            assert all(torch.equal(weights[key], saved[key]) for key in saved)
            assert fingerprint(whole(optimizer.state_dict())) == fingerprint(
                checkpoint.load("optimizer")
            )

    on_ranks(before, train, "run", kind, stop_at=5, who=0, code=75)
    on_ranks(after, compare)
    assert "no longer bit-identical" in on_ranks(after, train, "run", kind)[0].err
    seen = [json.loads(line) for line in Path("run.seen").read_text().splitlines()]
    for epoch in (0, 1):
        assert sorted(i for at, indices in seen if at == epoch for i in indices) == list(
            range(ranked.SAMPLES)
        )


def test_an_optimizer_that_must_be_consolidated_is_refused():
    def restore():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        with Run("run") as run:
            optimizer = ZeroRedundancyOptimizer(ranked.Network().parameters(), torch.optim.Adam)
            run.restore(optimizer=optimizer)

    assert "checkpoints would be stale" in on_ranks(2, restore, code=1)[0].err


def test_damage_to_one_ranks_file_sends_all_back():
    on_ranks(2, train, "unbroken", "fsdp")
    on_ranks(2, train, "run", "fsdp", stop_at=5, code=75)
    flip_bit(Run("run").latest().path / "rank1/model.safetensors")
    assert "rank1/model.safetensors does not match" in on_ranks(2, train, "run", "fsdp")[0].err
    assert ends("run", 2) == ends("unbroken", 2)


@pytest.mark.parametrize("fault", ["dies", "disk full"])
def test_a_rank_that_cannot_write_leaves_no_checkpoint_and_hangs_nobody(fault):
    def faulty():
        write_file = files.write_file

        def failing(path, pieces):
            if "rank1" in path.parts and Run("run").step >= 4:
                if fault == "dies":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, "No space left on device")
            return write_file(path, pieces)

        files.write_file = failing
        train("run")

    results = on_ranks(2, faulty, code=None)
    assert [result.code for result in results] == [1, -9 if fault == "dies" else 1]
    assert fault == "dies" or "No space left on device" in results[0].err
    assert Run("run").latest().step == 4
    on_ranks(2, train, "run")
    on_ranks(2, train, "unbroken")
    assert ends("run", 2) == ends("unbroken", 2)


def test_only_rank_0_lists_the_checkpoints():
    def with_a_stale_listing():
        if os.environ["RANK"] == "1":
            os.listdir = lambda path: []
        train("run")

    on_ranks(2, train, "unbroken")
    on_ranks(2, train, "run", stop_at=5, code=75)
    on_ranks(2, with_a_stale_listing)
    assert ends("run", 2) == ends("unbroken", 2)


def test_ranks_at_different_places_are_told_so_and_uneven_data_ends_the_pass_for_all():
    def diverging():
        with pytest.raises(RunError, match="different places"), Run("run") as run:
            run.restore(state={})
            assert list(run.steps(range(2 + run.rank))) == [0, 1]
            run.save() if run.rank else list(run.steps(until=3))

    on_ranks(2, diverging)


def ranked_experiment():
    write("experiments/ranked.yaml", "runmgr: {save_every: 3}")
    write(
        "experiments/ranked.py",
        """
        import os, time
        from tests import ranked

        def main(run):
            def tick():
                if run.step >= int(os.environ.get("HOLD_AT", 99)):
                    open("holding", "w").close()
                    time.sleep(0.5)

            ranked.loop(run, tick)
        """,
    )
    on_ranks(2, train, "unbroken")
    return os.environ | {"PYTHONPATH": str(REPOSITORY)}


@pytest.mark.slow
def test_under_torchrun():
    environment = ranked_experiment()
    command = [
        sys.executable,
        "-c",
        TORCHRUN,
        "--nproc-per-node=2",
        "-m",
        "runmgr",
        "launch",
        "ranked",
    ]
    with subprocess.Popen(command, env=environment | {"HOLD_AT": "2"}) as agent:
        wait_until(Path("holding").exists, 120)
        agent.terminate()
    assert '"status": "stopped"' in cli("ls", "--json").out
    subprocess.run(command, env=environment, check=True, timeout=120)
    assert ends("runs/ranked_seed0", 2) == ends("unbroken", 2)


@pytest.mark.slow
def test_with_nproc():
    environment = ranked_experiment()
    launcher = Child(run_main, "launch", "ranked", "--nproc=2", env=environment | {"HOLD_AT": "2"})
    wait_until(Path("holding").exists, 120)
    launcher.signal(signal.SIGINT)
    expect(launcher.wait(), 130)
    assert Run("runs/ranked_seed0").latest().step >= 2
    in_child(run_main, "resume", "ranked_seed0", "--nproc=2", env=environment)
    assert ends("runs/ranked_seed0", 2) == ends("unbroken", 2)
