"""Tasks with one mistake each. A comment `# finds: KIND` marks the line that `unilab check` must name."""

import random
from types import SimpleNamespace

import numpy as np
import torch

from unilab.tasks.cartpole import Cartpole

CALLS = 0


class Sound(Cartpole):
    def setup(self, sim):
        super().setup(sim)
        self.goal, self.total, self.steps = sim.buffer("goal", 2), sim.buffer("total"), 0


class Item(Sound):
    def rewards(self, sim):
        scale = sim.qpos.abs().max().item()  # finds: host read
        return {"x": sim.time * scale}


class Branch(Sound):
    def reset(self, sim, mask):
        if mask.any():  # finds: host read
            super().reset(sim, mask)


class InAHelper(Sound):
    def _lowest(self, values):
        return min(values.tolist())  # finds: host read

    def metrics(self, sim):
        return {"lead": sim.time - self._lowest(sim.time)}


class InAnArray(Sound):
    counts = np.zeros(2)

    def measure(self, sim):
        self.counts += 1  # finds: Python state


class InANamespace(Sound):
    def setup(self, sim):
        super().setup(sim)
        self.counts = SimpleNamespace(steps=0)

    def measure(self, sim):
        self.counts.steps += 1  # finds: Python state


class BooleanIndex(Sound):
    def reset(self, sim, mask):
        drawn = sim.uniform(-1, 1, self.goal.shape)
        self.goal[mask] = drawn[mask]  # finds: data-dependent shape


class Nonzero(Sound):
    def advance(self, sim, terminated, truncated):
        ids = truncated.nonzero()  # finds: data-dependent shape
        self.total.index_fill_(0, ids.flatten(), 0.0)


class ListIndex(Sound):
    def observe(self, sim):
        swapped = sim.qpos[:, [1, 0]]  # finds: host copy
        return {"policy": {"swapped": swapped}}


class HostConstant(Sound):
    def setup(self, sim):
        super().setup(sim)
        self.scales = torch.tensor([1.0, 2.0])  # finds: wrong device

    def rewards(self, sim):
        doubled = 2 * self.scales
        return {"x": (sim.qpos * doubled).sum(dim=1)}


class HostReward(Sound):
    def rewards(self, sim):
        return {
            "fine": sim.time,
            "alive": torch.ones(sim.num_envs),  # finds: wrong device
        }


class HostControl(Sound):
    def act(self, sim, action):
        return torch.zeros(action.shape)  # finds: wrong device


class WritesFromTheHost(Sound):
    def reset(self, sim, mask):
        sim.write("qvel", torch.zeros(sim.qvel.shape), mask)  # finds: wrong device


class NumpyInSetup(Sound):
    def setup(self, sim):
        super().setup(sim)
        self.widest = float(sim.qpos.abs().max())  # a wait does no harm here
        self.start = sim.qpos.numpy().copy()  # finds: host read


class NewTensor(Sound):
    def rewards(self, sim):
        return {"x": sim.time * sim.time.new_tensor(0.5)}  # finds: host copy


class AsTensor(Sound):
    def rewards(self, sim):
        return {"x": sim.time * torch.as_tensor(0.5, device=sim.device)}  # finds: host copy


class ConstantInAStep(Sound):
    def rewards(self, sim):
        return {"x": sim.qpos @ sim.tensor([1.0, 2.0])}  # finds: host copy


class AssignsThroughIndices(Sound):
    def setup(self, sim):
        super().setup(sim)
        self.first, self.start = sim.tensor([0], torch.long), sim.tensor(sim.qpos[0])

    def measure(self, sim):
        self.goal.copy_(torch.nn.functional.one_hot(sim.episode_step % 2, 2))  # these three make no wait on CUDA
        self.goal[:, :1] = self.start[:1].repeat_interleave(self.first + 1, output_size=1)
        self.goal.index_fill_(1, self.first, 1.0)
        self.goal[:, self.first] = 1.0  # finds: host copy


class Decomposes(Sound):
    def measure(self, sim):
        self.goal.copy_(torch.linalg.svdvals(torch.diag_embed(sim.qvel)))  # finds: blocking decomposition


class Solves(Sound):
    def measure(self, sim):
        matrix = torch.diag_embed(1 + sim.qvel.square())
        self.goal.copy_(torch.linalg.solve_ex(matrix, sim.qpos)[0])  # as the advice has it
        self.goal.copy_(torch.linalg.solve(matrix, sim.qpos))  # finds: blocking solver


class Rebinds(Sound):
    def measure(self, sim):
        speed = sim.qvel.norm(dim=1)
        self.total = self.total + speed  # finds: rebound buffer


class Counts(Sound):
    def advance(self, sim, terminated, truncated):
        self.total += 1
        self.steps += 1  # finds: Python state
        self.total -= 1


class CountsGlobally(Sound):
    def measure(self, sim):
        global CALLS
        CALLS += 1  # finds: Python state


class Appends(Sound):
    def setup(self, sim):
        super().setup(sim)
        self.seen = []

    def measure(self, sim):
        self.seen.append(sim.time.clone())  # finds: Python state


class ResetsAll(Sound):
    def reset(self, sim, mask):
        super().reset(sim, mask)
        self.goal.copy_(sim.uniform(-1, 1, self.goal.shape))  # finds: reset touches other envs


class WrongMask(Sound):
    def reset(self, sim, mask):
        sim.write("qvel", 0.0, torch.ones_like(mask))  # finds: reset touches other envs


class ObserveWrites(Sound):
    def observe(self, sim):
        self.goal.add_(sim.qpos)  # finds: observe changes state
        return {"policy": {"sum": self.goal}}


class TorchRandom(Sound):
    def act(self, sim, action):
        return action + torch.randn_like(action)  # finds: global generator


class NumpyRandom(Sound):
    def act(self, sim, action):
        return action * np.random.uniform()  # finds: global generator


class PythonRandom(Sound):
    def act(self, sim, action):
        return action * random.random()  # finds: global generator


class ColumnReward(Sound):
    def rewards(self, sim):
        return {
            "fine": sim.time,
            "column": sim.qpos[:, :1],  # finds: wrong shape
            "also_fine": sim.time,
        }


class Broadcasts(Sound):
    def observe(self, sim):
        return {"policy": {"square": sim.qpos[:, :1] * sim.time}}  # finds: wrong shape


class Mismatched(Sound):
    def measure(self, sim):
        self.goal += sim.time  # finds: wrong shape


class OnlyOnTheHost(Sound):
    def observe(self, sim):
        return {
            "policy": {
                "qvel": sim.qvel,
                "odd": sim.time + hasattr(sim._backend, "_batch"),  # finds: backends disagree
            }
        }
