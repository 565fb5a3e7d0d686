"""Set-ups that build something else in each plain process, but the same in each attempt."""

import json
from pathlib import Path

import pytest

from tests.adopting.beside_python import lay_out, plain, record, runmgr

WORDS = """
words = "the quick brown fox jumps over a lazy dog and runs into some dark old forest".split()
index = {word: number for number, word in enumerate(set(words))}
seed()
model = nn.Sequential(nn.Embedding(64, 4), nn.Linear(4, 64))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(12):
    a, b = random.sample(words, 2)
    scores = model(torch.tensor([index[a], hash(a) % 64]))
    nn.functional.cross_entropy(scores, torch.tensor([index[b]] * 2)).backward()
    optimizer.step()
    tick()
finish(model)
"""


def launch_with_stops(name="job"):
    command = "launch", "train.py", f"--name={name}", "runmgr.save_every=3"
    said = runmgr(*command, stop="SIGTERM 4", codes=(75,))
    said += runmgr(*command, stop="SIGTERM 4", codes=(75,)) + runmgr(*command)
    assert [each.verdict for each in record(name).attempts[1:]] == ["exact"] * 2, said


@pytest.mark.parametrize("given", [None, "7"])
def test_a_set_of_words_has_one_order(given, monkeypatch):
    lay_out(WORDS)
    monkeypatch.setenv("PYTHONHASHSEED", given or "0")
    expected = plain()
    if not given:
        monkeypatch.delenv("PYTHONHASHSEED")
    launch_with_stops()
    assert Path("ours/result").read_text() == expected


def test_a_rehearsal_has_that_order_too(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    lay_out(WORDS.replace("seed()", "seed(int(np.random.default_rng().integers(2**30)))"))
    assert "resumes exactly" in runmgr("rehearse", "train.py")


FROM_THE_SYSTEM = """
import json, multiprocessing

def draw():
    return np.random.default_rng().random()

def main():
    kept = [draw(), draw(), np.random.RandomState().rand(), random.Random().random()]
    np.random.seed(None), random.seed(), torch.seed()
    kept += [np.random.rand(), random.random(), torch.rand(1).item()]
    with multiprocessing.Pool(1) as pool:
        by_a_helper = pool.apply(draw)
    key = f"{os.urandom(16).hex()}"
    own_seed = int.from_bytes(os.urandom(6), "little")
    kept.append(f"log{os.environ.get('RANK')}-{time.time_ns()}")
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(12):
        model(torch.randn(4, 4)).square().mean().backward()
        optimizer.step()
        tick()
        if step % 4 == 3:
            with open(f"drawn{os.environ.get('RANK', 0)}-{step}", "w") as file:
                json.dump({"kept": kept, "seed": own_seed, "new": [by_a_helper, key, draw()]}, file)

main()
"""


def drawn(rank=0):
    """By each of the three attempts."""
    return [json.loads(Path(f"ours/drawn{rank}-{step}").read_text()) for step in (3, 7, 11)]


def test_a_seed_from_the_system_is_the_same_in_each_attempt_and_another_in_each_run():
    lay_out(FROM_THE_SYSTEM)
    launch_with_stops("one")
    first, second, third = drawn()
    assert (first["kept"], first["seed"]) == (third["kept"], third["seed"])
    assert len({*first["new"], *second["new"], *third["new"]}) == 9
    assert first["new"][1] not in Path("ours/runs/one/run.json").read_text()
    runmgr("launch", "train.py", "--name=two")
    assert len({*first["kept"], *drawn()[0]["kept"]}) == 16


SPAWNED_WORKERS = """
def reseed(worker=None):
    np.random.seed(time.time_ns() % 2**32)

class Draws(Noisy):
    def __getitem__(self, index):
        return torch.tensor(np.random.rand(4)).float()

if __name__ == "__main__":
    reseed()
    model, seen = network(), set()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    options = dict(num_workers=2, worker_init_fn=reseed, multiprocessing_context="spawn")
    for x in DataLoader(Draws(), 4, **options):
        model(x).square().mean().backward()
        optimizer.step()
        seen.add(x.sum().item())
    assert len(seen) == 4
"""


def test_workers_that_seed_from_the_clock_do_not_share_the_runs_seed():
    lay_out(SPAWNED_WORKERS)
    assert "finished at step 4" in runmgr("launch", "train.py")


def test_each_rank_has_its_own_also_after_the_run_is_renamed():
    lay_out(FROM_THE_SYSTEM)
    runmgr("launch", "train.py", "--name=old", "--nproc=2", stop="SIGTERM 4", codes=(75,))
    runmgr("mv", "old", "job")
    runmgr("resume", "job", "--nproc=2")
    assert record().attempts[1].verdict == "exact"
    ours, others = drawn(0), drawn(1)
    assert (ours[0]["kept"], others[0]["kept"]) == (ours[2]["kept"], others[2]["kept"])
    assert len({*ours[0]["kept"], *others[0]["kept"]}) == 16
