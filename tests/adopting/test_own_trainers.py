"""Scripts that know nothing of runmgr, and leave their loop to a framework."""

from importlib.util import find_spec

import pytest

from runmgr import Run
from tests.adopting.beside_python import ON_TWO_RANKS, assert_same_bits, lay_out

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("frameworks"),  # So that one interpreter imports them for all.
    pytest.mark.skipif(not find_spec("lightning"), reason="the frameworks are not installed"),
]

OPTIONS = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--persistent", action="store_true")
parser.add_argument("--devices", type=int, default=1)
args = parser.parse_args()
if args.devices > 1:
    serve_on_loopback()
options = dict(num_workers=args.workers, persistent_workers=args.persistent)
"""
LIGHTNING = """
import lightning.pytorch as pl

class Model(pl.LightningModule):
    def __init__(self, width: int = 4):
        super().__init__()
        self.net = network()

    def on_train_epoch_start(self):
        self.shift = torch.randn(())

    def training_step(self, batch):
        if not self.trainer.fit_loop._should_accumulate():
            tick()
        return (self.net(batch[0] + self.shift) - batch[1]).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", (self.net(batch[0]) - batch[1]).square().mean(), sync_dist=True)

    def train_dataloader(self):
        generator = torch.Generator().manual_seed(2)
        return DataLoader(Noisy(), 2, shuffle=True, generator=generator, **options)

    def val_dataloader(self):
        return DataLoader(Noisy(), 8, **options)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

class Trainer(pl.Trainer):
    pass
"""
FIT = """
pl.seed_everything(1)
model = Model()
settings = dict(accelerator="cpu", devices=args.devices, enable_progress_bar=False)
Trainer(max_epochs=4 * args.devices, accumulate_grad_batches=2, **settings).fit(model)
finish(model)
"""
WORKERS = ["", "--workers=2", "--workers=2 --persistent"]
FRAMEWORKS = "lightning.pytorch", "transformers.trainer"


@pytest.mark.parametrize("options", [*WORKERS, "--devices=2"])
def test_lightning(options):
    lay_out(OPTIONS + LIGHTNING + FIT)
    assert_same_bits(*options.split(), imported=FRAMEWORKS if "workers" in options else ())
    assert "workers" in Run("ours/runs/job").hparams


BY_HAND = """
class Model(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()
"""


@pytest.mark.parametrize("more", ["", BY_HAND], ids=["automatic", "manual"])
def test_lightning_on_three_ranks(more):
    lay_out(OPTIONS + LIGHTNING + more + FIT.replace("accumulate_grad_batches=2, ", ""))
    assert_same_bits("--devices=3", stops=("SIGTERM 5",))


def test_pytorch_lightning():
    lay_out(OPTIONS + LIGHTNING.replace("lightning.pytorch", "pytorch_lightning") + FIT)
    assert_same_bits(imported=FRAMEWORKS)


def test_lightnings_own_command_line():
    end = "from lightning.pytorch.cli import LightningCLI\nfinish(LightningCLI(Model).model)"
    lay_out(f"options = {{}}\n{LIGHTNING}{end}")
    assert_same_bits("fit", "--seed_everything=1", "--trainer.max_epochs=2", imported=FRAMEWORKS)


TRANSFORMERS = """
import transformers

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, labels):
        return {"loss": (self.net(x) - labels).square().mean()}

class Trainer(transformers.Trainer):
    def _clip_grad_norm(self, model):
        tick()
        return super()._clip_grad_norm(model)

def collate(samples):
    return dict(zip(("x", "labels"), torch.utils.data.default_collate(samples)))

transformers.set_seed(1)
settings = transformers.TrainingArguments(
    "out", use_cpu=True, num_train_epochs=5 * args.devices,
    per_device_train_batch_size=3 - args.devices // 2,
    gradient_accumulation_steps=2, eval_strategy="epoch", report_to=[], save_strategy="no",
    dataloader_num_workers=args.workers, dataloader_persistent_workers=args.persistent,
    remove_unused_columns=False, disable_tqdm=True, dataloader_drop_last=True,
)
trainer = Trainer(Model(), settings, collate, Noisy(), Noisy())
trainer.train()
finish(trainer.model)
"""
ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
seed()
model = network()
optimizer = torch.optim.Adam(model.parameters())
loader = DataLoader(Noisy(), 4 // args.devices, True, **options)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for epoch in range(4):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward((model(x) - y).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        tick()
finish(model)
accelerator.end_training()
"""


@pytest.mark.parametrize("options", [*WORKERS, "--devices=2"])
@pytest.mark.parametrize("script", [TRANSFORMERS, ACCELERATE], ids=["transformers", "accelerate"])
def test_hugging_faces(script, options):
    lay_out(OPTIONS + script)
    ranks = {"options": ["--nproc=2"], "launcher": ON_TWO_RANKS} if "devices" in options else {}
    assert_same_bits(*options.split(), imported=FRAMEWORKS if "workers" in options else (), **ranks)
