"""Real training under random faults. `scripts/chaos` runs it at length, and the tests briefly."""

import argparse
import contextlib
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import torch._dynamo
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from experiments import digits
from runmgr import DamagedCheckpointError, Run, RunBusyError
from runmgr.store import lease
from tests.support import Child, curve, end_children, flip_bit, outcome, wait_until

FAULTS = ("SIGKILL", "SIGTERM", "damage", "rival")
REFUSED = 3
JOURNAL = Path("journal")  # A line for each step that rank 0 has taken: its pid, and the step.


def train(path, splits, workers, epochs):
    lease.HEARTBEAT = 0.05  # So that a rival is refused before the holder is done.
    try:
        with Run(path, {"runmgr": {"save_every": 3, "keep_last": 3}}) as run:
            data = digits.Augmented(*splits[0])
            sampler = DistributedSampler(data, run.world_size, run.rank)
            loader = DataLoader(data, 32, sampler=sampler, num_workers=workers)
            model = digits.network(width=8, dropout=0.2)
            trained = DistributedDataParallel(model) if run.world_size > 1 else model
            optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
            run.restore(model=trained, optimizer=optimizer, scheduler=scheduler)
            for _ in run.epochs(epochs):
                model.train()
                for images, labels in run.steps(loader):
                    (loss := torch.nn.functional.cross_entropy(trained(images), labels)).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    run.log(loss=loss)
                    if run.rank == 0:
                        with JOURNAL.open("a") as file:
                            file.write(f"{os.getpid()} {run.step}\n")
                scheduler.step()
                run.save(val_loss=digits.evaluate(model, splits[1], "cpu")[0])
    except RunBusyError:
        sys.exit(REFUSED)


def journal():
    return [tuple(map(int, line.split())) for line in JOURNAL.read_text().splitlines()]


class Job:
    def __init__(self, ranks, *arguments):
        shared = {"WORLD_SIZE": str(ranks), "RUNMGR_STORE": f"{tempfile.mkdtemp(dir='.')}/store"}
        self.ranks = [
            Child(train, *arguments, env=shared | {"RANK": str(rank)}) for rank in range(ranks)
        ]

    @property
    def is_alive(self):
        return all(rank.is_alive for rank in self.ranks)

    @property
    def steps(self):
        return [step for pid, step in journal() if pid == self.ranks[0].pid]

    def hit(self, number, chance):
        """Every process, as a scheduler would; or one rank, without its workers."""
        if chance.random() < 0.5:
            for rank in self.ranks:
                rank.signal(number)
        elif (rank := chance.choice(self.ranks)).is_alive:
            os.kill(rank.pid, number)

    def wait(self):
        wait_until(lambda: not self.is_alive, 120, pause=0.005)
        if not self.steps and any(rank.code in (-9, -15) for rank in self.ranks):
            # The others may wait for it to join. Ending them is a launcher's job.
            for rank in self.ranks:
                if rank.is_alive:
                    rank.signal(signal.SIGKILL)
        results = [rank.wait() for rank in self.ranks]
        codes = {result.code for result in results}
        # A rank may fail only because another one was killed.
        assert codes <= {0, 75, REFUSED} or min(codes) < 0, "".join(r.err for r in results)
        return codes


def is_sound(checkpoint):
    with contextlib.suppress(DamagedCheckpointError):
        checkpoint.verify()
        return True
    return False


def damage(chance):
    """The newest checkpoint, if another is left to go back to."""
    sound = list(filter(is_sound, Run("run").checkpoints()))
    if len(sound) < 2:
        return False
    path = chance.choice(sorted(each for each in sound[-1].path.rglob("*") if each.is_file()))
    at, how = chance.randrange(path.stat().st_size), chance.random()
    if how < 0.7:
        flip_bit(path, at, 1 << chance.randrange(8))
    elif how < 0.9:
        os.truncate(path, at)
    else:
        path.unlink()
    return True


def torment(start, chance, kinds, done, most):
    """One run, from nothing to its end, adding to `done` the faults that it meets."""
    JOURNAL.write_text("")
    while True:
        job, kind = start("run"), chance.choice(kinds) if done.total() < most else None
        if kind is None:
            assert job.wait() == {0}
            return
        if kind == "rival" or chance.random() < 0.8:  # Or else while it is starting.
            wait_until(lambda job=job: job.steps or not job.is_alive, pause=0.005)
        time.sleep(chance.uniform(0, 0.15))
        jobs, was_alive = [job], job.is_alive
        if kind == "rival" and was_alive:
            jobs.append(rival := start("run"))
            wait_until(lambda rival=rival: len(rival.steps) > 3 or not rival.is_alive)
        number = signal.SIGTERM if kind == "SIGTERM" else signal.SIGKILL
        had_begun = bool(job.steps)
        for each in jobs:
            each.hit(number, chance)
        codes = [each.wait() for each in jobs]
        if kind == "SIGTERM" and had_begun:
            assert Run("run").step == job.steps[-1], "SIGTERM lost a step"
        writers = [pid for pid, _ in itertools.groupby(pid for pid, _ in journal()[-500:])]
        assert len(writers) == len(set(writers)), "two jobs trained at once"
        end_children()
        if {0} in codes:
            return
        if was_alive:
            done["SIGKILL" if kind == "damage" and not damage(chance) else kind] += 1


def chaos(faults, ranks, seed, kinds=FAULTS, epochs=10):
    """Runs in the working directory. Returns the faults met, and how many runs met them."""
    chance, splits, done, runs = random.Random(seed), digits.load_splits(), Counter(), 0

    def start(path):
        return Job(ranks, path, splits, chance.choice([0, 1, 2]), epochs)

    JOURNAL.touch()
    assert start("unbroken").wait() == {0}
    while done.total() < faults:
        torment(start, chance, kinds, done, faults)
        assert outcome("run") == outcome("unbroken"), "the run ended differently"
        assert curve("run", "loss") == curve("unbroken", "loss"), "its curve differs"
        assert not list(Path("run").rglob(".runmgr-*")), "leftovers remain"
        shutil.rmtree("run")
        runs += 1
    return done, runs


def main():
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="in all")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for ranks in options.ranks:
        os.chdir(folder := tempfile.mkdtemp(prefix="runmgr-chaos-"))
        print(f"ranks={ranks}, in {folder}, which is kept if anything goes wrong", flush=True)
        try:
            done, runs = chaos(options.faults // len(options.ranks), ranks, options.seed)
        finally:
            end_children()
        print(f"{done.total()} faults {dict(done)}: all {runs} runs ended bit-identical")
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
