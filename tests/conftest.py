import functools
import gc
import importlib.util
import os
import sys
import tempfile

# Tests fork this process, which is safe only while it has started no thread pool and no GPU.
# Those that need a GPU start a new process with the environment as it was.
os.environ.setdefault("TEST_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
os.environ["TEST_QUICK_START"] = "1"  # See scripts/setup.
# Or each attempt would take pytest for its script, and ask git for this repository's status.
os.environ["GIT_CEILING_DIRECTORIES"] = sys.prefix
_OUTSIDE = "SLURM_", "RUNMGR_ROOT", "RUNMGR_MIRROR", "WANDB_", "MLFLOW_"
for name in [name for name in os.environ if name.startswith(_OUTSIDE)]:
    del os.environ[name]
# The trackers' clients stay offline, report nothing, and read none of the user's settings or keys.
_TRACKERS = tempfile.TemporaryDirectory()
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB__DISABLE_STATS="true",
    WANDB__DISABLE_MACHINE_INFO="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    DO_NOT_TRACK="true",
    NETRC=f"{_TRACKERS.name}/netrc",
    **{f"WANDB_{kind}_DIR": _TRACKERS.name for kind in ("CACHE", "CONFIG", "DATA")},
)

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
import typer.testing  # noqa: E402
from filelock import SoftFileLease  # noqa: E402, F401  Once here spares every child.

from runmgr.cli.app import app  # noqa: E402
from runmgr.data import epochs  # noqa: E402
from runmgr.store import code  # noqa: E402
from tests import support  # noqa: E402

# `scripts/test --torch VERSION` installs no framework and no tracker.
if not importlib.util.find_spec("lightning"):
    collect_ignore_glob = ["*lightning*", "*transformers*", "*test_trackers.py", "*test_lora*"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
# All test files are imported here, and none of them is the code of the runs that they make.
_is_code, _tests = code.is_code, str(support.REPOSITORY / "tests")
code.is_code = lambda file: _is_code(file) and not file.startswith(_tests)


def pytest_collection_modifyitems(items):
    """The sweeps that would come last take a minute each, in which the other cores would idle."""
    items.sort(key=lambda item: item.path.name not in ("test_crashes.py", "test_damage.py"))


def pytest_collection_finish():
    """Do once what every forked child would otherwise do for itself."""
    large = sys.modules.keys() & {"lightning", "pandas", "scipy", "transformers"}
    if large and "TEST_LEAN" in os.environ:
        raise pytest.UsageError(f"A test file imports {large}. List it as apart in scripts/test.")
    importlib.import_module("numpy.ma")
    for name in ("sharedctypes", "queues", "synchronize"):  # For a DataLoader's workers.
        importlib.import_module(f"multiprocessing.{name}")
    torch.optim.SGD(
        [torch.zeros(1, requires_grad=True)]
    ).step()  # Its first step imports much of torch.
    typer.testing.CliRunner().invoke(app, ["show", "--help"])  # Its first parser imports pydantic.
    list(code._imported_files())
    gc.set_threshold(700)  # Python's own, for all that is forked.
    gc.collect()
    gc.freeze()  # Or each child's collector would copy the pages that it shares with us.


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    support.unseed()
    yield
    support.end_children()


_search = epochs.kinds_with_set_epoch
_searched = functools.cache(lambda modules: _search())


@pytest.fixture(autouse=True)
def search_the_classes_once_for_each_import(request, monkeypatch):
    """That search takes a sixth of a forked run's time. Only a test's own class could be new."""
    if "def set_epoch" not in request.path.read_text():
        _searched(len(sys.modules))
        monkeypatch.setattr(epochs, "kinds_with_set_epoch", lambda: _searched(len(sys.modules)))


@pytest.fixture
def samples():
    folder = support.REPOSITORY.parent / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the sample files are not beside the checkout")
    return folder
