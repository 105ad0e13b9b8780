"""`unilab.robustness`: where a policy breaks, as its robot comes to differ from the model."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import mujoco
import numpy as np
import torch
from torch import Tensor

from unilab.common.quiet import quiet_log
from unilab.config.env import Randomize
from unilab.config.resolver import env_cfg
from unilab.config.validation import Settings
from unilab.deploy.margins import Margin, Margins
from unilab.deploy.stresses import STRESSES, changed_fields
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv, stepper_of
from unilab.learning.evaluate import checked_episodes, score
from unilab.learning.networks.models import Actor
from unilab.learning.policy import Policy, load_parts
from unilab.learning.runs.checkpoint import RunPath, open_checkpoint
from unilab.learning.runs.trust import trusting
from unilab.robots import anatomy
from unilab.robots.actuators import torque_limits
from unilab.robots.armature import MOST_DAMPING
from unilab.robots.drives import drives
from unilab.robots.motors import DAMPING_COLUMN

_FINE_STEP, _MAX_REFINEMENT = 0.005, 10  # s, and parts of a step
_PUSH_SECONDS = 4.0
_USUAL_NOISE = 0.02  # of an observation's spread, for a task that has no noise of its own
_MORE_FAILURES, _LOST_RETURN = 0.1, 0.25  # than in the nominal condition, at which a policy counts as broken


class Condition(TypedDict):
    name: str
    value: float | None
    mean_return: float
    metrics: dict[str, float]
    breaks: bool


class Report(TypedDict):
    conditions: list[Condition]
    """The first is "nominal"."""
    margins: dict[str, Margin]
    """By joint, in that first one."""
    episodes: int
    iteration: int


def robustness(
    run: RunPath,
    episodes: int = 20,
    task_options: Mapping[str, Any] | None = None,
    *,
    task: str | type[Task] | Task | None = None,
    trust_code: bool = False,
    on_progress: Callable[[int, int], object] | None = None,
    **cfg: Any,
) -> Report:
    """Score a policy under one stress at a time, in place of its randomisation, as `unilab robustness` does.

    Every condition has the same starts and commands. `on_progress` gets the conditions that are done, and their
    number. The other arguments are as for `evaluate`.
    """
    room = Randomize(field="actuator_delay", op="add", range=(0, max(STRESSES["latency"].values)), when="startup")
    cfg = {"num_envs": checked_episodes(episodes), "randomize": [room], "max_divergence_rate": 1} | cfg
    env_cfg(cfg)  # before anything slow
    checkpoint = open_checkpoint(run)
    stored, given = checkpoint.config["task"], dict(task_options or {})
    usual = fine_physics(checkpoint.config, _calm_step(checkpoint.model())) | (
        {"push_speed": 0} if "push_speed" in stored else {}
    )
    if stored.get("keep_solver") is False:  # the fast friction cone lets a foot slip where the model's own trips it
        usual["keep_solver"] = "contacts"
    is_timed = any(key in layer for key in ("sim_dt", "decimation") for layer in (given, cfg))
    options = {key: x for key, x in usual.items() if not (is_timed and key in ("sim_dt", "decimation"))} | given

    def loaded(**more: float) -> "_Bench":
        with trusting(trust_code):
            env, actor = load_parts(checkpoint, options | more, task, cfg)
        return _Bench(stack.enter_context(env), actor, episodes)

    with contextlib.ExitStack() as stack:
        bench = loaded()
        model, margins = bench.env.sim.model, Margins(bench.env)
        todo: list[tuple[str, float]] = [(name, x) for name, stress in STRESSES.items() for x in stress.values]
        todo = [x for x in todo if x[0] != "joint_damping" or model.dof_damping.any()]
        with stepper_of(bench.env).context.touches.after_each_substep(margins.note):
            conditions = [bench.score("nominal", None)]
        for name, value in todo:
            if on_progress:
                on_progress(len(conditions), len(todo) + 1)
            if name == "noise" and isinstance(own := options.get("noise", stored.get("noise")), float | int) and own:
                with quiet_log("unilab"):
                    conditions.append(loaded(noise=min(100, own * value)).score("nominal", None))
                conditions[-1] |= {"name": name, "value": value}
            else:
                conditions.append(bench.score(name, value))
            conditions[-1]["breaks"] = _is_broken(conditions[-1], conditions[0])
    return Report(conditions=conditions, margins=margins.by_joint(), episodes=episodes, iteration=checkpoint.iteration)


def fine_physics(config: Settings, longest: float = math.inf) -> Settings:
    """The settings that give a run's task steps of at most that, and a legged one 5 ms and all its colliders."""
    is_legged = config["task"].keys() >= {"collisions", "keep_solver"}
    sim_dt, decimation = config["env"]["sim_dt"], config["env"]["decimation"]
    parts = min(math.ceil(sim_dt / min(longest, _FINE_STEP if is_legged else sim_dt) - 1e-6), _MAX_REFINEMENT)
    steps = {"sim_dt": sim_dt / parts, "decimation": decimation * parts} if parts > 1 else {}
    return steps | ({"collisions": "all"} if is_legged else {})


