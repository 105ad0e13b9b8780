"""Adversarial motion priors (Peng et al., 2021): a reward for moving in the style of some clips."""

import itertools
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import AfterValidator
from torch import Tensor, nn

import unilab
import unilab.motions
from unilab.learning.parts import Adam, Losses, Minibatch, Normalizer, Rate, Size, Step, UnusableError, Weight
from unilab.robots.rotations import inverse, multiply, to_rotvec, unrotate


def _in_full(path: str) -> str:
    """So that a resume finds it from any working folder."""
    return path and str(Path(path).expanduser().absolute())


_Path = Annotated[str, AfterValidator(_in_full)]


class Amp(unilab.Extension):
    """A discriminator learns to tell the policy's steps from the clips'. The policy is paid for those that pass.

    It sees neither where the robot is nor where it is going, which is for the task to say.
    """

    motion: _Path | list[_Path] | None = None
    """As `tracking` takes it, and likewise the next two."""
    motion_fps: float | dict[str, float] | None = None
    motion_quat_order: Literal["xyzw", "wxyz"] | None = None
    weight: Weight = 8.0
    """Of the style reward, which lies between 0 and 1."""
    hidden_dims: list[Size] = [128, 128]
    learning_rate: Rate = 1e-3
    gradient_penalty: Weight = 0.5
    """It keeps the discriminator smooth, so that its reward points the way to the clips. At 5 it blurs gaits."""

    def setup(self) -> None:
        env, device = self.learner.env, self.learner.device
        if not self.motion:
            raise UnusableError("clips, as in algo.Amp.motion=FOLDER")
        clips = unilab.motions.read(
            self.motion,
            env.sim.model,
            dt=env.dt,
            fps=self.motion_fps,
            quat_order=self.motion_quat_order,
            base=getattr(env.task, "base", None),
            setting=f"algo.{type(self).__name__}.motion",
        )
        self.columns, self.vertical = clips[0].robot, torch.tensor([0.0, 0.0, 1.0], device=device)
        poses = [np.concatenate([x.qpos[part, x.robot] for x in clips]) for part in (np.s_[:-1], np.s_[1:])]
        self.examples = self.features(*(torch.tensor(x, dtype=torch.float32, device=device) for x in poses))
        self.normalizer = Normalizer(self.examples.shape[1]).to(device)
        self.normalizer.update(self.examples)

        widths = [self.examples.shape[1], *self.hidden_dims, 1]
        layers = [x for ends in itertools.pairwise(widths) for x in (nn.Linear(*ends), nn.ReLU())]
        self.discriminator = nn.Sequential(*layers[:-1]).to(device)
        self.optimizer = Adam(self.discriminator, self.learning_rate)
        self.last_pose = self.learner.buffer("Amp.last_pose", poses[0].shape[1])  # all zeros in an episode's first step

    def features(self, before: Tensor, after: Tensor) -> Tensor:
        """Of one step. Speeds are differences, since a clip has no others, and the discriminator would notice."""
        up, turn = unrotate(after[:, 3:7], self.vertical), to_rotvec(multiply(inverse(before[:, 3:7]), after[:, 3:7]))
        rocking = turn - up * (turn * up).sum(dim=1, keepdim=True)
        changes = torch.cat([rocking, (after - before)[:, 2:3], (after - before)[:, 7:]], dim=1)
        return torch.cat([up, after[:, 7:], changes / self.learner.env.dt], dim=1)

    def rewards(self, step: Step) -> dict[str, Tensor]:
        pose = self.learner.env.sim.qpos[:, self.columns].to(self.learner.device)
        is_whole = self.last_pose.any(dim=1) & ~(step.terminated | step.truncated)  # an env that ended has been reset
        features = self.normalizer(self.features(self.last_pose, pose)) * is_whole[:, None]
        self.last_pose.copy_(pose)
        self.learner.rollout.write("Amp.features", features)
        self.learner.rollout.write("Amp.is_whole", is_whole.float())
        style = (1 - 0.25 * (self.discriminator(features)[:, 0] - 1).square()).clamp(min=0)
        return {"style": self.weight * style * is_whole}

    def losses(self, batch: Minibatch) -> Losses:
        """Least squares: the clips' steps should score 1, and the policy's -1."""
        chosen = torch.randint(len(self.examples), (len(batch),), device=self.learner.device)
        examples = self.normalizer(self.examples[chosen]).requires_grad_()
        real, own = (self.discriminator(x)[:, 0] for x in (examples, batch["Amp.features"]))
        (slopes,) = torch.autograd.grad(real.sum(), examples, create_graph=True)
        return {
            "discriminator": 0.5 * ((real - 1).square() + batch["Amp.is_whole"] * (own + 1).square()),
            "gradient_penalty": (self.gradient_penalty, slopes.square().sum(dim=1)),
        }
