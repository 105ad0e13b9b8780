"""MaMuJoCo: one of Gymnasium's runners, with its joints shared out among agents that all get its reward."""

from typing import Any, ClassVar

import mujoco
import torch
from torch import Tensor

from unilab import Sim
from unilab.tasks.gym.ant import Ant
from unilab.tasks.gym.half_cheetah import HalfCheetah, Steps
from unilab.tasks.gym.hopper import Hopper
from unilab.tasks.gym.runner import Runner
from unilab.tasks.gym.walker2d import Walker2d
from unilab.tasks.parts import Positive

_Entry = tuple[str, int]
"""A field of `MjData`, and a place in it once it is flattened."""


class SplitRunner(Runner):
    """Comes before a runner among the bases. The runner's own observation becomes "critic".

    An agent sees its own joints' positions and velocities, its neighbours' positions, and the root's state.
    """

    agent_joints: ClassVar[tuple[tuple[str, ...], ...]]
    """Each agent's joints, in the order of its actions."""
    locally_clipped: ClassVar[dict[str, float]] = {}
    """The fields that are clipped in an agent's own view, with their limits."""

    full_state: bool = False
    """Every agent sees all that the single agent would."""

    def setup(self, sim: Sim) -> None:
        super().setup(sim)
        model, state = sim.model, super().observe(sim)["policy"]
        driven = model.actuator_trnid[:, 0].tolist()
        hidden = model.nq - state["qpos"].shape[1]  # where the root is on the ground
        self._views: dict[str, dict[str, list[_Entry]]] = {}
        for index, names in enumerate(self.agent_joints):
            joints = [model.joint(name).id for name in names]
            sim.add_agent(f"agent_{index}", [driven.index(joint) for joint in joints])
            self._views[f"agent_{index}"] = _local_view(model, joints, driven, hidden, "cfrc_ext" in state)

        # One gather from the joined fields serves all the agents.
        self._fields, starts = list(state), {"qpos": 0, "qvel": model.nq, "cfrc_ext": model.nq + model.nv}
        entries = [entry for view in self._views.values() for term in view.values() for entry in term]
        self._sources = sim.tensor([starts[field] + place for field, place in entries], torch.int64)
        self._limits = sim.tensor([self.locally_clipped.get(field, torch.inf) for field, _ in entries])
        self._lower_limits = -self._limits

    def observe(self, sim: Sim) -> dict[str, dict[str, Tensor]]:
        state = super().observe(sim)["policy"]
        if self.full_state:
            return {group: dict(state) for group in [*self._views, "critic"]}
        joined = torch.cat([getattr(sim, field).flatten(1) for field in self._fields], dim=1)
        seen = joined.index_select(1, self._sources).clamp_(self._lower_limits, self._limits)
        terms = iter(seen.split([len(term) for view in self._views.values() for term in view.values()], dim=1))
        return {agent: {name: next(terms) for name in view} for agent, view in self._views.items()} | {"critic": state}

    def export_metadata(self, sim: Sim) -> dict[str, Any]:
        if self.full_state:
            return self._describe(sim, self.observe(sim)["critic"])
        meaning = {"units": "SI, with angles in rad", "formula": "the entries of MjData in task.entries, within ±clip"}
        entries = {
            agent: [{"field": x, "index": i, "clip": self.locally_clipped.get(x)} for t in view.values() for x, i in t]
            for agent, view in self._views.items()
        }
        return {"observations": dict.fromkeys(("own", "neighbors", "root"), meaning), "entries": entries}


def _local_view(
    model: mujoco.MjModel, joints: list[int], driven: list[int], hidden: int, with_contacts: bool
) -> dict[str, list[_Entry]]:
    """In MaMuJoCo's order: joints by name, each with the contact forces on its body and the two above it."""

    def by_name(joint: int) -> str:
        return str(model.joint(joint).name)

    def ends(joint: int) -> set[int]:
        body = model.jnt_bodyid[joint]
        return {body, model.body_weldid[model.body_parentid[body]]}

    own: list[_Entry] = []
    for joint in sorted(joints, key=by_name):
        own += [("qpos", int(model.jnt_qposadr[joint])), ("qvel", int(model.jnt_dofadr[joint]))]
        parent = model.body_parentid[body := model.jnt_bodyid[joint]]
        bodies = [model.body_parentid[parent], parent, body] if with_contacts else []
        own += [entry for x in bodies for axis in range(6) if (entry := ("cfrc_ext", int(6 * x + axis))) not in own]
    neighbors = [x for x in driven if x not in joints and any(ends(x) & ends(joint) for joint in joints)]
    root = [("qpos", place) for place in range(hidden, model.jnt_qposadr[min(driven)])]
    return {
        "own": own,
        "neighbors": [("qpos", int(model.jnt_qposadr[joint])) for joint in sorted(neighbors, key=by_name)],
        "root": root + [("qvel", place) for place in range(model.jnt_dofadr[min(driven)])],
    }


class HalfCheetah2x3(SplitRunner, HalfCheetah):
    agent_joints = ("bthigh", "bshin", "bfoot"), ("fthigh", "fshin", "ffoot")

    short_episodes_until: Steps = 4000
    max_pitch: Positive | None = 0.8
    """In rad. Rearing further ends a short episode, or independent learners would settle on hopping on one leg."""

    def terminations(self, sim: Sim) -> dict[str, Tensor]:
        if not (self.max_pitch and self.short_episodes_until):
            return {}
        return {"reared": (sim.qpos[:, 2].abs() > self.max_pitch) & self.is_starting_out(sim)}


class Hopper3x1(SplitRunner, Hopper):
    agent_joints = ("thigh_joint",), ("leg_joint",), ("foot_joint",)
    locally_clipped = Hopper.clipped


class Walker2d2x3(SplitRunner, Walker2d):
    agent_joints = ("foot_joint", "leg_joint", "thigh_joint"), ("foot_left_joint", "leg_left_joint", "thigh_left_joint")


class Ant4x2(SplitRunner, Ant):
    agent_joints = tuple((f"hip_{leg}", f"ankle_{leg}") for leg in (1, 2, 3, 4))
    locally_clipped = Ant.clipped
