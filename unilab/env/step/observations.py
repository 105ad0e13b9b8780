"""Turns the task's named observation terms into finite groups, with a history of frames."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from unilab.backends.base import masked_copy_
from unilab.common.memory import require_memory
from unilab.env.faults.latch import Latch, Span
from unilab.env.layout import Layout, from_plain
from unilab.env.step.context import StepContext
from unilab.env.step.state_store import Lifetime
from unilab.env.step.term_checks import check_same_names, check_terms
from unilab.errors import ConfigError, TaskError, suggest


class Observations:
    """A group with a history holds that many frames, oldest first. A new episode's first frame fills all of them.

    A group of the task's own naming whose terms are all (num_envs, channels, height, width) stays an image, with their
    channels side by side. Any other is flattened, and so is an agent's.

    Attributes:
        latest: What the policy acts on next.
        final: What it would have been without this step's resets.
    """

    def __init__(self, context: StepContext, latch: Latch, history: dict[str, int]) -> None:
        self._context, self._sim, self._latch, self._history = context, context.sim, latch, history
        self._widths: dict[str, dict[str, int]] = {}
        self._images: list[str] = []
        self.latest: dict[str, Tensor] = {}
        self.final: dict[str, Tensor] = {}
        self._columns: dict[str, Tensor] = {}

    def record_final(self, diverged: Tensor) -> None:
        """Observe the state that physics left. A diverged env has none, and gets zeros."""
        for group, frame in self._frames(excused=diverged).items():
            final, width = self.final[group], frame.shape[1]
            if self._frame_count(group) > 1:
                final[:, :-width] = self.latest[group][:, width:]
            _copy_finite(final[:, -width:] if self._frame_count(group) > 1 else final, frame)

    def keep_final(self) -> None:
        """When nothing has changed since `record_final`."""
        for group, final in self.final.items():
            self.latest[group].copy_(final)

    def record_latest(self, started: Tensor) -> None:
        """Observe again, after the `started` envs were reset."""
        for group, frame in self._frames().items():
            if self._frame_count(group) > 1:
                continued = torch.cat([self.final[group][:, : -frame.shape[1]], frame], dim=1)
                filled = torch.cat([frame] * self._frame_count(group), dim=1)
                frame = torch.where(started.view(-1, *[1] * (frame.ndim - 1)), filled, continued)
            _copy_finite(self.latest[group], frame)

    def record_start(self, started: Tensor) -> None:
        """Observe the `started` envs after a reset between steps, and leave the others as they are."""
        for group, frame in self._frames(excused=~started).items():
            frames = torch.cat([frame.nan_to_num(0.0, 0.0, 0.0)] * self._frame_count(group), dim=1)
            masked_copy_(self.latest[group], frames, started)

    def layout(self) -> Layout:
        task = self._context.task
        return from_plain(
            {
                "observations": self._widths,
                "history": {group: self._frame_count(group) for group in self._widths},
                "shapes": {group: list(latest.shape[1:]) for group, latest in self.latest.items()},
                "num_actions": task.num_actions,
                "action_limit": task.action_limit,
                "dt": self._sim.dt,
                "agents": {name: list(columns) for name, columns in self._context.agents.items()},
            }
        )

    def _frame_count(self, group: str) -> int:
        return self._history.get(group, 1)

    def _frames(self, excused: Tensor | None = None) -> dict[str, Tensor]:
        """Each group's, with any non-finite value latched but still there, and zeros in the `excused` envs."""
        sim = self._sim
        groups = self._context.call("observe", self._context.task.observe)
        if not self._widths:
            self._allocate(groups)
        check_same_names(groups, self._widths, "observe")
        for group, terms in groups.items():
            check_same_names(terms, self._widths[group], "observe")
        if excused is not None and self._context.may_branch and not excused.any():
            excused = None

        def join(terms: Iterable[Tensor]) -> Tensor:
            # A GPU joins tensors in one kernel only if they are of one type.
            frame = torch.cat([x if x.dtype == torch.float32 else x.float() for x in terms], dim=1)
            return frame if excused is None else frame.masked_fill_(excused.view(-1, *[1] * (frame.ndim - 1)), 0.0)

        # All flat groups are joined and checked together.
        flat = join(x if x.ndim == 2 else x.reshape(sim.num_envs, -1) for g in self._flat for x in groups[g].values())
        self._latch.check_finite(flat, self._flat_columns)
        frames = dict(zip(self._flat, flat.split(list(self._flat.values()), dim=1), strict=True))
        for group in self._images:
            frames[group] = join(groups[group].values())
            self._latch.check_finite(frames[group].sum(dim=(2, 3)), self._columns[group])  # one bad pixel spoils a sum
        return frames

    def _allocate(self, groups: dict[str, dict[str, Tensor]]) -> None:
        sim, store, agents = self._sim, self._context.store, self._context.agents
        for agent in agents if isinstance(groups, dict) else ():
            if _is_empty(groups.get(agent, {})):
                way_out = f'Return a group of its name, such as {{"{agent}": {{"qpos": sim.qpos}}}}.'
                raise TaskError("observe", f"observe() gives the agent {agent!r} no observations. {way_out}")
        if not isinstance(groups, dict) or not all(isinstance(terms, dict) and terms for terms in groups.values()):
            example = '{"policy": {"qpos": sim.qpos}}'
            raise TaskError("observe", f"observe() must return groups of named terms, such as {example}.")
        if "policy" not in groups and not agents:
            raise TaskError("observe", f'observe() returned the groups {list(groups)}. One of them must be "policy".')
        if agents:  # a single number is for every agent too
            frames = self._history.get("policy", 1) if "policy" in groups else self._history.pop("policy", 1)
            self._history = dict.fromkeys(agents, frames) | self._history
        for group in self._history.keys() - groups.keys():
            raise ConfigError(f"obs_history names the group {group!r}, which the task lacks. {suggest(group, groups)}")
        for group, terms in groups.items():
            check_terms(terms, "observe", sim.num_envs, scalar=False)
            pixels = self._image_size(group, terms)
            widths = {name: term.shape[1] if pixels else math.prod(term.shape[1:]) for name, term in terms.items()}
            self._widths[group] = widths
            self._images += [group] if pixels else []
            spans = [Span(width, name, group if group in agents else None) for name, width in widths.items()]
            self._columns[group] = self._latch.columns("observation", spans)
            shape = (sum(widths.values()) * self._frame_count(group), *pixels)
            # The latest and the final observation, the copies that a step returns, and those of the dry run.
            setting = "obs_history" if self._frame_count(group) > 1 else ""
            require_memory(sim.num_envs, 6 * 4 * math.prod(shape), sim.device, setting)
            self.latest[group] = store.allocate(f"env/obs/{group}", Lifetime.ENV, shape)
            self.final[group] = store.allocate(f"env/final_obs/{group}", Lifetime.ENV, shape)
        self._flat = {
            group: sum(widths.values()) for group, widths in self._widths.items() if group not in self._images
        }
        self._flat_columns = torch.cat([self._columns[group] for group in self._flat])

    def _image_size(self, group: str, terms: dict[str, Tensor]) -> tuple[int, ...]:
        """(height, width), or () for a flat group."""
        sizes = {name: tuple(term.shape[2:]) if term.ndim == 4 else () for name, term in terms.items()}
        if group in ("policy", "critic", *self._context.agents):
            return ()
        if len(set(sizes.values())) > 1:
            message = f"The group {group!r} mixes image sizes, {sizes}. Give each size a group of its own."
            raise TaskError("observe", message, group, wrong_shape=True)
        return next(iter(sizes.values()))


def _is_empty(terms: object) -> bool:
    return isinstance(terms, dict) and all(isinstance(x, Tensor) and not x.numel() for x in terms.values())


def _copy_finite(target: Tensor, values: Tensor) -> None:
    torch.nan_to_num(values.detach(), 0.0, 0.0, 0.0, out=target)
