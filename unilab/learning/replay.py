"""`ReplayBuffer`: the latest steps of all envs, on the device."""

import logging
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from unilab.common.memory import require_memory
from unilab.common.tensor_dicts import without_prefix
from unilab.learning.rollout import Minibatch, Rows

log = logging.getLogger(__name__)


class Transitions(Minibatch):
    """Each leads from `obs`, over one or more steps, to `next_obs`.

    It has the records of its first step, "return", the discounted sum of its rewards, and "discount", the factor on
    the value of `next_obs`, which is 0 after a termination.
    """

    def __init__(
        self, obs: Mapping[str, Tensor], records: Mapping[str, Tensor], next_obs: Mapping[str, Tensor]
    ) -> None:
        super().__init__(obs, records)
        self.next_obs = next_obs


class ReplayBuffer:
    """From `Learner.replay_buffer`. It gets every step, with all that is written to the rollout in it.

    Attributes:
        groups: The observation groups that it keeps.
    """

    def __init__(self, capacity: int, groups: Sequence[str], latest_obs: Mapping[str, Tensor], setting: str) -> None:
        like = next(iter(latest_obs.values()))
        self.groups, self._num_envs, self._device = list(groups), len(like), like.device
        # A checkpoint needs room for a second copy.
        require_memory(capacity, 16 * sum(latest_obs[x][0].numel() for x in groups) + 256, like.device, setting=setting)
        self._slots, self._added = max(1, capacity // self._num_envs), 0
        self._rings: dict[str, Tensor] = {}
        self._count = torch.zeros(1, dtype=torch.int64, device=like.device)  # `_added`, for graphs

    def __len__(self) -> int:
        """The transitions that it holds. It costs no wait, and is for `iterate`."""
        return min(self._added, self._slots) * self._num_envs

    def sample(self, size: int, gamma: float, steps: int = 1) -> Transitions:
        """Uniformly. A transition stops short of `steps` at an episode's end, and at the newest step."""
        filled = self._count.clamp(max=self._slots)
        ages = (torch.rand(size, 1, device=self._device) * filled).long() + (
            offsets := torch.arange(steps, device=self._device)
        )
        envs = torch.randint(self._num_envs, (size, 1), device=self._device)
        rows = (self._count - filled + ages.minimum(filled - 1)) % self._slots * self._num_envs + envs

        def taken(name: str) -> Tensor:
            return self._rings[name].flatten(0, 1)[rows]

        goes_on = (taken("continues") * (ages + 1 < filled))[:, :-1].cumprod(dim=1)
        counts = torch.nn.functional.pad(goes_on, (1, 0), value=1.0)
        lengths = counts.sum(dim=1, keepdim=True)
        first, last = rows[:, 0], rows.gather(1, lengths.long() - 1)[:, 0]
        total = torch.einsum("bs...,bs->b...", taken("reward"), counts * gamma**offsets)
        discount = gamma ** lengths[:, 0] * ~self._rings["terminated"].flatten()[last]

        def at(rows: Tensor, rings: Mapping[str, Tensor], **known: Tensor) -> Rows:
            return Rows(rings, lambda ring: ring.flatten(0, 1).index_select(0, rows), known)

        records = at(first, self._rings, **{"return": total, "discount": discount})
        obs, next_obs = (without_prefix(x, self._rings) for x in ("obs/", "next_obs/"))
        return Transitions(at(first, obs), records, at(last, next_obs))

    # For the driver.

    def _add(self, obs: Mapping[str, Tensor], next_obs: Mapping[str, Tensor], records: Mapping[str, Tensor]) -> None:
        seen = {
            f"{name}/{x}": groups[x] for name, groups in {"obs": obs, "next_obs": next_obs}.items() for x in self.groups
        }
        slot = self._count % self._slots
        for name, values in (seen | dict(records)).items():
            if name not in self._rings and self._added:
                log.warning("The replay buffer's earlier steps have no %r, which is zero there.", name)
            self._ring(name, values).index_copy_(0, slot, values[None])
        self._count.add_(1)

    def _ring(self, name: str, like: Tensor) -> Tensor:
        if name not in self._rings:
            self._rings[name] = like.new_zeros(self._slots, *like.shape, device=self._device)
        return self._rings[name]

    def _saved(self) -> dict[str, Tensor]:
        """The filled part alone, oldest first, each (steps, num_envs, ...)."""
        order = torch.arange(self._added - len(self) // self._num_envs, self._added, device=self._device) % self._slots
        return {name: ring.index_select(0, order).cpu() for name, ring in self._rings.items()}

    def _load(self, saved: Mapping[str, Tensor], same_episodes: bool) -> None:
        """It may have had another capacity or, unless `same_episodes`, another number of envs."""
        if not saved:
            return
        parts = {name: x.clone() if name == "continues" else x for name, x in saved.items()}
        if not same_episodes:  # each env's steps are laid end to end and dealt out again, with an end at every seam
            parts["continues"][-1] = 0
            if not (steps := math.prod(parts["continues"].shape) // self._num_envs):
                return
            parts = {name: x.transpose(0, 1).flatten(0, 1)[: steps * self._num_envs] for name, x in parts.items()}
            parts = {name: x.unflatten(0, (-1, steps)).transpose(0, 1) for name, x in parts.items()}
            parts["continues"][-1] = 0
        self._added = min(len(parts["continues"]), self._slots)
        self._count.fill_(self._added)
        for name, values in parts.items():
            self._ring(name, values[0])[: self._added] = values[-self._slots :].to(self._device)
