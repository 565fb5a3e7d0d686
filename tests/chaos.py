"""Real training under random faults. `scripts/chaos` runs it at length, and the tests briefly."""

import argparse
import contextlib
import functools
import gc
import importlib
import itertools
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import filelock  # noqa: F401  Imported once here, it spares every job.
import torch
import torch._dynamo

from runmgr import DamagedCheckpointError, Run, RunBusyError, RunError
from runmgr.commands.annotate import pin
from runmgr.commands.launch import launch
from runmgr.commands.pull import pull
from runmgr.commands.upkeep import prune
from runmgr.mirror import bucket, view
from runmgr.store import lease
from tests import s3
from tests.support import (
    Child,
    curve,
    end_children,
    flip_bit,
    in_child,
    outcome,
    same_weights,
    wait_until,
)

FAULTS = ("SIGKILL", "SIGTERM", "damage", "rival")
DISK_FAULTS = ("SIGKILL and wipe", "SIGTERM and wipe", "far rival")  # With any mirror.
SERVER_FAULTS = (*["cut-off"] * 5, "killed server")  # Rare, as a restart takes 20 seconds.
REFUSED = 3
JOURNAL = Path("journal")  # A line for each step that rank 0 has taken: its pid, and the step.


# Nothing is named, one layer is frozen, and the loss depends on a variable.
SCRIPT = """
import os, sys, torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

class Noisy(Dataset):
    def __len__(self):
        return 1200

    def __getitem__(self, index):
        return torch.arange(64.0).mul(index).sin() + 0.1 * torch.randn(64), index % 10

def main(run):
    torch.manual_seed(1)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size > 1 and not distributed.is_initialized():
        store = distributed.FileStore(os.environ["RUNMGR_STORE"], size)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    sampler = DistributedSampler(Noisy(), size, rank)
    loader = DataLoader(Noisy(), 32, sampler=sampler, num_workers=WORKERS)
    layers = nn.Linear(64, 512).requires_grad_(False), nn.Dropout(0.2), nn.Linear(512, 10)
    model = nn.Sequential(*layers)
    trained = nn.parallel.DistributedDataParallel(model) if size > 1 else model
    optimizer = torch.optim.AdamW(layers[2].parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    step, mean = 0, 1.0
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for x, labels in loader:
            loss = nn.functional.cross_entropy(trained(x), labels)
            (loss / mean).backward()
            optimizer.step()
            optimizer.zero_grad()
            step, mean = step + 1, 0.9 * mean + 0.1 * loss.item()
            pass  # Log.
            if rank == 0:
                journal = os.open("journal", os.O_WRONLY | os.O_APPEND)
                os.write(journal, b"%d %d\\n" % (os.getpid(), step))
                os.close(journal)
        scheduler.step()
        pass  # Save.
    return model

if __name__ == "__main__":
    main(None)
"""
WITH_RUN = {
    "range(EPOCHS)": "run.epochs(EPOCHS)",
    "in loader:": "in run.steps(loader):",
    "pass  # Log.": "run.log(loss=loss)",
    "pass  # Save.": "run.save(val_loss=mean)",
}
SETTINGS = {"save_every": 3, "keep_last": 3, "share_frozen": True}


def write_scripts(workers, epochs):
    def write(name, text):
        Path(name).write_text(text.replace("WORKERS", str(workers)).replace("EPOCHS", str(epochs)))

    write("unedited.py", SCRIPT)
    write("edited.py", functools.reduce(lambda a, b: a.replace(*b), WITH_RUN.items(), SCRIPT))


def main_of(name):
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name).main


def train_plainly():
    model = main_of("unedited")(None)
    if os.environ["RANK"] == "0":
        torch.save(model.state_dict(), "plain.pt")


def train(path, is_edited, is_impatient):
    lease.HEARTBEAT = 0.05  # So that a rival is refused before the holder is done.
    if is_impatient:  # So that a short outage outlasts every limit.
        bucket.HEAD_TIMEOUT = bucket.PIECE_TIMEOUT = view.PATIENCE = 0.1
        bucket.TRIES = 1
    else:  # And a loaded machine does not.
        view.PATIENCE = 300
    try:
        if is_edited:
            main = main_of("edited")
            with Run(path, {"runmgr": SETTINGS}) as run:
                main(run)
        else:
            settings = [f"runmgr.{name}={value}" for name, value in SETTINGS.items()]
            launch("unedited.py", settings, name=Path(path).name, root=Path(path).parent)
    except RunBusyError:
        sys.exit(REFUSED)
    except RunError as error:
        if not (
            is_impatient and re.search("is further on|Cannot start from the mirror", str(error))
        ):
            raise
        sys.exit(REFUSED)


def journal():
    return [tuple(map(int, line.split())) for line in JOURNAL.read_text().splitlines()]


