"""Scripts that know nothing of runmgr, and have loops of their own."""

import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

from runmgr import Run
from tests.adopting.beside_python import (
    ON_TWO_RANKS,
    TORCH,
    assert_same_bits,
    lay_out,
    plain,
    record,
    runmgr,
    start,
)

pytestmark = pytest.mark.slow

CLASSIC = """
import argparse
from tqdm import tqdm

def train_one_epoch(model, loader, optimizer):
    total = 0.0
    for i, (x, y) in enumerate(tqdm(loader), 1):
        loss = (model(x) - y).square().mean() / i
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
        tick()
    return total

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--persistent", action="store_true")
    args = parser.parse_args()
    seed()
    options = dict(num_workers=args.workers, persistent_workers=args.persistent)
    loader, held_out = (DataLoader(Noisy(), 4, True, **options) for _ in range(2))
    model, totals = network(), ()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for epoch in range(1, args.epochs + 1):
        model.train()
        totals += (epoch, train_one_epoch(model, loader, optimizer))
        model.eval()
        with torch.no_grad():
            for x, y in held_out:
                totals += (model(x).sum().item(),)
        scheduler.step()
    finish(model, totals)

if __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize("options", ["", "--workers=2", "--workers=2 --persistent"])
def test_epochs_and_batches(options):
    lay_out(CLASSIC)
    said = assert_same_bits(*options.split(), imported=TORCH if options else ())
    assert "epochs at train.py:29, steps at train.py:8; keeping model, optimizer" in said


def test_the_commands_work_on_such_a_run():
    lay_out(CLASSIC)
    runmgr("launch", "train.py", "--", "--epochs", "3")
    assert Path("ours/result").read_text() == plain("--epochs", "3")
    assert "already finished" in runmgr("launch", "train.py", "--", "--epochs=3")
    runmgr("resume", "train_epochs=3", "--", "--epochs", "5")
    assert Path("ours/result").read_text() == plain("--epochs", "5")
    run = Run("ours/runs/train_epochs=3")
    assert (run.step, run.epoch, run.hparams.epochs) == (20, 4, 5)
    assert [row["step"] for row in run.metrics()] == [1, 10, 20]
    assert "finished" in runmgr("ls")
    assert "loss" in runmgr("plot", "train_epochs=3")
    assert " 12 " in runmgr("history", "train_epochs=3")
    runmgr("export", "train_epochs=3", "-o", "weights.safetensors")
    assert "0.weight" in load_file("ours/weights.safetensors")
    runmgr("fork", "train_epochs=3", "--name=longer", "--", "--epochs=6")
    runmgr("resume", "longer")
    assert Path("ours/result").read_text() == plain("--epochs", "6")


SHAPES = {
    "shards, generators and a table": """
        import pandas

        def rows(shard):
            with open(f"{shard}.txt") as file:
                for line in file:
                    yield torch.rand(4, 4) + float(line)

        seed()
        for shard in range(9):
            np.savetxt(f"{shard}.txt", np.arange(4) / (shard + 1))
        model, history = network(), pandas.DataFrame(columns=["step", "loss"])
        optimizer = torch.optim.Adam(model.parameters())
        batches = rows(shard := 0)
        for step in range(16):
            while (x := next(batches, None)) is None:
                shard += 1
                batches = (2 * each for each in rows(shard))
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            history.loc[step] = step, loss.item()
            tick()
        finish(model, history.to_csv())
    """,
    "while with accumulation": """
        seed()
        model, step = network(), 0
        optimizer = torch.optim.Adam(model.parameters())
        batches = iter(loader := DataLoader(Noisy(), 4, True, num_workers=1))
        while step < 14:
            for _ in range(2):
                try:
                    x, y = next(batches)
                except StopIteration:
                    x, y = next(batches := iter(loader))
                (model(x) - y).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            tick()
        else:
            step = -step
        finish(model, step)
    """,
    "count, by hand, and exit": """
        import itertools, sys
        seed()
        weights = torch.randn(4, requires_grad=True)
        for step in itertools.count(5):
            (weights * torch.randn(4)).sum().square().backward()
            with torch.no_grad():
                weights -= weights.grad / step / 10
                weights.grad = None
            tick()
            if step == 20:
                finish([weights])
                sys.exit()
    """,
    "phases in methods of another module": """
        from parts.solver import Solver
        seed()
        solver = Solver()
        solver.fit(2)
        torch.save(solver.model.state_dict(), "first.pt")
        solver.optimizer = torch.optim.SGD(solver.model.parameters(), 0.01, momentum=0.9)
        solver.fit(3)
        finish(solver.model, list(torch.load("first.pt").values()))
    """,
    "while over epochs, and break": """
        seed()
        model, epoch, step = network(), 0, 0
        optimizer = torch.optim.Adam(model.parameters())
        sampler = DistributedSampler(Noisy(), 1, 0)  # With no set_epoch, as in plain Python.
        while epoch < 4:
            epoch += 1
            for x, y in DataLoader(Noisy(), 4, sampler=sampler):
                (model(x) - y).square().mean().backward()
                optimizer.step()
                tick()
                if (step := step + 1) == 14:
                    break
        finish(model, epoch, step)
    """,
    "compiled": """
        seed()
        model = network()
        optimizer = torch.optim.Adam(model.parameters())

        def update(x, y):
            (model(x) - y).square().mean().backward()
            optimizer.step()

        fast = torch.compile(update, backend="eager")
        for x, y in list(DataLoader(Noisy(), 4)) * 4:
            fast(x, y)
            tick()
        finish(model)
    """,
    "its own handler": """
        seed()
        model, is_asked = network(), []
        signal.signal(signal.SIGTERM, lambda *_: is_asked.append(1))
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(16):
            model(torch.randn(4, 4)).square().mean().backward()
            optimizer.step()
            tick()
            if is_asked:
                break
        finish(model)
    """,
}
SOLVER = """
from common import *

