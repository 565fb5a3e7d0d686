"""Small whole numbers and powers of two, so that no kernel rounds."""

import collections
import copy
import io
import os
import signal

import numpy as np
import torch


class Memory:
    def __init__(self, model):
        self.model, self.double = model, lambda x: 2 * x
        self.rng, self.episodes, self.current = None, [], None
        self.table, self.notes = torch.zeros(2, 2), io.BytesIO()


def main(run):
    Draw = collections.namedtuple("Draw", "step value")
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    model.scale = 1.0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
    memory, teachers = Memory(model), []
    run.restore(model=model, optimizer=optimizer, memory=memory, teachers=teachers)
    for step in run.steps(until=6):
        if step == 1:
            memory.rng, memory.row = np.random.default_rng(0), memory.table[1]
        if step % 2:
            memory.episodes.append([])
            memory.current = memory.episodes[-1]
            teachers.append(copy.deepcopy(model))
        memory.current.append(Draw(step, memory.double(int(memory.rng.integers(4)))))
        memory.row += sum(draw.value for episode in memory.episodes for draw in episode)
        x = memory.table.sum(0) * model.scale
        loss = memory.model(x).sum() + sum(teacher(x).item() for teacher in teachers)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        model.scale /= 2
        memory.notes.write(b"%d" % step)
        run.log(loss=loss, notes=int(memory.notes.getvalue()))
        if step == int(os.environ.get("STOP_AT", 0)):
            signal.raise_signal(signal.SIGTERM)
