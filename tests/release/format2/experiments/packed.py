"""Containers with enough items to be stored by column. No kernel rounds these numbers."""

import collections
import os
import signal

import numpy as np
import torch

Transition = collections.namedtuple("Transition", "state reward")


def main(run):
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    replay, seen = collections.deque(maxlen=1500), {}
    run.restore(model=model, optimizer=optimizer, replay=replay, seen=seen)
    for step in run.steps(until=6):
        for number in range(400):
            replay.append(Transition(np.array([step, number % 4], np.float32), number % 3))
            seen[step, number] = f"visit {len(seen)}"
        loss = model(torch.from_numpy(replay[1].state + replay[-1].state)).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log(loss=loss, rewards=sum(each.reward for each in replay), seen=len(seen))
        if step == int(os.environ.get("STOP_AT", 0)):
            signal.raise_signal(signal.SIGTERM)
