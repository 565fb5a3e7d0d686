"""DQN on gymnasium's CartPole: the environment and the replay buffer resume with the network."""

import copy

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import runmgr


class ReplayBuffer:
    """A plain class, with no state_dict: runmgr stores its attributes."""

    def __init__(self, capacity, features):
        self.observations = np.zeros((2, capacity, features), np.float32)  # Before and after.
        self.actions = np.zeros(capacity, np.int64)
        self.rewards = np.zeros(capacity, np.float32)
        self.goes_on = np.zeros(capacity, np.float32)
        self.added = 0

    def add(self, before, action, reward, after, has_fallen):
        at = self.added % len(self.actions)
        self.observations[:, at] = before, after
        self.actions[at], self.rewards[at], self.goes_on[at] = action, reward, not has_fallen
        self.added += 1

    def sample(self, size, device):
        at = np.random.randint(min(self.added, len(self.actions)), size=size)
        columns = *self.observations[:, at], self.actions[at], self.rewards[at], self.goes_on[at]
        return [torch.as_tensor(column, device=device) for column in columns]


@torch.no_grad()
def best_action(model, observation, device):
    return model(torch.as_tensor(observation, device=device)).argmax().item()


def loss_on(batch, model, target, discount):
    """Double DQN: the model chooses the next action, and the target network values it."""
    before, after, actions, rewards, goes_on = batch
    with torch.no_grad():
        future = target(after).gather(1, model(after).argmax(1, keepdim=True))[:, 0]
    values = model(before).gather(1, actions[:, None])[:, 0]
    return F.smooth_l1_loss(values, rewards + discount * goes_on * future)


def mean_return(model, seeds, device):
    env, total = gymnasium.make("CartPole-v1"), 0.0
    for seed in seeds:
        (observation, _), is_over = env.reset(seed=seed), False
        while not is_over:
            observation, reward, *endings, _ = env.step(best_action(model, observation, device))
            total, is_over = total + reward, any(endings)
    return total / len(seeds)


def main(run: runmgr.Run) -> None:
    hp, device = run.hparams, run.device
    env = gymnasium.make("CartPole-v1")
    model = nn.Sequential(
        *(nn.Linear(4, hp.width), nn.ReLU(), nn.Linear(hp.width, hp.width), nn.ReLU()),
        nn.Linear(hp.width, 2),
    ).to(device)
    target = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), lr=hp.lr)
    buffer = ReplayBuffer(hp.capacity, features=4)
    (before, _), total = env.reset(seed=hp.seed), 0.0

    # No run.restore: a resume puts back the networks, the environment, the buffer and the rest.
    for step in run.steps(until=hp.steps):
        explores = np.random.rand() < max(0.05, 1 - step / hp.exploration_steps)
        action = np.random.randint(2) if explores else best_action(model, before, device)
        after, reward, has_fallen, is_out_of_time, _ = env.step(action)
        buffer.add(before, action, reward, after, has_fallen)
        before, total = after, total + reward
        if has_fallen or is_out_of_time:
            run.log(episode_return=total)
            (before, _), total = env.reset(), 0.0

        if step % 2 == 0:
            loss_on(buffer.sample(hp.batch_size, device), model, target, hp.discount).backward()
            optimizer.step()
            optimizer.zero_grad()
        if step % hp.target_every == 0:
            target.load_state_dict(model.state_dict())
        if step % hp.evaluate_every == 0 or step == hp.steps:
            run.save(val_return=mean_return(model, range(5), device))

    run.best().load_into(model)
    test_return = mean_return(model, range(100, 120), device)
    run.log(test_return=test_return)
    print(f"The best checkpoint keeps the pole up for {test_return:.0f} of 500 steps on average.")
