"""The settings of a training run, checked before anything slow is imported. Their defaults are in configs/.

A run stores all of its settings. So a field that is added here needs a default, which must be what older runs did.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from unilab.config.env import Count, EnvCfg, Positive
from unilab.config.task_settings import TaskSettings
from unilab.config.validation import validated
from unilab.errors import ConfigError, suggest

_Share = Annotated[float, Field(ge=0, le=1)]
_Weight = Annotated[float, Field(ge=0, le=1e6)]
_Scale = Annotated[float, Field(ge=1e-12, le=1e6)]
_Repeats = Annotated[Count, Field(le=10_000)]
_Size = Annotated[Count, Field(le=2**40)]
_Width = Annotated[int, Field(ge=1, le=16384)]
_Layers = Annotated[list[_Width], Field(min_length=1, max_length=100)]

FIXED_BY_WEIGHTS = (
    *("name", "hidden_dims", "cnn_channels", "activation", "normalize_observations", "init_std", "init_alpha"),
    *("rnn", "rnn_size"),
)
"""The settings that a resumed run cannot change."""


@dataclass(kw_only=True)
class AlgoCfg:
    name: str
    hidden_dims: _Layers
    cnn_channels: _Layers
    activation: Literal["elu", "relu", "tanh", "gelu", "swish"]
    normalize_observations: bool
    steps_per_env: _Size
    learning_rate: Annotated[float, Field(gt=0, le=10)]
    gamma: _Share


@dataclass(kw_only=True)
class PpoCfg(AlgoCfg):
    init_std: _Scale
    epochs: _Repeats
    minibatches: Count
    desired_kl: _Scale | None
    reward_scale: _Scale
    lam: _Share
    clip: Annotated[float, Field(gt=0, le=1e12)]
    entropy_coef: _Weight
    value_coef: _Weight
    max_grad_norm: Annotated[float, Field(gt=0, le=1e30)]
    tf32: bool = False


@dataclass(kw_only=True)
class RecurrentPpoCfg(PpoCfg):
    rnn: Literal["gru", "lstm"]
    rnn_size: _Width


@dataclass(kw_only=True)
class SacCfg(AlgoCfg):
    steps_per_env: _Repeats
    updates_per_step: _Repeats
    batch_size: _Size
    replay_capacity: _Size
    warmup_transitions: Annotated[int, Field(ge=0)]
    return_steps: Annotated[int, Field(ge=1, le=100)]
    tau: _Share
    init_alpha: _Scale
    target_std: _Scale


ALGOS = {"ppo": PpoCfg, "ppo_recurrent": RecurrentPpoCfg, "sac": SacCfg}


def algo_cfg(settings: Mapping[str, Any]) -> AlgoCfg:
    name = str(settings.get("name"))
    if name not in ALGOS:
        raise ConfigError(f"Unknown algo.name {name!r}. {suggest(name, ALGOS)}")
    cfg: AlgoCfg = ALGOS[name](**validated(ALGOS[name], settings, "algo."))
    return cfg


@dataclass(kw_only=True)
class TrainCfg:
    task_name: str
    """As the user gave it; it names the run."""
    task_class: str
    """Any name that `find_task` takes."""
    task: TaskSettings
    env: EnvCfg
    algo: AlgoCfg
    iterations: Annotated[int, Field(ge=0)]
    max_seconds: Positive | None
    run_dir: str | None
    resume: str | None
    checkpoint_interval: Count
    keep_checkpoints: Count
    video_interval: Count | None
    video_seconds: Annotated[float, Field(gt=0, le=600)]
    wandb: str | None


def check_sizes(algo: AlgoCfg, num_envs: int) -> None:
    """Refuse an algorithm whose batches this many envs cannot fill."""
    if isinstance(algo, RecurrentPpoCfg) and num_envs % algo.minibatches:
        raise ConfigError(
            f"algo=ppo_recurrent splits the envs evenly, and env.num_envs={num_envs} is not a multiple of "
            f"algo.minibatches={algo.minibatches}. Change either."
        )
    if isinstance(algo, PpoCfg) and num_envs * algo.steps_per_env < algo.minibatches:
        raise ConfigError(
            f"{num_envs} envs x algo.steps_per_env={algo.steps_per_env} is too few samples for "
            f"algo.minibatches={algo.minibatches}. Lower that, or collect more."
        )
    if isinstance(algo, SacCfg):
        needed = num_envs * max(algo.return_steps, -(-algo.warmup_transitions // num_envs))
        if algo.replay_capacity < needed:
            raise ConfigError(
                f"algo.replay_capacity={algo.replay_capacity} cannot hold algo.warmup_transitions and "
                f"algo.return_steps for {num_envs} envs. Raise it to {needed}, or lower those."
            )
