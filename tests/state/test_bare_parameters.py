"""Training gives an optimizer other tensors, which are in no module and so have no name."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.state.resuming import resumes_exactly


def grows(scene, optimizer):
    """As a cloud of points is made denser: the old points keep their moments."""
    group = optimizer.param_groups[0]
    state = optimizer.state.pop(group["params"][0])
    for key in ("exp_avg", "exp_avg_sq"):
        state[key] = torch.cat([state[key], torch.zeros(1)])
    scene.points = group["params"][0] = nn.Parameter(torch.cat([scene.points, torch.randn(1)]))
    optimizer.state[scene.points] = state


def is_made_anew(scene, optimizer):
    optimizer.state.pop(scene.points)
    scene.points = torch.randn(3, requires_grad=True)
    optimizer.param_groups[0]["params"] = [scene.points, scene.colours]


def joins_a_group(scene, optimizer):
    scene.more.append(torch.randn(2, requires_grad=True))
    optimizer.param_groups[0]["params"].append(scene.more[-1])


def gets_a_group(scene, optimizer):
    scene.more.append(torch.randn(2, requires_grad=True))
    optimizer.add_param_group({"params": scene.more[-1], "lr": 0.3})


def is_thawed(scene, optimizer):
    """torch would refuse this a second time."""
    if scene.turn == 1:
        optimizer.add_param_group({"params": scene.spare})


def takes_anothers_place(scene, optimizer):
    held = optimizer.param_groups[0]["params"]
    optimizer.state.pop(held[1])
    held[1] = scene.spare if held[1] is scene.colours else scene.colours


def change_places(scene, optimizer):
    optimizer.param_groups[0]["params"].reverse()


def leaves(scene, optimizer):
    del optimizer.param_groups[0]["params"][1:]
    optimizer.state.pop(scene.colours, None)


CHANGES = grows, is_made_anew, joins_a_group, gets_a_group, takes_anothers_place, change_places


@pytest.mark.parametrize("change", [*CHANGES, is_thawed, leaves])
@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("place", ["in a step", "at the top of an epoch"])
def test_it_goes_on_training_the_same_tensors(change, is_named, place):
    def training(run, tick):
        points, colours, spare = (torch.randn(3, requires_grad=True) for _ in range(3))
        scene = SimpleNamespace(points=points, colours=colours, spare=spare, more=[])
        layer = nn.Linear(1, 1)
        groups = [{"params": [points, colours]}, {"params": layer.parameters()}]
        optimizer = torch.optim.Adam(groups, 0.1)
        del points, colours, groups
        if is_named:
            run.restore(layer=layer, optimizer=optimizer)

        def learn():
            tensors = [scene.points, scene.colours, scene.spare, *scene.more]
            layer(torch.cat(tensors)[:, None]).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        for epoch in run.epochs(3):
            scene.turn = epoch
            learn()  # In a replay, this changes state that is the checkpoint's own memory.
            if epoch and place != "in a step":
                change(scene, optimizer)
            for index in run.steps(range(2)):
                learn()
                if not index and place == "in a step":
                    change(scene, optimizer)
                tick()
        return [each.tolist() for each in (scene.points, scene.colours, *scene.more, layer.weight)]

    resumes_exactly(training)


def test_a_weight_that_has_a_name_may_move_to_another_group():
    def training(run, tick):
        layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        groups = [{"params": layers[0].parameters(), "lr": 0}, {"params": layers[1].parameters()}]
        optimizer = torch.optim.Adam(groups, 0.1)
        for step in run.steps(until=4):
            layers(torch.randn(2)).backward()
            optimizer.step()
            if step == 2:
                frozen, trained = (group["params"] for group in optimizer.param_groups)
                trained.append(frozen.pop())
            tick()
        return layers.state_dict()

    resumes_exactly(training)
