"""No memory, no write permission, and no place to print to."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from runmgr import Run, RunError
from runmgr.tensors import memory
from tests.support import in_child, run_main, write


def train(path="run", size=4000):
    with Run(path) as run:
        run.restore(model=(model := torch.nn.Linear(size, size)))
        for step in run.steps(until=3):
            print("step", step)
            model.bias.data += 1
            run.save()
    assert torch.equal(run.latest().load()["bias"], model.bias)


def cap_memory():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (150 << 20), resource.RLIM_INFINITY))


def test_without_memory_for_the_copy_training_waits_for_each_save():
    def capped():
        with Run("run") as run:
            run.restore(model=torch.nn.Linear(8000, 8000))
            for step in run.steps(until=3):
                if step == 1:
                    cap_memory()

    assert "no memory for a copy of the state (256 MB)" in in_child(capped).err
    Run("run").latest().verify()


@pytest.mark.parametrize("version", [1, 2])
def test_a_jobs_memory_limit_is_not_run_into(version, monkeypatch):
    write("proc/meminfo", "MemAvailable: 100000000 kB\n")
    if version == 1:
        write("proc/self/cgroup", "4:memory:/job/step\n0::/\n")
        numbers = "hierarchical_memory_limit 9000\ntotal_rss 5000\ntotal_shmem 1000\n"
        write("groups/memory/job/step/memory.stat", numbers)
    else:
        write("proc/self/cgroup", "0::/job/step\n")
        for group, limit in (("job", "9000\n"), ("job/step", "max\n")):
            write(f"groups/{group}/memory.max", limit)
            write(f"groups/{group}/memory.stat", "anon 5000\nfile 2900\nshmem 1000\n")
    monkeypatch.setattr(memory, "PROC", Path("proc"))
    monkeypatch.setattr(memory, "CGROUPS", Path("groups"))
    assert memory.spare() == 3000
    assert in_child(train).err.count("background_save: false") == 1


@pytest.mark.parametrize("locked", ["", "run", "run/checkpoints", "run/logs"])
def test_no_write_permission_is_said_plainly(locked):
    def as_somebody(folder):
        train(path=f"{folder}/warm", size=1)  # The imports, which somebody may not read.
        Path(folder, locked).mkdir(parents=True, exist_ok=True)
        for path in [Path(folder), *Path(folder).glob("run/**")]:
            path.chmod(0o555 if path == Path(folder, locked) else 0o777)
        os.chdir(folder)
        if os.geteuid() == 0:
            os.setuid(65534)
        with pytest.raises(RunError, match=r"^Cannot (write|save) .*Permission denied"):
            train(size=1)

    with tempfile.TemporaryDirectory() as folder:
        in_child(as_somebody, folder)


def close_streams():
    os.closerange(0, 3)
    sys.stdout = sys.stderr = None


def break_streams():
    reading, writing = os.pipe()
    os.close(reading)
    os.dup2(writing, 1)
    os.dup2(writing, 2)
    sys.stdout, sys.stderr = (open(number, "w", closefd=False) for number in (1, 2))  # noqa: SIM115


@pytest.mark.parametrize("harm", [close_streams, break_streams, lambda: sys.stdout.close()])
def test_closed_or_broken_streams_harm_no_run(harm):
    write("experiments/e.yaml", "lr: 1")
    write(
        "experiments/e.py",
        """
        import os, torch

        def main(run):
            run.restore(model=torch.nn.Linear(1, 1))
            for step in run.steps(until=3):
                print("step", step, flush=True)
                os.write(1, b"native")
                run.save(loss=step)
        """,
    )

    def launch():
        harm()
        run_main("launch", "e", "--sweep", "lr=1,2")

    in_child(launch)
    runs = [Run(path.parent) for path in Path("runs").glob("**/run.json")]
    assert [len(run.metrics()) for run in runs] == [3, 3]
    logged = (runs[0].path / "logs/output.log").read_text()
    assert "step 3" in logged
    assert "native" not in logged


def test_a_broken_pipe_leaves_the_exit_status_of_a_stop():
    program = """
import runmgr, signal
with runmgr.Run("run") as run:
    for step in run.steps(until=3):
        print(step)
        signal.raise_signal(signal.SIGTERM)
"""
    reading, writing = os.pipe()
    os.close(reading)
    assert subprocess.run([sys.executable, "-c", program], stdout=writing).returncode == 75
    os.close(writing)
