"""`Robot`: one robot of a scene, by names."""

from collections.abc import Callable
from typing import Literal, TypeVar

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.common.mjmodel import object_id
from unilab.env.sim import Sim
from unilab.errors import ConfigError, suggest
from unilab.robots import anatomy, records
from unilab.robots.drives import drives, holding_controls
from unilab.robots.frames import Frames
from unilab.robots.joints import Joints, Owner, broadcast
from unilab.robots.motors import require_exact_delays
from unilab.robots.names import select
from unilab.robots.rotations import unrotate

T = TypeVar("T")


class Robot:
    """For `setup`: the robot that `add_robot` added under `prefix`. Patterns go by its names without the prefix.

    In a scene that was made another way, `base` names its root body, and `keyframe` its default pose.

    Attributes:
        base: The root body.
    """

    def __init__(self, sim: Sim, prefix: str = "", *, base: str | None = None, keyframe: str | None = None) -> None:
        if not isinstance(sim, Sim):
            raise ConfigError(
                f"Robot needs a Sim, not {type(sim).__name__}. Call add_robot() in build(), and Robot(sim) in setup()."
            )
        self._sim, self._prefix, self._keyframe, model = sim, prefix, keyframe, sim.model
        self._base = _find_base(model, prefix, base)
        require_exact_delays(model)
        qpos = records.default_qpos(model)
        if keyframe is None:
            self._owner = Owner(sim, prefix, qpos, holding_controls(model, qpos))
        else:
            keys = [model.key(key).name for key in range(model.nkey)]
            if keyframe not in keys:
                raise ConfigError(f"The model has no keyframe {keyframe!r}. {suggest(keyframe, keys)}")
            self._owner = Owner(sim, prefix, model.key(keyframe).qpos, model.key(keyframe).ctrl)
        self._is_own = np.array([self._base in anatomy.lineage(model, body) for body in range(model.nbody)])
        self._down, self._default = sim.tensor([0, 0, -1]), sim.tensor(self._owner.qpos)
        positions = np.repeat(self._is_own[model.jnt_bodyid], np.diff(np.r_[model.jnt_qposadr, model.nq]))
        self._in_qpos, self._in_qvel = (sim.tensor(x, torch.bool) for x in (positions, self._is_own[model.dof_bodyid]))
        self.base = Frames(sim, "body", self._base)

    def joints(self, *patterns: str) -> Joints:
        """Hinge and slide joints, in the order of the patterns. With none, the driven ones, in the actuators' order."""

        def find() -> Joints:
            model = self._sim.model
            own = self._is_own[model.jnt_bodyid] & (model.jnt_type >= int(mujoco.mjtJoint.mjJNT_SLIDE))
            ids = self._select("joint", patterns, own) if patterns else [x for x in drives(model) if own[x]]
            if not ids:
                raise ConfigError("The robot has no driven hinge or slide joint. Name its joints, as in joints('.*').")
            return Joints(self._owner, ids)

        return self._once(("joints", patterns), find)

    def bodies(self, *patterns: str) -> Frames:
        """In the order of the patterns; with none, all of them."""
        return self._frames("body", patterns, np.arange(self._sim.model.nbody))

    def sites(self, *patterns: str) -> Frames:
        """In the order of the patterns; with none, all of them."""
        return self._frames("site", patterns, self._sim.model.site_bodyid)

    def sensor(self, name: str) -> Tensor:
        """One of the model's own: (num_envs, dim)."""
        return self._sim.sensor(_in_scene(self._sim.model, self._prefix, name, "sensor"))

    @property
    def end_effector(self) -> Frames:
        """The site or body that `add_robot` was given or inferred."""
        return self._once("end_effector", lambda: point_of(self, None)[0])

    @property
    def projected_gravity(self) -> Tensor:
        """(num_envs, 3): the world's -z axis in the base's frame, so (0, 0, -1) when the base is level."""
        return unrotate(self.base.quat, self._down)

    def reset(self, mask: Tensor, noise: float = 0.0) -> None:
        """Put it at rest in its default pose where `mask` is set.

        Each driven joint is off by up to `noise`, within its range, unless it is part of a closed chain.
        """
        sim = self._sim
        sim.write("qpos", torch.where(self._in_qpos, self._default, sim.qpos), mask)
        sim.write("qvel", sim.qvel.masked_fill(self._in_qvel, 0.0), mask)
        if noise and (joints := self._once("open chain", self._open_chain_joints)):
            low, high = joints.position_limits
            drawn = sim.uniform(0.0, 1.0, (sim.num_envs, len(joints)))
            first, last = ((joints.default_position + x).clamp(low, high) for x in (-noise, noise))
            joints.write(mask, torch.lerp(first, last, drawn))

    def write_base(
        self,
        mask: Tensor,
        position: Tensor | None = None,
        quat: Tensor | None = None,
        linear_velocity: Tensor | float | None = None,
        angular_velocity: Tensor | float | None = None,
    ) -> None:
        """Set a floating base where `mask` is set. All are in the world's frame, and what is None stays."""
        sim, model = self._sim, self._sim.model
        if not anatomy.is_free(model, self._base):
            raise ConfigError(f"{self.base.names[0]} has no free joint. Use add_robot(..., floating=True).")
        joint = model.joint(model.body_jntadr[self._base])  # used by its addresses, since it may have no name
        pose = slice(int(joint.qposadr[0]), int(joint.qposadr[0]) + 7)
        motion = slice(int(joint.dofadr[0]), int(joint.dofadr[0]) + 6)

        def either(given: Tensor | float | None, now: Tensor) -> Tensor:
            return now if given is None else broadcast(sim, given, now.shape[1], "write_base")

        def write(field: str, where: slice, *parts: Tensor) -> None:
            now = getattr(sim, field)
            sim.write(field, torch.cat([now[:, : where.start], *parts, now[:, where.stop :]], dim=1), mask)

        if position is not None or quat is not None:
            place, turn = sim.qpos[:, pose].split([3, 4], dim=1)
            write("qpos", pose, either(position, place), torch.nn.functional.normalize(either(quat, turn), dim=1))
        if linear_velocity is not None or angular_velocity is not None:
            move, spin = sim.qvel[:, motion].split(3, dim=1)
            if angular_velocity is not None:  # MuJoCo keeps it in the base's frame
                spin = unrotate(sim.qpos[:, pose][:, 3:], either(angular_velocity, spin))
            write("qvel", motion, either(linear_velocity, move), spin)

    def _select(self, kind: str, patterns: tuple[str, ...], among: np.ndarray) -> list[int]:
        element = getattr(self._sim.model, kind)
        ids = {element(x).name.removeprefix(self._prefix) or f"{kind}{x}": int(x) for x in np.flatnonzero(among)}
        own = {self._prefix + name: name for name in ids}  # so that what `names` gives can be handed back
        patterns = tuple(own.get(x, x) if isinstance(x, str) and x not in ids else x for x in patterns)
        return [ids[name] for name in select(patterns, ids, "The selection", f"{kind} of {self.base.names[0]}'s robot")]

    def _frames(self, kind: Literal["body", "site"], patterns: tuple[str, ...], bodies: np.ndarray) -> Frames:
        def find() -> Frames:
            return Frames(self._sim, kind, self._select(kind, patterns or (".*",), self._is_own[bodies]))

        return self._once((kind, patterns), find)

    def _once(self, key: object, make: Callable[[], T]) -> T:
        return self._sim.once((self._base, self._prefix, self._keyframe, repr(key)), make)

    def _open_chain_joints(self) -> Joints | None:
        model = self._sim.model
        looped = anatomy.looped_joints(model)
        ids = [x for x in drives(model) if self._is_own[model.jnt_bodyid[x]] and x not in looped]
        return Joints(self._owner, ids) if ids else None