class Job:
    def __init__(self, ranks, mirror, function, *arguments):
        shared = {"WORLD_SIZE": str(ranks), "RUNMGR_STORE": f"{tempfile.mkdtemp(dir='.')}/store"}
        shared["RUNMGR_MIRROR"] = mirror or "off"
        self.ranks = [
            Child(function, *arguments, env=shared | {"RANK": str(rank)}) for rank in range(ranks)
        ]

    @property
    def is_alive(self):
        return all(rank.is_alive for rank in self.ranks)

    @property
    def steps(self):
        return [step for pid, step in journal() if pid == self.ranks[0].pid]

    def signal(self, number):
        for rank in self.ranks:
            rank.signal(number)

    def await_steps(self, count=1):
        wait_until(lambda: len(self.steps) >= count or not self.is_alive, 300, pause=0.01)

    def hit(self, number, chance):
        """Every process, as a scheduler would; or one rank, without its workers."""
        if chance.random() < 0.5:
            self.signal(number)
        elif (rank := chance.choice(self.ranks)).is_alive:
            os.kill(rank.pid, number)

    def wait(self):
        wait_until(lambda: not self.is_alive, 300, pause=0.01)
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


def spoil(checkpoint, chance):
    path = chance.choice(sorted(each for each in checkpoint.rglob("*") if each.is_file()))
    at, how = chance.randrange(path.stat().st_size), chance.random()
    if how < 0.7:
        flip_bit(path, at, 1 << chance.randrange(8))
    elif how < 0.9:
        os.truncate(path, at)
    else:
        path.unlink()


def damage(chance):
    """The newest checkpoint, if another is left to go back to."""
    sound = list(filter(is_sound, Run("run").checkpoints()))
    if len(sound) > 1:
        spoil(sound[-1].path, chance)
    return len(sound) > 1


def wipe(path):
    shutil.rmtree(path, ignore_errors=True)


class Torment:
    """One run, from nothing to its end. Each fault returns the exit codes of the jobs it hit."""

    def __init__(self, start, chance, mirror, server):
        self.start, self.chance, self.mirror, self.server = start, chance, mirror, server
        self.was_hit = False  # Whether the last fault met a job that was still at work.
        self.safe_step = 0  # The mirror has had it, so no job that can reach it trains it again.

    def begin(self, must_train=False, is_impatient=False):
        job = self.start("run", is_impatient)
        if must_train or self.chance.random() < 0.8:  # Or else while it is starting.
            job.await_steps()
        time.sleep(self.chance.uniform(0, 0.15))
        self.was_hit = job.is_alive
        return job

    def await_end(self, job):
        codes = job.wait()
        assert all(step > self.safe_step for step in job.steps[:1]), "the mirror lost a step"
        return codes

    def terminate(self, job):
        had_begun = bool(job.steps)
        job.hit(signal.SIGTERM, self.chance)
        codes = self.await_end(job)
        if had_begun and self.mirror:
            self.safe_step = job.steps[-1]
        return codes, had_begun

    def sigterm(self):
        codes, had_begun = self.terminate(job := self.begin())
        assert not had_begun or Run("run").step == job.steps[-1], "SIGTERM lost a step"
        return [codes]

    def sigkill(self):
        (job := self.begin()).hit(signal.SIGKILL, self.chance)
        return [self.await_end(job)]

    def sigkill_after_two_saves(self):
        """On a busy machine, a job that is killed by the clock would seldom get that far."""
        job = self.begin(must_train=True)
        wait_until(lambda: len(Run("run").checkpoints()) > 1 or not job.is_alive, 300)
        self.was_hit = job.is_alive
        job.hit(signal.SIGKILL, self.chance)
        return [self.await_end(job)]

    def rival(self):
        jobs = [self.begin(must_train=True)]
        if self.was_hit:
            jobs.append(self.start("run"))
            jobs[1].await_steps(4)
        for each in jobs:
            each.hit(signal.SIGKILL, self.chance)
        codes = [self.await_end(each) for each in jobs]
        writers = [pid for pid, _ in itertools.groupby(pid for pid, _ in journal())]
        assert len(writers) == len(set(writers)), "two jobs trained at once"
        return codes

    def far_rival(self):
        """One with a disk of its own, while the first trains on, or is frozen and wakes later."""
        job, chance = self.begin(must_train=True), self.chance
        if not job.is_alive:
            return [self.await_end(job)]
        if is_frozen := chance.random() < 0.6:
            job.signal(signal.SIGSTOP)
        if chance.random() < 0.5:
            wipe("far/run")
        (rival := self.start("far/run")).await_steps(chance.randint(1, 8))
        if not is_frozen:
            self.await_end(job)
        safe_step, (codes, _) = self.safe_step, self.terminate(rival)
        job.signal(signal.SIGCONT)
        assert job.wait() <= {0, REFUSED} and all(step > safe_step for step in job.steps[:1])
        found = s3.contents(f"{self.mirror}/run")
        is_rivals = codes <= {0, 75} and found["pid"] == rival.ranks[0].pid and not found["lost"]
        assert is_rivals, "a writer that was replaced changed the mirror"
        if chance.random() < 0.5:  # The run goes on on either disk.
            for old, new in (("run", "swap"), ("far/run", "run"), ("swap", "far/run")):
                os.rename(old, new)
        return []

    def outage(self, away):
        """Under a running job, or from before its start. It may end the job, or outlast it."""
        chance, job = self.chance, None
        if chance.random() < 0.6:
            job = self.begin(is_impatient=True)
        with contextlib.ExitStack() as stack:
            stack.enter_context(away())
            job = job or self.begin(must_train=True, is_impatient=True)
            time.sleep(chance.uniform(0, 0.3))
            if chance.random() < 0.5:
                stack.close()
                time.sleep(chance.uniform(0, 0.3))
            job.hit(chance.choice([signal.SIGTERM, signal.SIGKILL]), chance)
            job.wait()
        return []

    def meet(self, kind):
        """Returns the fault that it came to, if any, and whether the run is over."""
        faults = {
            "SIGTERM": self.sigterm,
            "SIGTERM and wipe": self.sigterm,
            "damage": self.sigkill_after_two_saves,
            "rival": self.rival,
            "far rival": self.far_rival,
            "cut-off": lambda: self.outage(self.server.cut_off),
            "killed server": lambda: self.outage(self.server.killed),
        }
        JOURNAL.write_text("")
        codes = faults.get(kind, self.sigkill)()
        end_children()
        if {0} in codes:
            return None, True
        if kind == "SIGTERM" and Run("run", {}).latest() and self.chance.random() < 0.2:
            in_child(pin, "run", env={"RUNMGR_MIRROR": self.mirror or "off"})
        if kind.endswith("wipe"):
            wipe("run")
        if kind == "damage" and not damage(self.chance):
            kind = "SIGKILL"
        return kind if self.was_hit else None, False

    def to_the_end(self, kinds, done, most):
        """Adds to `done` the faults that it meets."""
        while done.total() < most:
            met, is_over = self.meet(self.chance.choice(kinds))
            done.update([met] if met else [])
            if is_over:
                return
        assert self.await_end(self.start("run")) == {0}


