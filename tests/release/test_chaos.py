import pytest

from runmgr.store import lease, manifest
from tests.chaos import FAULTS, chaos
from tests.support import flip_bit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::runmgr.RunWarning")]


@pytest.mark.parametrize("ranks", [1, 2])
def test_random_faults_change_nothing(ranks):
    done, _ = chaos(16, ranks, seed=ranks, epochs=5)
    assert done.total() == 16
    assert done.keys() <= set(FAULTS)


def negate_a_weight(checkpoint, chance):
    """Nothing but the hash can tell, and training cannot round it away."""
    flip_bit(checkpoint / "model.safetensors", -1, 0x80)


def test_a_damaged_weight_changes_nothing(monkeypatch):
    monkeypatch.setattr("tests.chaos.spoil", negate_a_weight)
    done, _ = chaos(1, 1, seed=0, kinds=["damage"], epochs=3)
    assert done == {"damage": 1}


def test_it_notices_a_missing_hash_check(monkeypatch):
    monkeypatch.setattr(manifest, "check_digest", lambda *arguments: None)
    monkeypatch.setattr("tests.chaos.spoil", negate_a_weight)
    with pytest.raises(AssertionError, match="differs from plain"):
        chaos(1, 1, seed=0, kinds=["damage"], epochs=3)


def test_it_notices_a_missing_lease(monkeypatch):
    monkeypatch.setattr(lease.Lease, "__enter__", lambda self: self)
    monkeypatch.setattr(lease.Lease, "check", lambda self: None)
    with pytest.raises(AssertionError, match=r"at once|differ|RunError|CheckpointError"):
        chaos(200, 1, seed=0, kinds=["rival"], epochs=5)