class Solver:
    def __init__(self):
        self.model, self.loader = network(), DataLoader(Noisy(), 4, True)
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def learn(self, batch):
        (self.model(batch[0]) - batch[1]).square().mean().backward()
        self.optimizer.step()
        tick()

    def train(self):
        for batch in self.loader:
            self.learn(batch)

    def fit(self, epochs):
        for _ in range(epochs):
            self.train()
"""


@pytest.mark.parametrize("shape", SHAPES)
def test_other_shapes_of_loop(shape):
    lay_out(SHAPES[shape], **{"parts/solver.py": SOLVER})
    assert_same_bits(stops=("SIGTERM 6", "SIGKILL 5", "SIGTERM 2"), imported=TORCH)
    assert not list(Path("ours").rglob("solver*.pyc"))


def test_a_loop_whose_inner_loop_is_another_methods_has_steps_and_is_saved():
    script = """
        class Plain:
            def update(self):
                model(torch.randn(4, 4)).square().mean().backward()
                optimizer.step()

        class Meta:
            def update(self):
                for task in range(3):
                    Plain().update()

        seed()
        model, method = network(), Plain()
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(14):
            method.update()
            tick()
        finish(model)
    """
    lay_out(script)
    said = assert_same_bits(stops=("SIGTERM 4", "SIGKILL 4"), imported=TORCH)
    assert "resuming at step 4" in said
    assert [each.step for each in Run("ours/runs/job").checkpoints()][-2:] == [12, 14]


HABITS = """
import datetime, glob, time
seed()
folder = f"out/{datetime.datetime.now():%H%M%S%f}"
os.makedirs(folder)
model, start, best = network(), 0, 9.0
optimizer = torch.optim.Adam(model.parameters())
if glob.glob("*.pt"):
    model.load_state_dict((saved := torch.load("last.pt"))["model"])
    start = saved["epoch"] + 1
log = open(f"{folder}/log.txt", "w")
print("epoch loss", file=log)
for epoch in range(start, start + 4):
    for x, y in DataLoader(Noisy(), 4, True):
        (loss := (model(x) - y).square().mean() * (1 + start)).backward()
        optimizer.step()
        print(epoch, loss.item(), file=log, flush=True)
        tick()
    torch.save({"model": model.state_dict(), "epoch": epoch}, "next.tmp")
    os.replace("next.tmp", "last.pt")
    if not epoch:
        torch.save(model.state_dict(), f"{folder}/early.pt")
log.close()
finish(model, open(f"{folder}/log.txt").read(), list(torch.load(f"{folder}/early.pt").values()))
"""


def test_its_own_checkpoints_log_and_dated_folder_survive():
    lay_out(HABITS)
    assert_same_bits(stops=("SIGTERM 6", "SIGKILL 5"), imported=TORCH)
    assert len(list(Path("ours/out").iterdir())) == 1


NAMES_FROM_THE_CLOCK = """
import argparse, datetime, uuid

def shard(start):
    return f"shard{start}"

