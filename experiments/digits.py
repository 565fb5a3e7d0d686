"""Handwritten digits (UCI, as scikit-learn ships them): augmentation, workers, early stopping."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import runmgr


class Augmented(TensorDataset):
    """Draws from the global generator, which runmgr seeds for each batch."""

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        top, left = torch.randint(3, (2,)).tolist() if torch.rand(()) < 0.5 else (1, 1)
        shifted = F.pad(image, (1, 1, 1, 1))[:, top : top + 8, left : left + 8]
        return shifted + 0.05 * torch.randn_like(shifted), label


def load_splits():
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return [(images[part], labels[part]) for part in order.split([1197, 300, 300])]


def network(width, dropout):
    return nn.Sequential(
        *(nn.Conv2d(1, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()),
        *(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(dropout), nn.Linear(16 * width, 10)),
    )


@torch.no_grad()
def evaluate(model, split, device):
    images, labels = (tensor.to(device) for tensor in split)
    logits = model.eval()(images)
    accuracy = (logits.argmax(1) == labels).float().mean()
    return F.cross_entropy(logits, labels).item(), accuracy.item()


def main(run: runmgr.Run) -> None:
    hp = run.hparams
    train, val, test = load_splits()
    loader = DataLoader(Augmented(*train), hp.batch_size, shuffle=True, num_workers=hp.workers)
    model = network(**hp.model).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=hp.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=hp.epochs)
    best = {"loss": float("inf"), "epoch": 0}

    run.restore(model=model, optimizer=optimizer, scheduler=scheduler, best=best)
    for epoch in run.epochs(hp.epochs):
        model.train()
        for images, labels in run.steps(loader):
            loss = F.cross_entropy(model(images.to(run.device)), labels.to(run.device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
        run.log(lr=scheduler.get_last_lr()[0])
        scheduler.step()

        val_loss, val_acc = evaluate(model, val, run.device)
        run.save(val_acc=val_acc, val_loss=val_loss)
        if val_loss < best["loss"]:
            best.update(loss=val_loss, epoch=epoch)
        elif epoch - best["epoch"] >= hp.patience:
            run.finish()

    run.best().load_into(model)
    _, test_acc = evaluate(model, test, run.device)
    run.log(test_acc=test_acc)
    print(f"The best checkpoint gets {test_acc:.1%} of the held-out images right.")
