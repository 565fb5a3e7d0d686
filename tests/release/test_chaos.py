import pytest

from runmgr.store import lease, manifest
from tests.chaos import FAULTS, chaos

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::runmgr.RunWarning")]


@pytest.mark.parametrize("ranks", [1, 2])
def test_random_faults_change_nothing(ranks):
    done, _ = chaos(16, ranks, seed=ranks, epochs=5)
    assert done.total() == 16
    assert done.keys() <= set(FAULTS)


def test_it_notices_a_missing_hash_check(monkeypatch):
    monkeypatch.setattr(manifest, "check_digest", lambda *arguments: None)
    # A flipped bit may lie in a key of the stored state, and then any error can end the resume.
    with pytest.raises(AssertionError, match=r"differs from plain|CheckpointError|Traceback"):
        chaos(200, 1, seed=0, kinds=["damage"], epochs=1)


def test_it_notices_a_missing_lease(monkeypatch):
    monkeypatch.setattr(lease.Lease, "__enter__", lambda self: self)
    monkeypatch.setattr(lease.Lease, "check", lambda self: None)
    with pytest.raises(AssertionError, match=r"at once|differ|RunError|CheckpointError"):
        chaos(200, 1, seed=0, kinds=["rival"], epochs=5)