parser = argparse.ArgumentParser()
parser.add_argument("--number", default=time.time_ns())
now, start, own = datetime.datetime.now(), time.time_ns(), uuid.uuid4()
names = [f"{now:%S%f}", str(now), "at %d" % start, "{}_".format(start), own.hex[:9]]
names += [uuid.uuid4().hex, f"n{parser.parse_args().number}"]
beside = f"{os.getpid()}/{start}"
for name in names:
    os.makedirs(f"out/{name}", exist_ok=True)
began, start = start, os.getpid()
assert shard(start)[5:] == f"{start}" == beside.split("/")[0] == repr(os.getpid())
assert began > float(open("began").read() if os.path.exists("began") else 0)
open("began", "w").write(repr(time.time_ns()))
seed()
model = network()
optimizer = torch.optim.Adam(model.parameters())
for step in range(8):
    model(torch.randn(4, 4)).square().mean().backward()
    optimizer.step()
    tick()
finish(model, len(os.listdir("out")))
"""


def test_a_name_from_the_clock_stays_however_it_is_made_and_the_rest_is_todays():
    lay_out(NAMES_FROM_THE_CLOCK)
    assert_same_bits(stops=("SIGTERM 3",), imported=TORCH)


ODD_HABITS = """
import pathlib, sys

class Tee:
    def __init__(self, stream):
        self.stream, self.file = stream, open("all.txt", "a")

    def write(self, text):
        self.stream.write(text), self.file.write(text)

    def flush(self):
        self.stream.flush()

sys.stdout, sys.stderr = Tee(sys.stdout), Tee(sys.stderr)
seed()
pathlib.Path(f"empty/{time.time_ns()}").mkdir(parents=True)
os.makedirs("settings")
pathlib.Path("settings/rate.txt").write_text("0.1")
model = network()
optimizer = torch.optim.Adam(model.parameters())
for step in range(14):
    model(torch.randn(4, 4)).square().mean().backward()
    optimizer.step()
    tick()
for step in range(0):
    optimizer.step()
finish(model, len(os.listdir("empty")))
"""


def test_streams_of_its_own_folders_that_must_be_new_and_a_phase_with_no_steps():
    lay_out(ODD_HABITS)
    assert "warning" not in assert_same_bits(stops=("SIGTERM 6", "SIGKILL 5"), imported=TORCH)


ONLY_ONCE = """
import glob, itertools
seed()
model = network()
optimizer = torch.optim.Adam(model.parameters())
open("lock", "x").close()
os.symlink("lock", "link")
for step in range(1, 15):
    model(torch.randn(4, 4)).square().mean().backward()
    optimizer.step()
    os.mkdir(f"step{step}")
    with open(f"{step}.txt", "x") as file:
        file.write(str(step))
    if step > 1:
        os.remove(f"{step - 1}.txt")
    if step in (1, 14):  # It takes the first free name.
        for number in itertools.count():
            try:
                with open(f"{number}.sample", "x") as file:
                    file.write(str(step))
                break
            except FileExistsError:
                pass
    tick()
finish(model, {name: open(name).read() for name in sorted(glob.glob("*.[ts][xa]*"))})
"""


def test_what_a_kill_repeats_is_no_error_but_a_name_that_was_taken_before_stays_so():
    lay_out(ONLY_ONCE)
    assert_same_bits(stops=("SIGTERM 3", "SIGKILL 2", "SIGTERM 1", "SIGKILL 4"), imported=TORCH)
    assert Path("ours/0.sample").read_text() == "1"


def test_a_rehearsal_compares_with_plain_python_and_leaves_no_file():
    lay_out(HABITS)
    said = runmgr("rehearse", "train.py")
    assert "resumes exactly" in said
    assert "same as under plain python" in said
    assert {path.name for path in Path("ours").rglob("*.*") if path.suffix != ".pyc"} == {
        "common.py",
        "train.py",
    }


def test_a_rehearsal_notices_a_script_that_trains_otherwise_under_runmgr():
    threads = "torch.randn(4, 4) * min(__import__('threading').active_count(), 2)"
    lay_out(SHAPES["its own handler"].replace("torch.randn(4, 4)", threads))
    assert "than under plain python" in runmgr("rehearse", "train.py", codes=(1,))


def test_a_script_with_no_seed_is_seeded_with_0():
    lay_out(CLASSIC.replace("    seed()\n", ""))
    runmgr("launch", "train.py")
    start("plain", "-c", "import common, train; common.seed(0); train.main()")
    assert Path("ours/result").read_text() == Path("plain/result").read_text()


def test_hydras_config_and_tensorboards_scalars_are_the_runs():
    script = """
        import hydra
        from torch.utils.tensorboard import SummaryWriter

        @hydra.main(config_path=".", config_name="config", version_base="1.3")
        def main(config):
            seed(config.seed)
            model, writer = network(), SummaryWriter()
            optimizer = torch.optim.SGD(model.parameters(), config.optim.lr)
            for step in range(12):
                (loss := model(torch.randn(4, 4)).square().mean()).backward()
                optimizer.step()
                writer.add_scalar("train/loss", loss, step)
                writer.add_scalar("speed", os.getpid(), step)
                tick()
            finish(model)

        main()
    """
    lay_out(script, **{"config.yaml": "{seed: 3, optim: {lr: 0.1}}"})
    assert_same_bits("optim.lr=0.01")
    run = Run("ours/runs/job")
    assert run.hparams.to_dict() == {"seed": 3, "optim": {"lr": 0.01}}
    assert [row["step"] for row in run.metrics() if "train/loss" in row] == list(range(1, 13))


GATHERING = """
    seed()
    model, data = network(), torch.randn(3, 2, 4)
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(2):
        found = []
        for x in data:
            (y := model(x)).square().mean().backward()
            optimizer.step()
            found.append(y.detach())
        targets = torch.cat(found)
        for x in data:
            (model(x) - targets.mean()).square().mean().backward()
            optimizer.step()
            tick()
    finish(model)
