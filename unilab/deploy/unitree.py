"""A controller as Unitree's own runtime takes it: a graph with no state, over histories of a few fixed terms.

The graph replays the task's own step over those histories. It counts steps by `gait_phase`, and knows an episode's
first frames by their equal phases.
"""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from unilab.deploy.controller import Controller
from unilab.deploy.rehearsal import Step
from unilab.deploy.task_program import GIVEN, STATE
from unilab.deploy.trace import Tensors
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning.action_metadata import describe_actions
from unilab.robots.rotations import from_euler, unrotate

LIMITS = "Unitree's runtime has only an IMU's tilt and gyro, a command, the joints, the last action and a clock"

_LEG = ("hip_pitch", "hip_roll", "hip_yaw", "knee", "ankle_pitch", "ankle_roll")
_ARM = ("shoulder_pitch", "shoulder_roll", "shoulder_yaw", "elbow", "wrist_roll", "wrist_pitch", "wrist_yaw")
_MOTORS = {  # in the SDK's order
    "Go2": [f"{leg}_{joint}_joint" for leg in ("FR", "FL", "RR", "RL") for joint in ("hip", "thigh", "calf")],
    "G1": [
        *(f"{side}_{joint}_joint" for side in ("left", "right") for joint in _LEG),
        *(f"waist_{axis}_joint" for axis in ("yaw", "roll", "pitch")),
        *(f"{side}_{joint}_joint" for side in ("left", "right") for joint in _ARM),
    ],
}
_COMMAND, _COUNT, _ACTIONS = f"{GIVEN}command", f"{STATE}episode_step", f"{STATE}actions"
_SOURCES = {  # of the program's inputs
    "gyro": "base_ang_vel",
    "quat": "projected_gravity",
    _COMMAND: "velocity_commands",
    "joint_positions": "joint_pos_rel",
    "joint_velocities": "joint_vel_rel",
    _ACTIONS: "last_action",
}
_MAX_CYCLE, _MAX_MEMORY = 5000, 100  # steps


def sdk_motors(joints: Sequence[str]) -> list[str]:
    for motors in _MOTORS.values():
        if set(joints) <= set(motors):
            return motors
    stranger = next((x for x in joints if not any(x in motors for motors in _MOTORS.values())), joints[0])
    raise ConfigError(
        f"format=unitree is for {' and '.join(_MOTORS)}, which have no {stranger!r}. Use format=controller."
    )


