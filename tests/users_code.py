"""Networks and tasks as a user would write them."""

import torch
from torch import nn

from unilab.tasks.cartpole import Cartpole


class Net(nn.Module):
    """With a frozen layer and an unused one."""

    def __init__(self, shapes, outputs, width=8):
        super().__init__()
        self.frozen = nn.Linear(sum(torch.Size(x).numel() for x in shapes.values()), width).requires_grad_(False)
        self.unused, self.head = nn.Linear(2, 2), nn.Linear(width, outputs)

    def forward(self, obs):
        return self.head(self.frozen(torch.cat([x.flatten(1) for x in obs.values()], dim=1)).tanh())


class Scribbles(Net):
    def forward(self, obs):
        return super().forward({group: x.mul_(2) for group, x in obs.items()})


class Doubles(Net):
    def forward(self, obs):
        return super().forward({group: x * 2 for group, x in obs.items()})


class Branches(Net):
    def forward(self, obs):
        return super().forward(obs) * (2 if obs["policy"].sum() > 0 else 1)


class Counts(Net):
    calls = 0

    def forward(self, obs):
        self.calls += 1
        return super().forward(obs) + 0.01 * self.calls


class Squeezes(Net):
    def forward(self, obs):
        return super().forward(obs).squeeze(-1)


class Pair(Net):
    def forward(self, obs):
        return super().forward(obs), None


class WrongGroup(Net):
    def forward(self, obs):
        return obs["nothing"]


class Terms(Cartpole):
    groups: dict[str, list[str]] = {"policy": ["qpos", "qvel"]}
    max_episode_seconds = 0.2

    def observe(self, sim):
        picture = (sim.qpos[:, :, None, None] * torch.arange(24.0, device=sim.device).view(4, 6)).sin()
        terms = {
            "qpos": sim.qpos,
            "qvel": sim.qvel,
            "far": 50 + sim.qpos,
            "image": picture,
            "negative": -picture[:, :1],
        }
        return {group: {name: terms[name] for name in names} for group, names in self.groups.items()}


def env_for(groups, **settings):
    """Keywords for `tiny_run`."""
    return {"task": f"{__file__}:Terms", "task_options": {"groups": groups}, **settings}
