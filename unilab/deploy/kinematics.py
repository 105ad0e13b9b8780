"""What MuJoCo derives from `qpos` and `qvel`, in torch, for one env: the part of it that a robot can work out too."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.robots.rotations import inverse, multiply, rotate, unrotate

_JOINT, _OBJECT, _SENSOR = mujoco.mjtJoint, mujoco.mjtObj, mujoco.mjtSensor
_AXES = (_SENSOR.mjSENS_FRAMEXAXIS, _SENSOR.mjSENS_FRAMEYAXIS, _SENSOR.mjSENS_FRAMEZAXIS)
_ATTACHED = {  # the model's prefix, and that of the fields
    _OBJECT.mjOBJ_BODY: ("body_i", "xi"),
    _OBJECT.mjOBJ_GEOM: ("geom_", "geom_x"),
    _OBJECT.mjOBJ_SITE: ("site_", "site_x"),
}


class _Frame(NamedTuple):
    position: Tensor
    quat: Tensor
    spin: Tensor
    """In the world's frame."""
    drift: Tensor
    """The velocity of its point that is at the world's origin."""

    def moved(self, position: np.ndarray, quat: np.ndarray) -> "_Frame":
        return self._replace(
            position=self.position + rotate(self.quat, _tensor(position)) if position.any() else self.position,
            quat=multiply(self.quat, _tensor(quat)) if quat[0] != 1 else self.quat,
        )


