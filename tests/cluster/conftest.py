import os
import shutil
import subprocess
import tempfile

import pytest

from tests.support import REPOSITORY

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ss")


@pytest.fixture(scope="module")
def cluster():
    """Each file has its own, so that the files can run side by side."""
    missing = [
        name for name in PROGRAMS if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    ]
    if missing or os.geteuid():
        reason = (
            f"Slurm is not installed ({', '.join(missing)})"
            if missing
            else "a local Slurm needs root"
        )
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)
    script = REPOSITORY / "scripts/local-cluster"
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        # Room for a save on a busy machine.
        subprocess.run(
            [script, "up", folder],
            check=True,
            env=os.environ | {"CLUSTER_GRACE_TIME": "20", "CLUSTER_KILL_WAIT": "15"},
        )
        patch.setenv("SLURM_CONF", f"{folder}/etc/slurm.conf")
        patch.setenv("PYTHONPATH", str(REPOSITORY))
        try:
            yield
        finally:
            subprocess.run([script, "down", folder], check=True)


@pytest.fixture
def slurm(cluster):
    yield
    subprocess.run(["scancel", "--me"], check=True)
