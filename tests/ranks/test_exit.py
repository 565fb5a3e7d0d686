"""A thread of gloo's that outlives the interpreter may abort the process as it frees a tensor."""

import subprocess
import sys

import pytest
import torch

from tests.support import TORCHRUN, write

SCRIPT = """
    import atexit, contextlib, os, sys, time
    from pathlib import Path

    def threads():
        names = []
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):
                names.append((task / "comm").read_text())
        return sum("gloo" in name for name in names)

    @atexit.register  # First, so that it runs last.
    def report():
        time.sleep(0.5)  # A thread is listed for a moment after it is joined.
        Path(f"left{os.environ['RANK']}").write_text(f"{before > 0} {threads() - expected}")

    import torch, torch.distributed as dist
    import runmgr

    if "starts" in sys.argv:
        dist.init_process_group("gloo")
        dist.barrier()
        time.sleep(0.5)  # Each thread names itself.
    expected = 0 if "ends" in sys.argv else threads()
    with runmgr.Run("run") as run:
        run.restore(model=torch.nn.Linear(1, 1))
        for step in run.steps(until=2):
            before = threads() - expected
        if "early" in sys.argv:
            dist.destroy_process_group()
    if "late" in sys.argv:
        dist.destroy_process_group()
"""


@pytest.mark.parametrize("script", ["", "starts", "starts ends early", "starts ends late"])
@pytest.mark.slow
def test_no_thread_of_our_groups_is_left_when_the_interpreter_ends(script, tmp_path):
    words = "-c", TORCHRUN, "--nproc-per-node=2", write("train.py", SCRIPT), *script.split()
    subprocess.run([sys.executable, *words], check=True, timeout=120)
    left = [(tmp_path / f"left{rank}").read_text() for rank in range(2)]
    if torch.__version__ < "2.13" and left == ["False 0"] * 2:
        pytest.skip("The script has ended, but this torch does not name the threads to be counted.")
    assert left == ["True 0"] * 2


# Only some exits come while a thread frees the tensors, so this ends the groups many times.
AT_ONCE = """
    import faulthandler
    import torch.distributed as dist
    from runmgr.ranks import group

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for turn in range(500):
        faulthandler.dump_traceback_later(30, exit=True)
        group._groups[dist.group.WORLD] = [dist.new_group(backend="gloo") for _ in range(2)]
        ranks = group.Ranks(0, 2, group._groups[dist.group.WORLD])
        assert ranks.agree(turn, 1) == 1
        ranks.leave()
        group._end_own_groups()
"""


@pytest.mark.slow
def test_groups_that_end_right_after_a_collective_do_not_hang():
    subprocess.run([sys.executable, write("train.py", AT_ONCE)], check=True)
