import os

# Tests fork this process, which is safe only while it has started no thread pool and no GPU.
# Those that need a GPU start a new process with the environment as it was.
os.environ.setdefault("TEST_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
for name in [name for name in os.environ if name.startswith(("SLURM_", "RUNMGR_ROOT"))]:
    del os.environ[name]

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import torch._dynamo  # noqa: E402, F401  Optimizers import it; once here spares every child.

from tests import support  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    support.end_children()


@pytest.fixture
def samples():
    folder = support.REPOSITORY.parent / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the sample files are not beside the checkout")
    return folder
