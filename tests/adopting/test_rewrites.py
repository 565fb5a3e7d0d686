"""A kill leaves the script's own files as the lost steps wrote them."""

from pathlib import Path

import pytest

from tests.adopting.beside_python import TORCH, lay_out, plain, record, runmgr

SCRIPT = """
    import glob

    def keep(path="best.pt"):
        torch.save(model.state_dict(), path)

    def go_back(path="best.pt"):
        model.load_state_dict(torch.load(path))

    seed()
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, 11):
        model(torch.ones(1)).sum().backward()
        optimizer.step()
        {}
        while step > 5 and os.environ["STOP"] and not glob.glob("runs/job/checkpoints/*step5"):
            time.sleep(0.01)
        tick()
    go_back()
    finish(model)
"""


def resumed(step, stops=("SIGKILL 8",)):
    """From step 5: whether it ends as plain Python does, and how it is judged."""
    lay_out(SCRIPT.format(step))
    command = "launch", "train.py", "--name=job", "runmgr.save_every=5"
    for stop in (*stops, ""):
        runmgr(*command, stop=stop, codes=(0, -9, 75), imported=TORCH)
    last = record().attempts[-1]
    return Path("ours/result").read_text() == plain(imported=TORCH), last.verdict, last.notes


KEEPING = {
    "in place": "keep()",
    "by a rename": "(keep('new'), os.replace('new', 'best.pt'))",
}


@pytest.mark.parametrize("keep", KEEPING.values(), ids=KEEPING)
def test_a_step_that_reads_what_a_later_one_wrote_is_not_called_exact(keep):
    is_same, verdict, notes = resumed(f"step % 4 or {keep}; step == 7 and go_back()")
    assert (is_same, verdict) == (False, "unchecked")
    assert notes[0].startswith("training reads best.pt, which")


def test_nor_if_another_stop_comes_first():
    step = "step % 4 or keep(); step == 7 and go_back()"
    assert resumed(step, ("SIGKILL 8", "SIGTERM 1"))[:2] == (False, "unchecked")


HARMLESS = {
    "written again first": "step % 4 or keep(); step == 9 and go_back()",
    "written before the checkpoint": "step in (1, 4) and keep(); step == 7 and go_back()",
    "a cache": "keep(); os.path.exists(f'{step}') or keep(f'{step}'); go_back(f'{step}')",
}


@pytest.mark.parametrize("step", HARMLESS.values(), ids=HARMLESS)
def test_other_reads_give_no_alarm(step):
    assert resumed(step) == (True, "exact", [])
