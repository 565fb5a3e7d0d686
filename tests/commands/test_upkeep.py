import json
import re
import signal
import socket
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from runmgr import Run
from tests import trainings
from tests.support import Child, cli, flip_bit, refused, run_main, wait_until


@pytest.fixture
def checkpoints():
    trainings.experiment(settings="{save_every: 2, keep_last: all}")
    cli("launch", "tiny", "--name=run")
    return Run("runs/run").checkpoints()


def keep_last(count):
    path = Path("runs/run/hparams.yaml")
    path.write_text(re.sub("keep_last: .*", f"keep_last: {count}", path.read_text()))


def test_verify_names_the_damaged_and_changes_nothing(checkpoints):
    assert cli("verify", "run").out.count("is sound") == len(checkpoints)
    flip_bit(checkpoints[1].path / "trainer_state.safetensors")
    assert "step4 is damaged: trainer_state.safetensors" in cli("verify", "run", code=1).out
    cli("verify", "run@2")
    assert Run("runs/run").checkpoints() == checkpoints


def test_prune_applies_the_settings_but_never_leaves_only_damage(checkpoints):
    keep_last(1)
    assert cli("prune", "run", "--dry-run").out.count("Would remove") == len(checkpoints) - 1
    flip_bit(checkpoints[-1].path / "model.safetensors")
    assert "nothing was pruned" in refused("prune", "run", code=1)
    assert Run("runs/run").checkpoints() == checkpoints
    flip_bit(checkpoints[-1].path / "model.safetensors")
    cli("prune", "run")
    assert Run("runs/run").checkpoints() == checkpoints[-1:]


def test_board_serves_one_clean_curve_after_two_resumes():
    trainings.experiment(settings="{save_every: 100}")
    for step in ("7", "11"):
        cli("launch", "tiny", "--name=a,b:c", code=-9, env={"STOP_AT": step, "HOW": "9"})
    cli("launch", "tiny", "--name=a,b:c")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Child(run_main, "board", "a,b:c", f"--port={port}")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def steps():
        try:
            url = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=a,b:c&tag=loss"
            return [step for _, step, _ in json.load(direct.open(url))]
        except urllib.error.URLError:
            return []

    wait_until(lambda: 12 in steps(), 90, pause=0.3)
    assert steps() == list(range(1, 13))
    server.signal(signal.SIGTERM)
    server.wait()
