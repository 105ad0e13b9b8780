"""Runs a controller beside its env, which shows whether it does what was trained."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from unilab.cuda.graphs import run_eagerly
from unilab.deploy.controller import Controller, newest
from unilab.deploy.trace import Tensors
from unilab.env.torch_env import TorchEnv, stepper_of
from unilab.errors import ConfigError
from unilab.learning.networks.models import Actor
from unilab.learning.policy import Policy

TOLERANCE = 1e-4
_STEPS, _RESET = 360, 40
_STOP, _SET_OFF = 100, 300  # for a task that can be steered
_NOT_TRACED = "Keep the task's state in a sim.buffer, and draw with sim.uniform. Or export with format=policy"


class Step(NamedTuple):
    is_first: bool
    inputs: Tensors
    results: Tensors
    """Of `Controller.step`."""


@torch.no_grad()
def calm_controller(env: TorchEnv, actor: Actor) -> tuple[Controller, Tensors]:
    """It also gives the readings at a typical start. From now on the env has no noise, and its episodes no end."""
    stepper, task, sim = stepper_of(env), env.task, env.sim
    stepper.context.random.is_calm, stepper.segments.max_steps = True, 2**60
    task.before_evaluation(sim)
    starts = [(env.reset(), sim.qpos.clone(), sim.qvel.clone())[1:] for _ in range(4)]
    stepper.context.random.block.fill_(0.5)
    stepper.start_episodes(run_eagerly)
    stepper.segments.observations.record_start(stepper.segments.ended)
    controller = Controller(env, actor, starts)
    for name in (x for x in ("terminations", "truncations") if callable(getattr(task, x))):
        own = getattr(task, name)
        setattr(task, name, lambda sim, own=own: {key: torch.zeros_like(x) for key, x in own(sim).items()})
    return controller, controller.read(env)


@torch.no_grad()
def rehearse(env: TorchEnv, controller: Controller) -> list[Step]:
    """The env gets the controller's actions, so that rounding cannot take the two apart."""
    steps, policy, ctrl = list[Step](), Policy(controller.actor, 0), stepper_of(env).segments.ctrl
    for number in range(_STEPS):
        if number in (0, _RESET):
            env.reset()
        if is_first := not env.sim.episode_step:
            state = torch.zeros_like(controller.inputs["state"])
            policy.reset()
        obs, inputs = env.get_observations(), controller.read(env) | {"state": state}
        results = controller.step(inputs)
        expected = {term: newest(env, obs, term) for term in controller.terms} | {"action": policy(obs)}
        if callable(env.task.steer) and number in (_STOP, _SET_OFF):
            env.task.steer(torch.zeros(len(env.task.command_names)) if number == _STOP else None)
        env.step(results["action"])
        require_same(results, expected | {"targets": controller.hardware.targets(ctrl)}, number, _NOT_TRACED)
        steps.append(Step(is_first, inputs, results))
        state = results["next_state"]
    return steps


def require_same(got: Mapping[str, Tensor], expected: Mapping[str, Tensor], step: int, advice: str) -> None:
    for name, values in expected.items():
        own = got[name].reshape(values.shape)
        if not own.allclose(values, TOLERANCE, TOLERANCE):
            what = f"the term {name.partition('/')[2]!r}" if "/" in name else f"the {name.replace('_', ' ')}"
            raise ConfigError(
                f"Nothing was written: in step {step} of a check against the env, {what} was off by "
                f"{float((own - values).abs().max()):.2g}. {advice}."
            )
