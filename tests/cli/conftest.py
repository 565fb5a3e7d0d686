import contextlib
import shutil

import pytest

from tests.cli import sweeps


@pytest.fixture(scope="session")
def swept_folder(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("sweep")):
        sweeps.sweep()
    return folder / "runs"


@pytest.fixture
def sweep(swept_folder, in_an_empty_folder):
    """Two rates with three seeds each, under ./runs."""
    shutil.copytree(swept_folder, "runs")
