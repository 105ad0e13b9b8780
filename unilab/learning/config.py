"""The settings of a training run, checked before anything slow is imported. Their defaults are in configs/."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from unilab.backends.registry import check_backend_name
from unilab.env.config import Count, EnvCfg, Positive
from unilab.env.task import Task
from unilab.settings import validated
from unilab.tasks.registry import create_task, find_task

_Share = Annotated[float, Field(ge=0, le=1)]
_Weight = Annotated[float, Field(ge=0)]


@dataclass(kw_only=True)
class PpoCfg:
    name: Literal["ppo"]
    hidden_dims: Annotated[list[Annotated[int, Field(ge=1, le=16384)]], Field(min_length=1)]
    activation: Literal["elu", "relu", "tanh", "gelu", "swish"]
    normalize_observations: bool
    init_std: Positive
    steps_per_env: Count
    epochs: Count
    minibatches: Count
    learning_rate: Positive
    desired_kl: Positive | None
    reward_scale: Positive
    gamma: _Share
    lam: _Share
    clip: Positive
    entropy_coef: _Weight
    value_coef: _Weight
    max_grad_norm: Positive


@dataclass(kw_only=True)
class TrainCfg:
    task_name: str
    """As the user gave it; it names the run."""
    task_class: str
    """Any name that `find_task` takes."""
    task: Task
    env: EnvCfg
    algo: PpoCfg
    iterations: Annotated[int, Field(ge=0)]
    max_seconds: Positive | None
    run_dir: str | None
    checkpoint_interval: Count


@dataclass
class _Sections:
    env: dict[str, Any]
    algo: dict[str, Any]
    task: dict[str, Any]


def train_cfg(settings: Mapping[str, Any]) -> TrainCfg:
    """Check a composed config, and make its task."""
    names = [field.name for field in dataclasses.fields(_Sections)]
    sections = _Sections(**validated(_Sections, {name: settings[name] for name in names}, ""))
    env = EnvCfg(**validated(EnvCfg, sections.env, "env."))
    check_backend_name(env.backend)
    algo = PpoCfg(**validated(PpoCfg, sections.algo, "algo."))
    task = create_task(find_task(settings["task_class"]), sections.task)
    rest = {key: value for key, value in settings.items() if key not in names}
    return TrainCfg(env=env, algo=algo, task=task, **validated(TrainCfg, rest, "", given_elsewhere=names))