class UnitreePolicy(torch.nn.Module):
    """From `obs` to an action for every joint. `steps` are those of a rehearsal, and `pose` is the joints' default."""

    def __init__(self, env: TorchEnv, controller: Controller, steps: Sequence[Step], pose: Tensor) -> None:
        super().__init__()
        program, joints = controller.program, controller.hardware.joints
        self._controller, self._pose, self._dt, self._task = controller, pose, env.dt, env.task
        self._actions = _plain_actions(env, controller)
        self._columns = torch.tensor([joints.index(x) for x in self._actions["action_names"]])
        self._usual = {name: x.clone() for name, x in program.memory.items()}
        self._observe = program.trace.function({term: program.terms[term] for term in controller.terms})
        self._memory = [x for x in controller.kept if x not in (_COUNT, _ACTIONS)]
        self._remember = program.trace.function({name: program.observed[name] for name in self._memory})
        self._cycle, self._frames = self._clocks_cycle(steps[-1], env), env.layout.history["policy"]
        self._reach = self._frames + self._memory_span(steps)
        self.widths = dict(zip(_SOURCES.values(), (3, 3, 3, *[len(joints)] * 3), strict=True)) | {"gait_phase": 2}
        self.lengths = {y: self._reach if x in self._remember.inputs else self._frames for x, y in _SOURCES.items()}
        self.lengths |= {"last_action": self.lengths["last_action"] + 1, "gait_phase": self._reach + 1}

    def forward(self, obs: Tensor) -> Tensor:
        return self.step(obs)["output"]

    def step(self, obs: Tensor) -> Tensors:
        """It also gives the policy's own "action", and its newest terms."""
        parts = obs[0].split([self.widths[name] * length for name, length in self.lengths.items()])
        past = {name: x.view(length, -1) for (name, length), x in zip(self.lengths.items(), parts, strict=True)}
        phases, (x, y, z) = past["gait_phase"], (-past["projected_gravity"]).unbind(dim=1)
        turns = torch.atan2(phases[:, 0], phases[:, 1]) / (2 * math.pi)
        actions = past["last_action"].index_select(1, self._columns)
        rows = {name: past[term] for name, term in _SOURCES.items()} | {
            "quat": from_euler(torch.stack([torch.atan2(y, z), torch.atan2(-x, (y * y + z * z).sqrt()), 0 * x], dim=1)),
            "joint_positions": past["joint_pos_rel"] + self._pose,
            "is_first": (phases[1:] - phases[:-1]).abs().sum(dim=1) == 0,
            # Before the step. The runtime's clock has moved on once by its first reading.
            _COUNT: (torch.where(turns < 0, turns + 1, turns) * self._cycle).round().long() - 2,
            _ACTIONS: torch.stack([actions[1:], actions[:-1]], dim=1),
        }
        values, frames = self._usual | {name: torch.zeros_like(self._usual[name]) for name in self._memory}, []
        for age in range(-self._reach, 0):
            needed = {*self._remember.inputs, *self._observe.inputs * (-age <= self._frames)}
            values |= {name: rows[name][age][None] for name in needed & rows.keys()}
            if -age <= self._frames:
                frames.append(self._controller.frame("policy", terms := self._observe(values)))
            values |= self._remember(values)
        action, _ = self._controller.actor.step({"policy": torch.cat(frames, dim=1)}, ())
        return terms | {"action": action, "output": torch.zeros_like(self._pose).index_copy(1, self._columns, action)}

    def observations(self, steps: Sequence[Step]) -> Iterator[Tensor]:
        """What the runtime would make of a rehearsal."""
        for step in steps:
            if step.is_first:
                count, output, past = 0, torch.zeros_like(self._pose), dict[str, collections.deque[Tensor]]()
            count, inputs = count + 1, step.inputs
            angle = 2 * math.pi * count / self._cycle
            now = {term: inputs.get(name.removeprefix(GIVEN), torch.zeros(1, 3)) for name, term in _SOURCES.items()} | {
                "projected_gravity": unrotate(inputs["quat"], torch.tensor([0.0, 0, -1])),
                "joint_pos_rel": inputs["joint_positions"] - self._pose,
                "last_action": output,
                "gait_phase": torch.tensor([[math.sin(angle), math.cos(angle)]]),
            }
            for term, length in self.lengths.items():
                past.setdefault(term, collections.deque([now[term]] * length, length)).append(now[term])
            yield torch.cat([x for frames in past.values() for x in frames], dim=1)
            output = output.index_copy(1, self._columns, step.results["action"])

    def action_term(self) -> dict[str, Tensor]:
        """Each joint's "offset", "scale" and "clip"."""
        own, held = self._actions, self._actions["held"]
        poses = dict(
            zip(own["action_names"] + held["action_names"], own["default_pose"] + held["default_pose"], strict=True)
        )
        offset = torch.tensor([poses[name] for name in self._controller.hardware.joints], dtype=torch.float64)
        scale = torch.zeros_like(offset).index_copy(0, self._columns, offset.new_tensor(own["action_scale"]))
        reach = scale.abs() * (own["action_clip"] or 1e6)
        clip = torch.stack([offset - reach, offset + reach]).clamp(*self._controller.hardware.target_range)
        return {"offset": offset, "scale": scale, "clip": clip.T}

    def settings(self) -> dict[str, Any]:
        """What deploy.yaml holds."""
        drives = self._controller.hardware.describe()
        motors = sdk_motors(drives["joints"])
        params: dict[str, object] = {"velocity_commands": {"command_name": "base_velocity"}}
        params |= {"gait_phase": {"period": round(self._cycle * self._dt, 9)}}
        kp, kd = (dict(zip(drives["joints"], drives[gain], strict=True)) for gain in ("kp", "kd"))
        ranges = _listed(getattr(self._task, "command_ranges", torch.zeros(3, 2)))
        action = {name: _listed(x) for name, x in self.action_term().items()}
        return {
            "joint_ids_map": [motors.index(name) for name in drives["joints"]],
            "step_dt": self._dt,
            "stiffness": [kp.get(name, 0.0) for name in motors],
            "damping": [kd.get(name, 0.0) for name in motors],
            "default_joint_pos": _listed(self._pose[0]),
            "commands": {
                "base_velocity": {"ranges": dict(zip(("lin_vel_x", "lin_vel_y", "ang_vel_z"), ranges, strict=True))}
            },
            "actions": {"JointPositionAction": action | {"joint_names": [".*"], "joint_ids": None}},
            "observations": {
                term: {
                    "params": params.get(term, {}),
                    "clip": None,
                    "scale": [1.0] * self.widths[term],
                    "history_length": length,
                }
                for term, length in self.lengths.items()
            },
        }

    def _values(self, step: Step) -> Tensors:
        return self._usual | step.inputs | {_COMMAND: step.inputs.get("command", torch.zeros(1, 3))}

    @torch.no_grad()
    def _clocks_cycle(self, step: Step, env: TorchEnv) -> int:
        """The steps after which all that counts them repeats, for as long as an episode of training lasts."""
        values = self._values(step) | {name: torch.zeros_like(self._usual[name]) for name in self._memory}
        longest, rows = min(round((env.cfg.max_episode_seconds or 0) / env.dt), _MAX_CYCLE), list[Tensors]()

        def first_difference(cycle: int) -> tuple[int, str] | None:
            for count in range(max(longest, cycle)):
                while len(rows) <= cycle + count:
                    now = values | {"is_first": torch.tensor(False), _COUNT: torch.tensor([len(rows)])}
                    rows.append(self._observe(now) | self._remember(now))
                rounding = 2e-5 + 2e-7 * (cycle + count)  # of a phase in float32
                for name in (x for x, y in rows[cycle + count].items() if not y.allclose(rows[count][x], 0, rounding)):
                    return count, name
            return None

        latest = 0, ""
        for cycle in range(4, _MAX_CYCLE):
            if (difference := first_difference(cycle)) is None:
                return cycle
            latest = max(latest, difference)
        raise _inexpressible(self._term_of(latest[1]), f"it does not repeat within {_MAX_CYCLE} steps")

    def _term_of(self, name: str) -> str:
        """The first that depends on a buffer, or else that name itself."""
        program = self._controller.program
        return next(
            (x for x in self._controller.terms if name in program.trace.function({x: program.terms[x]}).inputs), name
        )

    @torch.no_grad()
    def _memory_span(self, steps: Sequence[Step]) -> int:
        """The steps after which its buffers have forgotten what they held."""
        true, span = [dict(self._usual)], 0
        inputs = [self._values(step) | {"is_first": torch.tensor(step.is_first)} for step in steps]
        for index, step in enumerate(steps):
            inputs[index] |= self._controller.buffers_in(step.inputs["state"])
            true.append(self._remember(inputs[index]))
        for start in range(0, len(steps) - _MAX_MEMORY, 10) if self._memory else ():
            memory = {name: torch.zeros_like(self._usual[name]) for name in self._memory}
            for count in range(1, _MAX_MEMORY + 1):
                memory = self._remember(inputs[start + count - 1] | memory)
                if not (apart := [x for x, y in memory.items() if not y.allclose(true[start + count][x], 0, 2e-6)]):
                    break
            else:
                raise _inexpressible(self._term_of(apart[0]), f"it remembers for over {_MAX_MEMORY} steps")
            span = max(span, count)
        return span