class Kinematics:
    """`state` has "qpos", "qvel", "mocap_pos" and "mocap_quat", with no batch."""

    def __init__(self, model: mujoco.MjModel, state: Mapping[str, Tensor]) -> None:
        self._model, self._state = model, state
        self._bodies = [_Frame(torch.zeros(3), torch.eye(4)[0], torch.zeros(3), torch.zeros(3))]
        self._joints: dict[str, list[Tensor]] = {"xanchor": [], "xaxis": []}
        for body in map(model.body, range(1, model.nbody)):
            frame = self._bodies[body.parentid[0]].moved(body.pos, body.quat)
            if (mocap := int(body.mocapid[0])) >= 0:
                frame = frame._replace(position=state["mocap_pos"][mocap], quat=state["mocap_quat"][mocap])
            for joint in range(body.jntadr[0], body.jntadr[0] + body.jntnum[0]):
                frame = self._through(joint, frame)
            self._bodies.append(frame)

    def field(self, name: str) -> list[Tensor]:
        """Its rows, or none for a field that does not follow from the state."""
        if name in ("xpos", "xquat"):
            return [x.position if name == "xpos" else x.quat for x in self._bodies]
        for kind, (own, prefix) in _ATTACHED.items():
            if name in (f"{prefix}pos", f"{prefix}quat"):
                frames = [self._frame(kind, x) for x in range(len(getattr(self._model, f"{own}pos")))]
                return [x.position if name.endswith("pos") else x.quat for x in frames]
        if name == "subtree_com":
            return self._centres_of_mass()
        if name == "cvel":
            centres = self._centres_of_mass()
            pairs = zip(self._bodies, self._model.body_rootid, strict=True)
            return [torch.cat([x.spin, x.drift + torch.linalg.cross(x.spin, centres[root])]) for x, root in pairs]
        return self._joints.get(name, [])

    def sensors(self) -> Iterator[tuple[int, Tensor]]:
        """The address and the reading of each that follows from the present state."""
        model = self._model
        for sensor in np.flatnonzero((model.sensor_cutoff == 0) & (model.sensor_history[:, 0] == 0)):
            if (reading := self._sensor(int(sensor))) is not None:
                yield int(model.sensor_adr[sensor]), reading

    def _through(self, index: int, frame: _Frame) -> _Frame:
        joint, kind = self._model.joint(index), _JOINT(self._model.jnt_type[index])
        qpos, qvel = self._state["qpos"][joint.qposadr[0] :], self._state["qvel"][joint.dofadr[0] :]
        own_axis, cross = _tensor(joint.axis), torch.linalg.cross
        if kind == _JOINT.mjJNT_FREE:
            anchor, axis, spin = qpos[:3], own_axis, rotate(qpos[3:7], qvel[3:6])
            frame = _Frame(anchor, qpos[3:7], spin, qvel[:3] + cross(anchor, spin))
        else:
            anchor, axis = frame.moved(joint.pos, np.eye(4)[0]).position, rotate(frame.quat, own_axis)
            angle = qpos[:1] - float(joint.qpos0[0])
            if kind == _JOINT.mjJNT_SLIDE:
                frame = frame._replace(position=frame.position + axis * angle, drift=frame.drift + axis * qvel[:1])
            else:
                is_ball = kind == _JOINT.mjJNT_BALL
                turn = qpos[:4] if is_ball else torch.cat([(angle / 2).cos(), own_axis * (angle / 2).sin()])
                quat = multiply(frame.quat, turn)
                spin = rotate(quat, qvel[:3]) if is_ball else axis * qvel[:1]
                turned = _Frame(anchor, quat, frame.spin + spin, frame.drift + cross(anchor, spin))
                frame = turned.moved(-joint.pos, np.eye(4)[0])
        self._joints["xanchor"].append(anchor)
        self._joints["xaxis"].append(axis)
        return frame

    def _frame(self, kind: mujoco.mjtObj, index: int) -> _Frame:
        if kind == _OBJECT.mjOBJ_XBODY:
            return self._bodies[index]
        model, own = self._model, _ATTACHED[kind][0]
        body = index if kind == _OBJECT.mjOBJ_BODY else getattr(model, f"{own}bodyid")[index]
        return self._bodies[body].moved(getattr(model, f"{own}pos")[index], getattr(model, f"{own}quat")[index])

    def _centres_of_mass(self) -> list[Tensor]:
        model, own = self._model, self.field("xipos")
        moments = [float(mass) * position for mass, position in zip(model.body_mass, own, strict=True)]
        for body in reversed(range(1, model.nbody)):
            moments[model.body_parentid[body]] = moments[model.body_parentid[body]] + moments[body]
        rows = zip(moments, model.body_subtreemass, own, strict=True)
        return [moment / float(mass) if mass > mujoco.mjMINVAL else position for moment, mass, position in rows]

    def _sensor(self, index: int) -> Tensor | None:
        model = self._model
        kind, target, reference = (
            _SENSOR(model.sensor_type[index]),
            model.sensor_objid[index],
            model.sensor_refid[index],
        )
        if kind == _SENSOR.mjSENS_JOINTPOS:
            return self._state["qpos"][model.jnt_qposadr[target]][None]
        if kind == _SENSOR.mjSENS_JOINTVEL:
            return self._state["qvel"][model.jnt_dofadr[target]][None]
        objects = [_OBJECT(x[index]) for x in (model.sensor_objtype, model.sensor_reftype)[: 1 + int(reference >= 0)]]
        if not set(objects) <= {*_ATTACHED, _OBJECT.mjOBJ_XBODY} or target < 0:
            return None
        frame = self._frame(objects[0], target)
        if kind == _SENSOR.mjSENS_GYRO:
            return unrotate(frame.quat, frame.spin)
        if reference >= 0:
            base = self._frame(objects[1], reference)
            position, spin = (unrotate(base.quat, x) for x in (frame.position - base.position, frame.spin - base.spin))
            frame = frame._replace(position=position, quat=multiply(inverse(base.quat), frame.quat), spin=spin)
        if kind in _AXES:
            return rotate(frame.quat, torch.eye(3)[_AXES.index(kind)])
        readings = {
            _SENSOR.mjSENS_FRAMEPOS: frame.position,
            _SENSOR.mjSENS_FRAMEQUAT: frame.quat,
            _SENSOR.mjSENS_FRAMEANGVEL: frame.spin,
        }
        return readings.get(kind)


def _tensor(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)
