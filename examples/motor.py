# unilab train task=examples/motor.py:MotorReacher iterations=100
from pathlib import Path

import mujoco
from reacher import Reacher


class MotorReacher(Reacher):
    """The reacher, with joint targets that a PD loop follows through DC motors in every substep."""

    kp: float = 8.0
    kd: float = 0.3
    stall_torque: float = 2.0  # N m, at rest
    free_speed: float = 4.0  # rad/s, at which the back-EMF leaves no torque

    def build(self):
        spec = mujoco.MjSpec.from_file(str(Path(__file__).with_name("reacher.xml")))
        for motor in spec.actuators:  # the control is the torque itself
            motor.gear[0], motor.ctrllimited = 1, False
        return spec

    def act(self, sim, action):
        return sim.qpos + 0.5 * action.clamp(-1, 1)

    def control(self, sim, target):
        wanted = self.kp * (target - sim.qpos) - self.kd * sim.qvel
        back_emf = sim.qvel / self.free_speed
        limit = self.stall_torque
        return wanted.clamp(-limit * (1 + back_emf), limit * (1 - back_emf)).clamp(-limit, limit)
