"""Tell two spirals apart. Put your own data and model in their place."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import runmgr


def spirals(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels, radius = torch.randint(2, (count,)), torch.rand(count)
    angle = 7 * radius + torch.pi * labels
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return points + 0.02 * torch.randn(count, 2), labels


def main(run: runmgr.Run) -> None:
    hp = run.hparams
    loader = DataLoader(TensorDataset(*spirals(2048)), batch_size=hp.batch_size, shuffle=True)
    val_x, val_y = (tensor.to(run.device) for tensor in spirals(512))
    width = hp.model.width
    layers = nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2)
    model = nn.Sequential(*layers).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=hp.lr)

    run.restore(model=model, optimizer=optimizer)  # Optional: names that survive edits.
    for _ in run.epochs(hp.epochs):
        for x, y in run.steps(loader):
            loss = cross_entropy(model(x.to(run.device)), y.to(run.device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
        with torch.no_grad():
            run.save(val_loss=cross_entropy(model(val_x), val_y))
