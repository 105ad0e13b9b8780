"""How unilab's own learners drive an env: through tensors whose addresses never change, so that graphs can use them."""

import numpy as np
import torch
from torch import Tensor

from unilab.common.torch_internals import tree_leaves, tree_map_only
from unilab.env.torch_env import TorchEnv, stepper_of


class InPlaceEnv:
    """Write `action` and call `step`, which overwrites the other tensors. All are on `env.device`.

    Attributes:
        obs: What the policy acts on next.
        final_obs: What that would have been without this step's resets.
        replays: Whether a learner's own segments should be replayed from graphs.
        may_branch: Whether reading a tensor's value costs no wait.
    """

    def __init__(self, env: TorchEnv) -> None:
        self._env, self._stepper = env, stepper_of(env)
        segments = self._stepper.segments
        own = segments.action, segments.observations.latest, segments.observations.final, segments.results
        self._is_remote = env.device != env.sim.device  # the physics is on the host, and the learner is not
        if self._is_remote:
            own = tree_map_only(Tensor, lambda x: x.to(env.device, copy=True), own)
        self.action, self.obs, self.final_obs, results = own
        self.reward, self.terminated, self.truncated = (results[x] for x in ("reward", "terminated", "truncated"))
        on_gpu = env.device.type == "cuda"
        self.replays = env.cfg.graphs == "on" or (on_gpu and env.cfg.graphs == "auto")
        self.may_branch = env.backend.capabilities.on_host and env.device.type == "cpu"

    def begin(self) -> None:
        """Before a run of steps, since the env may have been reset or loaded."""
        if self._is_remote:
            torch._foreach_copy_(list(self.obs.values()), list(self._env.get_observations().values()))

    def step(self) -> None:
        if not self._is_remote:
            self._stepper.step()
            return
        obs, reward, terminated, truncated, info = self._env.step(self.action)
        own = self.obs, self.final_obs, self.reward, self.terminated, self.truncated
        torch._foreach_copy_(tree_leaves(own), tree_leaves((obs, info["final_obs"], reward, terminated, truncated)))

    def read(self, figures: Tensor) -> tuple[list[float], dict[str, float]]:
        """In one wait for the device: the caller's `figures`, and the env's `stats(clear=True)` and `check()`."""
        stepper = self._stepper
        figures = figures.to(stepper.sim.device).double()
        means = [stepper.segments.step_means.sums, stepper.segments.episode_means.sums]
        parts = [stepper.monitor.report(), *(x.view(torch.int64) for x in (*means, figures))]
        report, *sums = np.split(torch.cat(parts).cpu().numpy(), np.cumsum([len(x) for x in parts])[:-1])
        torch._foreach_zero_(means)
        steps, episodes, values = (x.view(np.float64).tolist() for x in sums)
        return values, stepper.named_stats(stepper.monitor.check(report), steps, episodes)
