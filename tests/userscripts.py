"""Two scripts as people have them, and the same two with only their loops' lines changed."""

from tests.support import write

_MODEL = """
    torch.manual_seed(args.seed)
    data = torch.utils.data.TensorDataset(torch.randn(24, 3), torch.randn(24, 1))
    loader = torch.utils.data.DataLoader(data, 4, shuffle=args.shuffle)
    layers = torch.nn.Linear(3, 8), torch.nn.Dropout(args.dropout), torch.nn.Linear(8, 1)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
"""
_PLAIN_LOOP = """
    for epoch in range(args.epochs):
        for x, y in loader:
            step(model, optimizer, x, y)
    finish(model, args)
"""
_LOOP = """
    with runmgr.Run(hparams=args) as run:
        run.restore(model=model, optimizer=optimizer)
        for epoch in run.epochs(args.epochs):
            for x, y in run.steps(loader):
                step(model, optimizer, x, y)
                helper.tick(run)
    finish(model, args)
"""
_HEAD = """
import os, torch, runmgr, helper

def step(model, optimizer, x, y):
    optimizer.zero_grad()
    (model(x) - y).square().mean().backward()
    optimizer.step()

def finish(model, args):
    helper.after()
    torch.save(model.state_dict(), args.out)
"""
_ARGPARSE = """
import argparse

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dropout", type=float, default=0.2)
    parser.add_argument("--no-shuffle", dest="shuffle", action="store_false")
    parser.add_argument("--out", default="final.pt")
    parser.add_argument("--note")
    args = parser.parse_args()
"""
_HYDRA = """
import hydra

@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(args):
"""
CONFIG = """
lr: 0.01
epochs: 3
seed: 0
dropout: 0.2
shuffle: true
note: null
paths:
  output: ${hydra:runtime.output_dir}
started: ${now:%H-%M-%S-%f}
out: ${paths.output}/final.pt
hydra:
  job: {chdir: true}
"""
# What a test does to a script from outside, by way of its environment.
HELPER = """
import os, signal

def tick(run):
    if str(run.step) == os.environ.get("STOP_AT"):
        signal.raise_signal(int(os.environ.get("SIGNAL", signal.SIGTERM)))

def after():
    if os.environ.get("STOP_AT") == "after":
        signal.raise_signal(signal.SIGTERM)
"""
KINDS = ("argparse", "hydra")


def source(kind, is_plain=False):
    start = _ARGPARSE if kind == "argparse" else _HYDRA
    loop = _PLAIN_LOOP if is_plain else _LOOP
    return _HEAD + start + _MODEL + loop + "\nif __name__ == '__main__':\n    main()\n"


def write_script(kind, folder="."):
    write(f"{folder}/train.py", source(kind))
    write(f"{folder}/helper.py", HELPER)
    if kind == "hydra":
        write(f"{folder}/conf/config.yaml", CONFIG)


def arguments(kind, **values):
    if kind == "hydra":
        return [f"{key}={value}" for key, value in values.items()]
    return [word for key, value in values.items() for word in (f"--{key}", str(value))]
