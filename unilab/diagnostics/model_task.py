"""A bare MJCF as a task, and the gentle controls with which a model is tried."""

import mujoco
import numpy as np
from torch import Tensor

from unilab.env.sim import Sim
from unilab.env.task import Task
from unilab.robots.loading import read_robot


def at_rest(model: mujoco.MjModel) -> mujoco.MjData:
    """The first keyframe, or else the model's initial state."""
    data = mujoco.MjData(model)
    if model.nkey:
        mujoco.mj_resetDataKeyframe(model, data, 0)
    return data


def control_reach(model: mujoco.MjModel) -> np.ndarray:
    """Half of each control's range, or 1 where it has none."""
    return np.where(model.actuator_ctrllimited, np.diff(model.actuator_ctrlrange)[:, 0] / 2, 1.0)


def gentle_reach(model: mujoco.MjModel) -> np.ndarray:
    """A tenth of that for a servo. A fiftieth for a motor, since nothing holds its joint back."""
    servos = np.repeat(model.actuator_biastype != mujoco.mjtBias.mjBIAS_NONE, model.actuator_ctrlnum)
    return control_reach(model) * np.where(servos, 0.1, 0.02)


class ModelTask(Task):
    """Each step is one physics step. Actions stir the controls about their resting values."""

    model: str
    max_episode_seconds = 2.0

    def build(self) -> mujoco.MjSpec:
        return read_robot(self.model)

    def setup(self, sim: Sim) -> None:
        rest = at_rest(sim.model)
        self.start = {name: sim.tensor(getattr(rest, name)) for name in ("qpos", "qvel", "act")}
        self.ctrl, self.reach = sim.tensor(rest.ctrl), sim.tensor(gentle_reach(sim.model))

    def act(self, sim: Sim, action: Tensor) -> Tensor:
        return self.ctrl.addcmul(action, self.reach)

    def rewards(self, sim: Sim) -> dict[str, Tensor]:
        return {"time": sim.time}

    def reset(self, sim: Sim, mask: Tensor) -> None:
        for name, values in self.start.items():
            sim.write(name, values, mask)