def require_expressible(controller: Controller) -> None:
    """As far as that shows without running it."""
    sdk_motors(controller.hardware.joints)
    for name in controller.inputs.keys() - {*_SOURCES, "command", "state"}:
        raise _inexpressible(name, "it comes from outside the robot")
    if "command" in controller.inputs and controller.inputs["command"].shape != (1, 3):
        raise _inexpressible("command", "it is not three numbers")
    if controller.actor.memory_sizes or controller.actor.groups != ["policy"] or not controller.hardware.base:
        raise ConfigError(
            'format=unitree needs a free base, and a feed-forward actor on "policy" alone. Use format=controller.'
        )


def _plain_actions(env: TorchEnv, controller: Controller) -> Mapping[str, Any]:
    actions, drives = describe_actions(env), controller.hardware.describe()
    is_timeless = controller.program.trace.function({"ctrl": controller.program.ctrl}).inputs == ["action"]
    if not (is_timeless and actions["action_scale"] and actions["held"]) or set(drives["target_kinds"]) != {"position"}:
        raise ConfigError(
            "format=unitree needs targets that are a fixed scale and offset of the action. Use format=controller."
        )
    return actions


def _inexpressible(term: str, cause: str) -> ConfigError:
    return ConfigError(
        f"format=unitree cannot express the term {term.rpartition('/')[2]!r}: {cause}. Use format=controller."
    )


def _listed(values: Tensor) -> Any:
    return values.double().round(decimals=7).tolist()
