"""A script under `runmgr launch`, beside the same under plain `python`, each in a new interpreter.

A script calls `tick()` in each step, where it may be stopped, and ends with `finish(...)`.
"""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from runmgr import Run
from runmgr.store.record import read_record
from tests.adopting import preloaded
from tests.support import TORCHRUN, has_warned, write

COMMON = """
import hashlib, os, random, signal, socket, sys, time
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

def seed(value=1):
    random.seed(value), np.random.seed(value), torch.manual_seed(value)

class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        x = torch.rand(4) + index / 16 + float(np.random.normal()) * random.random()
        return x, x.sum(0, keepdim=True).sin()

def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))

def serve_on_loopback(stores=[]):
    # torch's own store would listen on every interface. It shares one that is already there.
    if os.environ.get("LOCAL_RANK", "0") == "0" and "TORCHELASTIC_RUN_ID" not in os.environ:
        listener = socket.create_server(("127.0.0.1", int(os.environ.get("MASTER_PORT", 0))))
        os.environ["MASTER_PORT"] = str(port := listener.getsockname()[1])
        options = dict(multi_tenant=True, master_listen_fd=listener.detach())
        options |= dict(wait_for_workers=False, use_libuv=torch.__version__ >= "2.13")
        stores.append(torch.distributed.TCPStore("127.0.0.1", port, is_master=True, **options))

def tick(process=0):
    if os.environ.get("STOP") and os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
        name, left = os.environ["STOP"].split()
        os.environ.update(STOP=f"{name} {int(left) - 1}")  # In a way that runmgr does not see.
        if left == "1":
            os.kill(process, signal.Signals[name])  # With 0, the whole group.
            time.sleep(0.5)  # For a launcher to pass it on.

def finish(*values):
    values = [list(v.state_dict().values()) if isinstance(v, nn.Module) else v for v in values]
    values = [[t.tolist() for t in v] if isinstance(v, list) else v for v in values]
    if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0":
        with open("result", "w") as file:
            file.write(repr([values, torch.rand(1).item(), random.random(), np.random.rand()]))
    if torch.distributed.is_initialized() and "runmgr" not in sys.modules:
        time.sleep(0.5)  # Plain torch aborts if it exits before gloo has freed its last collective.
"""
ON_TWO_RANKS = "-c", TORCHRUN, "--nproc-per-node=2"
STOPS = {"SIGTERM": (75,), "SIGKILL": (-9,)}


TORCH = "torch", "torch._dynamo"


def start(folder, *words, stop="", imported=()):
    if imported:
        return preloaded.run(imported, folder, [*map(str, words)], {"STOP": stop})
    return subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=folder,
        env=os.environ | {"STOP": stop, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=300,
    )


def runmgr(*words, stop="", codes=(0,), imported=()):
    done = start("ours", "-m", "runmgr", *words, stop=stop, imported=imported)
    assert done.returncode in codes, done.stdout + done.stderr
    return done.stdout + done.stderr


def lay_out(script, **more):
    for folder in ("plain", "ours"):
        write(f"{folder}/common.py", COMMON)
        write(f"{folder}/train.py", "from common import *\n" + textwrap.dedent(script))
        for name, text in more.items():
            write(f"{folder}/{name}", text)


def plain(*arguments, launcher=(), imported=()):
    done = start("plain", *launcher, "train.py", *arguments, imported=imported)
    assert done.returncode == 0, done.stderr
    return Path("plain/result").read_text()


def record(name="job"):
    return read_record(Run(f"ours/runs/{name}")._folder)


def assert_same_bits(
    *arguments, stops=("SIGTERM 6", "SIGKILL 4"), options=(), launcher=(), imported=()
):
    """Returns all that the attempts printed.

    With `imported` libraries, only the last attempt has a new interpreter, and the rest are forks.
    """
    expected = plain(*arguments, launcher=launcher, imported=imported)
    command = "launch", "train.py", "--name=job", *options, "runmgr.save_every=3", "--", *arguments
    said = "".join(
        runmgr(*command, stop=stop, codes=STOPS[stop.split()[0]], imported=imported)
        for stop in stops
    )
    said += runmgr(*command)
    assert Path("ours/result").read_text() == expected, said
    assert not has_warned(said), said
    assert [each.verdict for each in record().attempts[1:]] == ["exact"] * len(stops), said
    assert record().attempts[-1].ending == "finished"
    return said