def _calm_step(model: mujoco.MjModel) -> float:
    """With a longer one, a servo that has saturated goes on swinging from limit to limit, which no real one does."""
    steps = []
    for joint, drive in drives(model).items():
        servo = model.actuator(drive.actuator)
        is_dc = servo.gaintype[0] == mujoco.mjtGain.mjGAIN_DCMOTOR
        kd = (servo.gainprm[DAMPING_COLUMN] if is_dc else -servo.biasprm[2]) * drive.gear**2
        if kd > 0 and np.isfinite(torque_limits(model, joint, drive.actuator, drive.gear)).any():
            steps.append(MOST_DAMPING / (kd * model.dof_invweight0[model.jnt_dofadr[joint]]))
    return float(min(steps, default=math.inf))


def _is_broken(condition: Condition, nominal: Condition) -> bool:
    now, before = condition["metrics"], nominal["metrics"]
    failures = [now[x] - before[x] for x in ("terminated", "diverged")] + [
        before.get("success", 0) - now.get("success", 0)
    ]
    lost = nominal["mean_return"] - condition["mean_return"]
    return max(failures) > _MORE_FAILURES - 1e-9 or lost > _LOST_RETURN * abs(nominal["mean_return"])


class _Bench(Policy):
    """An env and its policy, which between two steps adds the noise and the pushes."""

    def __init__(self, env: TorchEnv, actor: Actor, episodes: int) -> None:
        super().__init__(actor, 0)
        self.env, self._episodes, self._start = env, episodes, env.state_dict()
        self._spreads: dict[str, Tensor] = {}
        self._changed, self._groups = {"actuator_delay"}, actor.groups
        self._period = max(2, min(round(_PUSH_SECONDS / env.dt), stepper_of(env).segments.max_steps))

    def score(self, name: str, value: float | None) -> Condition:
        env, model = self.env, self.env.sim.model
        env.load_state_dict(self._start)  # with a curriculum's stage
        fields = changed_fields(model, name, value or 0)
        self._changed |= fields.keys()
        for field in self._changed:
            env.set_param(field, fields.get(field, getattr(model, field)))
        self._stress, self._steps, self._generator = {name: value or 0}, 0, torch.Generator().manual_seed(0)
        result = score(env, self, self._episodes)
        return Condition(
            name=name, value=value, mean_return=result["mean_return"], metrics=result["metrics"], breaks=False
        )

    def __call__(self, obs: Mapping[str, Tensor]) -> Tensor:
        self._steps += 1
        for group in self._groups if "nominal" in self._stress else ():
            spread = self._spreads.setdefault(group, torch.zeros_like(obs[group][0]))
            spread.lerp_(obs[group].std(dim=0, correction=0), 1 / self._steps)
        if factor := self._stress.get("noise"):
            obs = {x: obs[x] + factor * _USUAL_NOISE * self._spreads[x] * self._drawn(obs[x]) for x in self._groups}
        if self._stress.get("pushes") and self._steps % self._period == self._period // 2:
            self._push(self._stress["pushes"])
        return super().__call__(obs)

    def _drawn(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator).to(like.device)

    def _push(self, speed: float) -> None:
        """A floating base gets it along the ground. Any other robot's joints share it."""
        sim, model = self.env.sim, self.env.sim.model
        qvel = sim.qvel.clone()
        for root in anatomy.robot_roots(model):
            dofs = sim.tensor((model.body_rootid[model.dof_bodyid] == root).nonzero()[0], torch.int64)
            dofs = dofs[:2] if model.jnt_type[model.dof_jntid[dofs[0]]] == mujoco.mjtJoint.mjJNT_FREE else dofs
            qvel[:, dofs] += speed * torch.nn.functional.normalize(self._drawn(qvel[:, dofs]))
        sim.write("qvel", qvel, sim.episode_step >= 0)
