import os

import pytest

from tests import s3


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not s3.is_installed():
        (pytest.fail if os.environ.get("REQUIRE_S3") else pytest.skip)(s3.NEEDS)
    with s3.serving(tmp_path_factory.mktemp("s3")) as found:
        yield found


@pytest.fixture
def mirror(monkeypatch):
    """A folder. The run `run` is kept at what this returns."""
    monkeypatch.setenv("RUNMGR_MIRROR", "mirror")
    return "mirror/run"
