"""What a script can do under plain `python`, it can do under `launch`."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.adopting.beside_python import TORCH, assert_same_bits, lay_out, plain, runmgr

TRAINING = """
seed()
model, seen = network(), []
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in DataLoader(Noisy(), 2):
    (model(x) - y).square().mean().backward()
    optimizer.step()
    seen.append(repr(use()))
    tick()
finish(model, tuple(seen))
"""
STOPS = "SIGTERM 3", "SIGKILL 4"


def test_the_functions_that_runmgr_wraps_behave_as_their_originals():
    lay_out(
        """
import functools, pickle, shutil, tempfile

class Storage:
    opener, move, remove, seed = open, os.rename, os.remove, random.seed

def use():
    storage, folder = Storage(), tempfile.mkdtemp(dir=".")
    storage.opener(f"{folder}/a", "w").close()
    storage.move(f"{folder}/a", f"{folder}/b")
    storage.remove(f"{folder}/b")
    storage.seed(3)
    functions = open, os.remove, torch.save, torch.seed
    copies = pickle.loads(pickle.dumps([functools.partial(each) for each in functions]))
    are_same = [copy.func is each for copy, each in zip(copies, functions)]
    return os.listdir(folder), are_same, {os.unlink, os.mkdir} <= os.supports_dir_fd

os.symlink(__file__, link := tempfile.mktemp(dir="."))
shutil.copy2(link, f"{link}.copy", follow_symlinks=False)
"""
        + TRAINING
    )
    assert_same_bits(stops=STOPS, imported=TORCH)


def test_its_own_patch_outlasts_one_of_runmgrs():
    lay_out(
        """
open("written", "w").close()  # A resume hides this from the set-up, by wrapping `listdir`.
os.listdir = lambda path, original=os.listdir: ["own"] if path == "data" else original(path)
use = lambda: os.listdir("data")
"""
        + TRAINING
    )
    assert_same_bits(stops=STOPS, imported=TORCH)


def test_it_is_the_main_module_until_the_process_ends():
    lay_out(
        """
import atexit, pickle, threading

class Own:
    pass

def save(name):
    with open(name, "wb") as file:
        pickle.dump(Own(), file)

def use():
    return type(__builtins__), type(__loader__), __package__, __spec__ and __spec__.name

atexit.register(save, "at_exit")
threading.Thread(target=lambda: (threading.main_thread().join(), save("in_a_thread"))).start()
"""
        + TRAINING
    )
    expected = plain()
    runmgr("launch", "train.py")
    assert Path("ours/result").read_text() == expected
    for name in ("at_exit", "in_a_thread"):
        assert Path("ours", name).read_bytes() == Path("plain", name).read_bytes()


SWAPPED = {
    "by choice": """
torch.__future__.set_swap_module_params_on_conversion(True)

def use():
    return model.double().float()[0].weight.sum().item()
""",
    "quantized": """
from torchao.quantization import Int8WeightOnlyConfig, quantize_

seed(), quantize_(teacher := nn.Sequential(nn.Linear(32, 32)), Int8WeightOnlyConfig())

def use():
    return teacher.to("cpu")(torch.randn(1, 32)).sum().item()
""",
}


@pytest.mark.parametrize("kind", SWAPPED)
def test_torch_can_swap_its_weights(kind):
    if kind == "quantized" and not find_spec("torchao"):
        pytest.skip("torchao is not installed")
    lay_out(SWAPPED[kind] + TRAINING + "use()")
    assert_same_bits(stops=STOPS, imported=TORCH)
