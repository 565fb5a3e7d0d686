"""The frozen copy of the code shows nobody a file that they could not read before."""

import subprocess
from pathlib import Path

from runmgr.cluster import frozen
from runmgr.store.paths import RunFolder
from tests.support import write


def test_untracked_private_files_are_left_out_and_folders_keep_their_permissions():
    names = "train.py .flake8 closed/kept.txt .env .aws/keys closed/key.json closed/new.py"
    for name in (*names.split(), "own.pem", "new.yaml"):
        write(f"project/{name}", "").chmod(0o644)
    for name, mode in {"": 0o750, "closed": 0o700, "own.pem": 0o600}.items():
        Path("project", name).chmod(mode)
    subprocess.run(["git", "init", "-q"], cwd="project", check=True)
    subprocess.run(["git", "add", *names.split()[:3]], cwd="project", check=True)
    (folder := RunFolder("run")).path.mkdir()
    frozen.freeze(folder, frozen.gather("project/train.py:main", Path("runs")))

    copied = {
        name for name in (*names.split(), "own.pem", "new.yaml") if (folder.code / name).exists()
    }
    assert copied == {"train.py", ".flake8", "closed/kept.txt", "closed/new.py", "new.yaml"}
    assert [(folder.code / name).stat().st_mode & 0o777 for name in ("", "closed")] == [
        0o750,
        0o700,
    ]
