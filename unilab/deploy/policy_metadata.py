"""What an exported file says of its inputs, its outputs and its task. docs/export.md lists the keys."""

import re
from collections.abc import Collection
from functools import partial
from pathlib import PureWindowsPath
from typing import Any

import torch

from unilab.config.configurable import plain_settings
from unilab.config.validation import plain
from unilab.env.cameras import describe_camera
from unilab.env.task import Task
from unilab.env.torch_env import TorchEnv, stepper_of
from unilab.errors import ConfigError
from unilab.learning.action_metadata import PER_ACTION, describe_actions

EXPORT_VERSION = 1
_TERM_KEYS = ("name", "start", "size", "formula", "units", "scale", "frame", "joints")


def input_name(group: str) -> str:
    return "obs" if group == "policy" else group


def policy_metadata(env: TorchEnv, groups: list[str]) -> dict[str, Any]:
    own, changed = _from_the_task(env)
    meanings = own.pop("observations", {})
    layout: dict[str, list[dict[str, Any]]] = {}
    for group in groups:
        terms = layout[input_name(group)] = []
        for name, place in env.layout.observations[group].items():
            meaning = {"scale": 1.0, **meanings[name]} if name in meanings and (group, name) not in changed else {}
            terms.append(
                dict.fromkeys(_TERM_KEYS if meanings else ())
                | meaning
                | {"name": name, "start": place.start, "size": place.stop - place.start}
            )
    return {
        "format_version": EXPORT_VERSION,
        "control_period": env.dt,
        "sim_dt": env.cfg.sim_dt,
        "observations": layout,
        "obs_history": env.layout.history[groups[0] if env.layout.agents else "policy"],
        "history": {input_name(group): env.layout.history[group] for group in groups},
        "action_delay": env.cfg.action_delay,
        "task_settings": shared_settings(env.task),
        "task": _without_folders(own),
        **describe_actions(env),
        **cameras_in_use(env),
        # A few steps of a motion may well hold one pose.
        **(dict.fromkeys(("action_scale", "default_pose", "action_clip")) if "moving_targets" in own else {}),
        **({"agents": {name: list(x) for name, x in env.layout.agents.items()}} if env.layout.agents else {}),
    }


def cameras_in_use(env: TorchEnv) -> dict[str, Any]:
    cameras = [describe_camera(env.sim.model, *x) for x in stepper_of(env).context.cameras]
    return {"cameras": cameras} if cameras else {}


def shared_settings(task: Task) -> Any:
    return _without_folders(plain_settings(task))


def _without_folders(value: Any) -> Any:
    """An exported file is made to be shared, and a path tells of its maker's machine."""
    if isinstance(value, dict):
        return {_without_folders(key): _without_folders(x) for key, x in value.items()}
    if isinstance(value, list):
        return [_without_folders(x) for x in value]
    is_path = isinstance(value, str) and "\n" not in value and re.match(r"~?/[^/]+/|[A-Za-z]:[\\/]|\\\\\w", value)
    return PureWindowsPath(value).name if is_path else value


def agent_metadata(team: dict[str, Any], agent: str) -> dict[str, Any]:
    """As for a single agent, with the lists that are in action order cut down to its own columns."""
    columns, history = team["agents"][agent], team["history"][agent]
    own: dict[str, Any] = {key: [team[key][x] for x in columns] for key in PER_ACTION if team[key] is not None}
    own |= {"observations": {"obs": team["observations"][agent]}, "obs_history": history, "history": {"obs": history}}
    return team | own | {"agent": agent}


def meanings(env: TorchEnv, terms: Collection[str]) -> dict[str, Any]:
    """What the task says of those terms, where that is still true."""
    own, changed = _from_the_task(env)
    untrue = {term for _, term in changed}
    return {term: x for term, x in own.get("observations", {}).items() if term in terms and term not in untrue}


def _from_the_task(env: TorchEnv) -> tuple[dict[str, Any], set[tuple[str, str]]]:
    """Its own metadata, and the groups and terms of which that is untrue, because a subclass has changed them."""
    describer: Any = next(cls for cls in type(env.task).__mro__ if "export_metadata" in vars(cls))
    is_inherited = describer is not type(env.task) and describer is not Task
    try:
        own = dict(plain(env.task.export_metadata(env.sim), "the task's export_metadata()"))
        return own, _observed_differently(env, describer) if is_inherited and issubclass(describer, Task) else set()
    except (AttributeError, LookupError, ConfigError):
        if not is_inherited:
            raise
        return {}, set()  # the subclass has replaced what its base describes


@torch.no_grad()
def _observed_differently(env: TorchEnv, describer: type[Task]) -> set[tuple[str, str]]:
    context, generator = stepper_of(env).context, torch.Generator().manual_seed(0)
    for _ in range(3):  # so that no term is still at rest
        env.step(env.action_limit * torch.randn(env.num_envs, env.num_actions, generator=generator) / 4)
    actual, theirs = (context.call("observe", x) for x in (env.task.observe, partial(describer.observe, env.task)))
    return {
        (group, name)
        for group, terms in actual.items()
        for name, values in terms.items()
        if name not in theirs.get(group, ()) or not values.equal(theirs[group][name])
    }
