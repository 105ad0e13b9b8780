"""`Motors`: a real drive's delay and limits, as MuJoCo's own actuator features, so with no Python between substeps."""

import math
from collections.abc import Mapping
from typing import Annotated

import mujoco
import numpy as np
from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass

from unilab.config.env import Checked
from unilab.errors import ConfigError
from unilab.robots.names import per_joint

STIFFNESS_COLUMN, DAMPING_COLUMN, VOLTAGE_COLUMN = 4, 6, 7
"""Where a <dcmotor> keeps its kp, kd and supply voltage in `actuator_gainprm`."""

SHORTEST_STEP = 0.001
"""In s. A delay has room for it, since an env's sim_dt is applied after the task's `build`."""

_Delay = Annotated[float, Field(ge=0, le=0.5)]
_Limit = Annotated[float, Field(ge=1e-6, le=1e7)]


@dataclass(config=ConfigDict(extra="forbid", allow_inf_nan=False), kw_only=True)
class Motors(Checked):
    """Each is one number, or numbers by a regular expression for the joint. None keeps what the model has."""

    delay: _Delay | dict[str, _Delay] | None = None
    """From a command to the motor, in s."""
    max_torque: _Limit | dict[str, _Limit] | None = None
    """In N m, or in N for a slide joint."""
    max_speed: _Limit | dict[str, _Limit] | None = None
    """The speed with no load, in rad/s or m/s. The torque that is left falls in a line, to zero at this speed."""
    stall_torque: _Limit | dict[str, _Limit] | None = None
    """Where that line meets zero speed. By default `max_torque`; with more, the torque falls only at high speeds."""


def stall_torque(gainprm: np.ndarray) -> float:
    """Of a <dcmotor> with a voltage limit, and else zero. Its gains begin with its resistance and motor constant."""
    return float(gainprm[VOLTAGE_COLUMN] * gainprm[1] / gainprm[0])


def top_speed(gainprm: np.ndarray) -> float:
    return float(gainprm[VOLTAGE_COLUMN] / gainprm[1])


def set_limits(motors: Motors, spec: mujoco.MjSpec, actuators: Mapping[str, mujoco.MjsActuator]) -> None:
    """`actuators`, by their joints, have a gear of 1, as `actuators.convert` leaves them."""
    unset = dict.fromkeys(actuators, 0.0)
    torques, speeds, stalls = (
        per_joint(getattr(motors, name), unset, f"motors.{name}")
        for name in ("max_torque", "max_speed", "stall_torque")
    )
    for joint, actuator in actuators.items():
        element = spec.joint(joint)
        if torques[joint]:
            element.actfrclimited, element.actfrcrange = 0, [0, 0]
            actuator.forcelimited, actuator.forcerange = 1, [-torques[joint], torques[joint]]
        if stalls[joint] and not speeds[joint]:
            raise ConfigError(f"motors.stall_torque is set for {joint}, and motors.max_speed is not. Set both.")
        if speeds[joint]:
            ranges = [
                actuator.forcerange * bool(actuator.forcelimited),
                element.actfrcrange * bool(element.actfrclimited),
            ]
            limit = min((np.abs(x).max() for x in ranges if x.any()), default=0)
            if not (stall := stalls[joint] or limit):
                raise ConfigError(
                    f"motors.max_speed needs a torque limit, and {joint} has none. Set motors.max_torque."
                )
            _make_dc_motor(actuator, joint, speeds[joint], stall)


def _make_dc_motor(actuator: mujoco.MjsActuator, joint: str, speed: float, stall: float) -> None:
    """With a motor constant of 1, the supply voltage is the top speed, and the resistance sets the stall torque."""
    if actuator.dyntype != mujoco.mjtDyn.mjDYN_NONE:
        raise ConfigError(f"{joint} has a servo with a lag, which motors.max_speed cannot keep. Use motors.delay.")
    kp, kd, inputs = 0.0 - actuator.biasprm[1], 0.0 - actuator.biasprm[2], mujoco.mjtCtrlInput
    takes = inputs.mjINPUT_POS if kp else inputs.mjINPUT_VEL if kd else inputs.mjINPUT_FF
    limits = actuator.forcelimited, actuator.forcerange.copy()
    actuator.gainprm[:], actuator.biasprm[:], actuator.dynprm[:] = 0, 0, 0
    actuator.set_to_dcmotor([1, 1], speed / stall, controller=[kp, 0, kd, 0, 0, speed], ctrlspec=int(takes))
    actuator.forcelimited, actuator.forcerange = limits


def set_delays(motors: Motors, actuators: Mapping[str, mujoco.MjsActuator], shortest_step: float) -> None:
    for joint, delay in per_joint(motors.delay, dict.fromkeys(actuators, -1.0), "motors.delay").items():
        if delay >= 0:
            actuators[joint].delay, actuators[joint].nsample = delay, math.ceil(delay / shortest_step - 1e-9)