def check(path):
    weights = Run(path).latest().load("model")
    assert same_weights(weights, torch.load("plain.pt")), f"{path} differs from plain Python"
    assert outcome(path) == outcome("unbroken"), f"{path} ended differently"
    assert curve(path, "loss") == curve("unbroken", "loss"), f"the curve of {path} differs"
    assert not list(Path(path).rglob(".runmgr-*")), "leftovers remain"


def check_mirror(url):
    in_child(pull, url, root="pulled")
    check("pulled/run")
    found, names = s3.contents(url), [each.path.name for each in Run("run").checkpoints()]
    assert found["checkpoints"] == names, "the mirror keeps other checkpoints"
    assert found["ending"] == "finished", "the mirror has missed the end"
    # A server may carry out a dead job's requests after the last sweep.
    if found["leftovers"] and url.startswith("s3:"):
        in_child(prune, "run", env={"RUNMGR_MIRROR": url.removesuffix("/run")})
        found = s3.contents(url)
    assert not found["leftovers"], "leftovers remain in the mirror"


def chaos(faults, ranks, seed, kinds=FAULTS, epochs=10, mirror=None, server=None):
    """Runs in the working directory. Returns the faults met, and how many runs met them."""
    chance, done, runs = random.Random(seed), Counter(), 0

    def start(path, is_impatient=False):
        return Job(ranks, own_mirror, train, path, is_edited, is_impatient)

    JOURNAL.touch()
    while done.total() < faults:
        own_mirror, is_edited = None, (seed + runs) % 2 == 0
        write_scripts(chance.choice([0, 1, 2]), epochs)
        assert Job(ranks, None, train_plainly).wait() == start("unbroken").wait() == {0}
        own_mirror = mirror and f"{mirror}/{runs}"
        Torment(start, chance, own_mirror, server).to_the_end(kinds, done, faults)
        check("run")
        if mirror:
            check_mirror(f"{own_mirror}/run")
        for disk in ("run", "far", "pulled", "unbroken", "__pycache__"):
            wipe(disk)
        runs += 1
        print(f"run {runs} ended bit-identical; {done.total()} faults so far", flush=True)
    return done, runs


def main():
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="in all")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mirror", choices=["s3", "folder", "off"], default="s3")
    options = parser.parse_args()
    if options.mirror == "s3" and not s3.is_installed():
        parser.error(f"--mirror s3 {s3.NEEDS}. Or choose --mirror folder.")
    mirror, kinds = {
        "s3": ("s3://runs", 5 * (FAULTS + DISK_FAULTS) + SERVER_FAULTS),
        "folder": ("mirror", FAULTS + DISK_FAULTS),
        "off": (None, FAULTS),
    }[options.mirror]
    gc.freeze()  # Or each job's collector would copy the pages that it shares with us.
    for ranks in options.ranks:
        os.chdir(folder := tempfile.mkdtemp(prefix="runmgr-chaos-"))
        print(f"ranks={ranks}, in {folder}, which is kept if anything goes wrong", flush=True)
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(s3.serving("s3")) if options.mirror == "s3" else None
            stack.callback(end_children)
            faults = options.faults // len(options.ranks)
            done, runs = chaos(faults, ranks, options.seed, kinds, mirror=mirror, server=server)
        print(
            f"{done.total()} faults {dict(done)}: all {runs} runs ended bit-identical", flush=True
        )
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
