"""Teacher-student distillation (DAgger): the student acts, and learns what a trained teacher would have done."""

from typing import Any

import torch
from torch import Tensor

from unilab.common.tensor_dicts import with_prefixes
from unilab.config.training import DistillCfg
from unilab.env.layout import Layout
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning.algos.on_policy import OnPolicy
from unilab.learning.networks.models import Actor
from unilab.learning.networks.transfer import group_with, term_columns, term_shape
from unilab.learning.ranks import Ranks


class Distill(OnPolicy):
    """The teacher gets the groups that it was trained on, put together by name from the env's, with its own history."""

    LOSSES = ("imitation",)
    cfg: DistillCfg

    def __init__(self, env: TorchEnv, cfg: DistillCfg, ranks: Ranks, teacher: Actor, layout: Layout) -> None:
        """`layout` is the one that the teacher was trained with."""
        self._places = {group: _find_terms(group, layout, env.layout, str(cfg.teacher)) for group in teacher.groups}
        super().__init__(env, cfg, ranks, num_targets=env.num_actions)
        self._teacher, self._history = teacher.requires_grad_(False), layout.history

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(env.num_envs, *shape, device=env.device)

        self._frames = {group: zeros(*layout.shapes[group]) for group in teacher.groups if layout.history[group] > 1}
        self._started = zeros() == 0
        self._memory["teacher"] = tuple(zeros(size) for size in teacher.memory_sizes.values())
        self._capture(with_prefixes(frames=self._frames), teacher=teacher)

    def _record_choice(self, mean: Tensor) -> None:
        obs = {group: self._teachers_view(group) for group in self._places}
        action, memory = self._teacher(obs, self._memory["teacher"])
        for own, new in zip(self._memory["teacher"], memory, strict=True):
            own.copy_(new)
        self.rollout.write(self.rollout.targets, action)

    def _teachers_view(self, group: str) -> Tensor:
        frame = torch.cat([self.in_place.obs[source][:, columns] for source, columns in self._places[group]], dim=1)
        if group not in self._frames:
            return frame
        frames, started = self._frames[group], self._started.view(-1, *[1] * (frame.ndim - 1))
        continued = torch.cat([frames[:, frame.shape[1] :], frame], dim=1)
        return torch.where(started, torch.cat([frame] * self._history[group], dim=1), continued, out=frames)

    def _record_outcome(self, ended: Tensor) -> None:
        self._started.copy_(ended)

    def _differentiate(self) -> None:
        batch = self.rollout.next_minibatch()
        with torch.enable_grad():
            loss = (self._unroll("actor", batch) - batch.targets).square().mean(dim=1) @ batch.weights
        self.optimizer.differentiate(loss, extra=[])
        self._losses += loss

    def own_state(self) -> dict[str, Any]:
        return super().own_state() | {"frames": dict(self._frames), "started": self._started}

    def load(self, shared: dict[str, Any], own: dict[str, Any], same_episodes: bool) -> None:
        super().load(shared, own, same_episodes)
        if same_episodes:
            self._started.copy_(own["started"])
            for group, frames in self._frames.items():
                frames.copy_(own["frames"][group])


def _find_terms(group: str, teachers: Layout, layout: Layout, teacher: str) -> list[tuple[str, slice]]:
    """For each term in one of the teacher's groups, the env's group that has it, and its latest frame's columns."""
    places = []
    for term in teachers.observations[group]:
        source = group_with(term, group, teachers, layout, list(layout.shapes))
        if source is None:
            way_out = "Set task.height_scan=critic" if term == "height_scan" else 'Put it in a group such as "critic"'
            raise ConfigError(
                f"The teacher {teacher} observes {term!r}, which none of this task's groups has. {way_out}: the "
                "student does not see that group."
            )
        if (before := term_shape(teachers, group, term)) != (now := term_shape(layout, source, term)):
            raise ConfigError(
                f"The teacher {teacher} observes {term!r} with shape {before}, and in this task that term has {now}. "
                "Give the task the settings that the teacher was trained with."
            )
        columns = term_columns(layout, source, term).tolist()
        places += [(source, slice(x, x + len(columns))) for x in columns[:1]]
    return places