def _find_base(model: mujoco.MjModel, prefix: str, base: str | None) -> int:
    added = records.read_names(model, "base")
    if base is not None or prefix in added:
        return object_id(model, "body", added[prefix] if base is None else _in_scene(model, prefix, base, "body"))
    roots = [x for x in anatomy.robot_roots(model) if model.body(x).name.startswith(prefix)]
    if added or len(roots) != 1:
        way_out = f"add_robot() was given {list(added)}." if added else "Name its root body with base=."
        raise ConfigError(f"Cannot tell which robot has the prefix {prefix!r}. {way_out}")
    return roots[0]


def _in_scene(model: mujoco.MjModel, prefix: str, name: str, *kinds: str) -> str:
    """A name of the robot's, with its prefix, whether or not it was given with that."""
    is_own = any(mujoco.mj_name2id(model, mujoco.mju_str2Type(kind), prefix + name) >= 0 for kind in kinds)
    return prefix + (name if is_own else name.removeprefix(prefix))


def owner_of(robot: Robot) -> Owner:
    return robot._owner


def point_of(robot: Robot, name: str | None) -> tuple[Frames, int]:
    """A site or else a body, by default the end effector, and the body that it moves with."""
    owner = owner_of(robot)
    sim, prefix = owner.sim, owner.prefix
    name = name or records.read_names(sim.model, "end_effector").get(prefix)
    if name is None:
        raise ConfigError(
            f"{robot.base.names[0]}'s robot has no end effector: add_robot() infers one only for a single fixed arm. "
            "Name a site or a body with end_effector=."
        )
    model, name = sim.model, _in_scene(sim.model, prefix, name, "site", "body")
    if (site := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_SITE, name)) >= 0:
        return Frames(sim, "site", site), int(model.site_bodyid[site])
    if (body := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_BODY, name)) >= 0:
        return Frames(sim, "body", body), body
    names = [*(model.site(x).name for x in range(model.nsite)), *(model.body(x).name for x in range(1, model.nbody))]
    raise ConfigError(f"The model has no site or body {name!r}. {suggest(name, filter(None, names))}")
