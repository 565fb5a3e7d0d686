"""The README's comparison: whether a resume in mid-epoch ends with the weights of an unbroken run.

Each framework resumes by its own means, with the options that it offers for doing so exactly.
"""

import os
import signal

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset

from runmgr import Run
from tests.support import in_child, same_weights

L = pytest.importorskip("lightning")
accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
stateful_dataloader = pytest.importorskip("torchdata.stateful_dataloader")

from runmgr.integrations.lightning import Trainer as OurLightning  # noqa: E402
from runmgr.integrations.transformers import Trainer as OurTransformers  # noqa: E402

pytestmark = pytest.mark.slow

EPOCHS, BATCH, STEPS_PER_EPOCH, SAVED_AT = 3, 4, 8, 11
CASES = {
    "shuffled": {"dropout": 0.0, "noise": 0.0},
    "dropout": {"dropout": 0.5, "noise": 0.0},
    "augmented": {"dropout": 0.5, "noise": 0.1},
}
EXACT = {
    "lightning": ["shuffled"],
    "transformers": ["shuffled", "dropout"],
    "accelerate": ["shuffled"],
}


class Points(Dataset):
    def __init__(self, noise):
        self.rows, self.noise = torch.randn(BATCH * STEPS_PER_EPOCH, 4), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.rows[index] + (self.noise * torch.randn(4) if self.noise else 0)}


class Model(L.LightningModule):
    def __init__(self, dropout):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 1))

    def forward(self, x):
        return {"loss": (self.net(x) - x[:, :1]).square().mean()}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def with_lightning(model, data, folder, is_ours, is_resumed):
    options = {"max_epochs": EPOCHS, "default_root_dir": folder, "logger": False}
    if is_ours:
        OurLightning(**options).fit(model, DataLoader(data, BATCH, shuffle=True))
        return
    saving = L.pytorch.callbacks.ModelCheckpoint(folder, "last", every_n_train_steps=SAVED_AT)
    loader = stateful_dataloader.StatefulDataLoader(data, BATCH, shuffle=True)
    path = f"{folder}/last.ckpt" if is_resumed else None
    L.Trainer(**options, callbacks=[saving]).fit(model, loader, ckpt_path=path)


def with_transformers(model, data, folder, is_ours, is_resumed):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        num_train_epochs=EPOCHS,
        save_steps=SAVED_AT,
        use_cpu=True,
        report_to=[],
    )
    model = Wrapped(model)
    if is_ours:
        OurTransformers(model, arguments, train_dataset=data).train()
    else:
        transformers.Trainer(model, arguments, train_dataset=data).train(is_resumed)


class Wrapped(nn.Module):
    """The Trainer of Transformers is not given a LightningModule."""

    def __init__(self, model):
        super().__init__()
        self.net = model.net

    forward = Model.forward


def with_accelerate(model, data, folder, is_ours, is_resumed):
    exact = {"use_seedable_sampler": True, "use_stateful_dataloader": True}
    config = accelerate.DataLoaderConfiguration(**({} if is_ours else exact))
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    model = Wrapped(model)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.Adam(model.parameters(), 0.01), DataLoader(data, BATCH, shuffle=True)
    )

    def train_on(batch):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()

    if is_ours:
        with Run(folder) as run:
            run.restore(accelerator=accelerator)
            for _ in run.epochs(EPOCHS):
                for batch in run.steps(loader):
                    train_on(batch)
        return
    step = SAVED_AT if is_resumed else 0
    if is_resumed:
        accelerator.load_state(folder)
    for epoch in range(step // STEPS_PER_EPOCH, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            train_on(batch)
            if (step := step + 1) == SAVED_AT:
                accelerator.save_state(folder)


def train(framework, case, folder, is_ours, is_resumed=False, stop_at=None):
    steps = []

    def count(*_):
        steps.append(None)
        if len(steps) == stop_at:
            os.kill(os.getpid(), signal.SIGTERM if is_ours else signal.SIGKILL)

    register_optimizer_step_post_hook(count)
    accelerate.utils.set_seed(0)
    model, data = Model(CASES[case]["dropout"]), Points(CASES[case]["noise"])
    globals()[f"with_{framework}"](model, data, folder, is_ours, is_resumed)
    torch.save(model.net.state_dict(), f"{folder}.pt")


@pytest.mark.parametrize("is_ours", [False, True], ids=["alone", "with_runmgr"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("framework", EXACT)
def test_a_resume_is_exact_where_the_readme_says_so(framework, case, is_ours):
    in_child(train, framework, case, "unbroken", is_ours)
    # Either way, the last checkpoint is that of step SAVED_AT.
    stop_at, code = (SAVED_AT, 75) if is_ours else (SAVED_AT + 1, -signal.SIGKILL)
    in_child(train, framework, case, "resumed", is_ours, stop_at=stop_at, code=code)
    in_child(train, framework, case, "resumed", is_ours, is_resumed=True)
    is_exact = same_weights(torch.load("unbroken.pt"), torch.load("resumed.pt"))
    if not is_exact:  # The resume is the cause only if two unbroken runs agree.
        in_child(train, framework, case, "again", is_ours)
        assert same_weights(torch.load("unbroken.pt"), torch.load("again.pt"))
    assert is_exact == (is_ours or case in EXACT[framework])
