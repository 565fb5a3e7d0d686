import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from runmgr import Run
from tests.support import REPOSITORY, write

pytestmark = pytest.mark.slow
SCRIPT = """
    import os, signal, torch

    torch.manual_seed(3)
    model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(2, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for number, x in enumerate(torch.utils.data.DataLoader(torch.randn(9, 2), shuffle=True)):
        model(x).sum().backward()
        optimizer.step()
        if number == 4 and "STOP" in os.environ:
            signal.raise_signal(signal.SIGTERM)
    print(model[1].weight.tolist())
"""


def call(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_trains_and_resumes_in_an_empty_folder(kind, tmp_path, monkeypatch):
    shutil.copytree(REPOSITORY / "runmgr", "source/runmgr", ignore=lambda *_: ["__pycache__"])
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, "source")
    if kind == "wheel":
        call(sys.executable, "-m", "build", "--outdir=dist", "source")
        (target,) = Path("dist").glob("*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for arguments in (["init"], ["add", "."], ["commit", "--message=Source"]):
            call("git", "-C", "source", *identity, *arguments)
        target = f"git+file://{tmp_path}/source"

    # It borrows the dependencies, but not the editable install among them.
    venv.create(home := tmp_path / "env")
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    call(sys.executable, "-m", "pip", f"--python={home}/bin/python", "install", "--no-deps", target)
    write(packages / "borrowed.pth", "\n".join(site.getsitepackages()))
    shutil.rmtree("source")
    Path("project").mkdir()
    monkeypatch.chdir("project")

    assert str(packages) in call(home / "bin/python", "-c", "import runmgr; print(runmgr.__file__)")
    assert (packages / "runmgr/py.typed").exists()
    call(home / "bin/runmgr", "init")
    call(home / "bin/runmgr", "launch", "first")
    assert "latest" in call(home / "bin/python", "-m", "runmgr", "history", "first_seed0")
    assert Run("runs/first_seed0").best().metrics["val_loss"] < 0.1

    write("train.py", SCRIPT)
    launch = home / "bin/runmgr", "launch", "train.py"
    assert subprocess.run(launch, env=os.environ | {"STOP": ""}).returncode == 75
    assert Run("runs/train").latest().step == 5
    assert call(sys.executable, "train.py") in call(*launch)