"""


def test_code_that_needs_a_finished_loops_tensors_gets_them():
    lay_out(GATHERING)
    assert_same_bits(stops=("SIGTERM 2", "SIGTERM 3"), imported=TORCH)


def test_a_traceback_has_the_scripts_own_lines():
    lay_out(SHAPES["while with accumulation"].replace("step += 1", "step += 1 + 0 // (3 - step)"))
    said = runmgr("launch", "train.py", codes=(1,))
    assert 'train.py", line 16' in said
    assert "step += 1 + 0 // (3 - step)" in said


def test_training_with_no_loop_of_its_own_is_told_at_once():
    script = """
        import functools
        model = network()
        def learn(total, _):
            print("step", flush=True)
            model(torch.randn(4, 4)).sum().backward()
        functools.reduce(learn, range(100), 0)
    """
    lay_out(script)
    said = runmgr("launch", "train.py", codes=(2,))
    assert said.count("step\n") == 1
    assert "trains at train.py:7, called from train.py:8" in said
    assert "run.steps(loader)" in said


RANKS = """
import sys
import torch.distributed as dist
from torch.distributed import destroy_process_group

def work(rank, workers, spawned):
    if spawned:
        os.environ["RANK"] = str(rank)
    dist.init_process_group("gloo", spawned, rank=rank, world_size=2)
    seed(7 + rank)
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.Adam(model.parameters())
    sampler = DistributedSampler(Noisy())
    options = dict(num_workers=workers, persistent_workers=workers > 0)
    loader = DataLoader(Noisy(), 2, sampler=sampler, **options)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        for x, y in loader:
            (model(x) - y).square().mean().backward()
            optimizer.step()
            tick()
    finish(model)
    destroy_process_group()

if __name__ == "__main__":
    if "RANK" in os.environ:
        serve_on_loopback()
        work(int(os.environ["RANK"]), int(sys.argv[1]), None)
    else:
        meeting = f"file://{os.getcwd()}/meeting{os.getpid()}"
        torch.multiprocessing.spawn(work, (int(sys.argv[1]), meeting), 2)
"""


@pytest.mark.parametrize("workers", ["0", "2"])
def test_ddp_that_the_script_sets_up(workers):
    lay_out(RANKS)
    assert_same_bits(workers, options=["--nproc=2"], launcher=ON_TWO_RANKS)


def test_ranks_that_it_spawns_are_stopped_by_a_signal_to_their_parent_alone(monkeypatch):
    monkeypatch.setenv("WEIGHT", "0.5")
    dated = 'os.makedirs(f"out/{time.time()}", exist_ok=True); '
    dated += 'os.environ["WEIGHT"] += str(os.getpid()); meeting ='
    lay_out(RANKS.replace("tick()", "tick(os.getppid())").replace("meeting =", dated))
    assert_same_bits("0", stops=("SIGTERM 6", "SIGTERM 2"))
    assert len(os.listdir("ours/out")) == 1
    assert record().attempts[0].ranks == 2
    assert record().environment == {"WEIGHT": "0.5"}  # As the parent was given it, and read it.
