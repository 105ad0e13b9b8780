"""The settings of a training run, checked before anything slow is imported. Their defaults are in configs/.

A run stores all of its settings. So a field that is added here needs a default, which must be what older runs did.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from unilab.config.env import Count, EnvCfg, Positive
from unilab.config.task_settings import TaskSettings
from unilab.config.validation import converted, plain, validated
from unilab.errors import ConfigError, suggest

_Share = Annotated[float, Field(ge=0, le=1)]
_Weight = Annotated[float, Field(ge=0, le=1e6)]
_Scale = Annotated[float, Field(ge=1e-12, le=1e6)]
_Repeats = Annotated[Count, Field(le=10_000)]
_Size = Annotated[Count, Field(le=2**40)]
_Width = Annotated[int, Field(ge=1, le=16384)]
_Layers = Annotated[list[_Width], Field(min_length=1, max_length=100)]

_Activation = Literal["elu", "relu", "tanh", "gelu", "swish"]
_Rnn = Literal["gru", "lstm"]


def _distinct(groups: list[str]) -> list[str]:
    if len(set(groups)) < len(groups):
        raise ValueError("name each group once")
    return groups


_Groups = Annotated[list[str], Field(min_length=1), AfterValidator(_distinct)]

ROLES = ("actor", "critic")
FIXED_BY_WEIGHTS = (
    *("name", "hidden_dims", "cnn_channels", "activation", "normalize_observations", "init_std", "init_alpha"),
    *("rnn", "rnn_size", "teacher", "actor_options", "critic_options", "actor_groups", "critic_groups"),
    *("share_weights", "optimizer"),
)
"""The settings that a resumed run cannot change."""


@dataclass(kw_only=True)
class BuiltinOptions:
    """What `actor_options` or `critic_options` can set for one built-in network alone."""

    hidden_dims: _Layers
    cnn_channels: _Layers
    activation: _Activation


@dataclass(kw_only=True)
class AlgoCfg(BuiltinOptions):
    name: str
    normalize_observations: bool
    steps_per_env: _Size
    learning_rate: Annotated[float, Field(gt=0, le=10)]
    actor_options: dict[str, Any] = field(default_factory=dict)
    actor_groups: _Groups | None = None


@dataclass(kw_only=True)
class _WithCritic(AlgoCfg):
    gamma: _Share
    critic_options: dict[str, Any] = field(default_factory=dict)
    critic_groups: _Groups | None = None


@dataclass(kw_only=True)
class OnPolicyCfg(AlgoCfg):
    actor: str | type | None = None
    """The user's own network. Before it is built, its class takes the place of a name."""
    init_std: _Scale
    epochs: _Repeats
    minibatches: Count
    max_grad_norm: Annotated[float, Field(gt=0, le=1e30)]
    tf32: bool = False


@dataclass(kw_only=True)
class PpoCfg(OnPolicyCfg, _WithCritic):
    critic: str | type | None = None
    desired_kl: _Scale | None
    reward_scale: _Scale
    lam: _Share
    clip: Annotated[float, Field(gt=0, le=1e12)]
    entropy_coef: _Weight
    value_coef: _Weight
    entropy_half_life: Annotated[float, Field(gt=0)] | None = None
    desired_kl_decay: Annotated[float, Field(gt=0)] | None = None
    ema_share: _Share = 0.0
    optimizer: Literal["adam", "soap"] = "adam"
    critic_learning_rate: Annotated[float, Field(gt=0, le=10)] | None = None
    estimated_terms: list[str] = field(default_factory=list)
    estimation_coef: _Weight = 3.0
    symmetry: bool = False


@dataclass(kw_only=True)
class RecurrentPpoCfg(PpoCfg):
    rnn: _Rnn
    rnn_size: _Width


@dataclass(kw_only=True)
class DistillCfg(OnPolicyCfg):
    teacher: str | None
    rnn: _Rnn | None
    rnn_size: _Width


@dataclass(kw_only=True)
class SacCfg(_WithCritic):
    steps_per_env: _Repeats
    updates_per_step: _Repeats
    batch_size: _Size
    replay_capacity: _Size
    warmup_transitions: Annotated[int, Field(ge=0)]
    return_steps: Annotated[int, Field(ge=1, le=100)]
    tau: _Share
    init_alpha: _Scale
    target_std: _Scale


@dataclass(kw_only=True)
class MultiAgentCfg:
    share_weights: bool


@dataclass(kw_only=True)
class MultiAgentPpoCfg(PpoCfg, MultiAgentCfg): ...


@dataclass(kw_only=True)
class MultiAgentSacCfg(SacCfg, MultiAgentCfg): ...


ALGOS = {"ppo": PpoCfg, "ppo_recurrent": RecurrentPpoCfg, "sac": SacCfg, "distill": DistillCfg}
ALGOS |= {"ippo": MultiAgentPpoCfg, "mappo": MultiAgentPpoCfg, "isac": MultiAgentSacCfg}
FOR_ONE_AGENT = {"ippo": "ppo", "mappo": "ppo", "isac": "sac"}
"""The algorithm that each multi-agent one builds on."""


def algo_cfg(settings: Mapping[str, Any]) -> AlgoCfg:
    name = str(settings.get("name"))
    if name not in ALGOS:
        raise ConfigError(f"Unknown algo.name {name!r}. {suggest(name, ALGOS)}")
    for role in ROLES:
        if f"{role}_hidden_dims" in settings:
            raise ConfigError(f"Unknown setting 'algo.{role}_hidden_dims'. Set algo.{role}_options.hidden_dims.")
        if issubclass(ALGOS[name], SacCfg) and role in settings:
            other = "ppo" if name == "sac" else "ippo"
            raise ConfigError(f"algo={name} has only its built-in networks. Drop algo.{role}, or use algo={other}.")
        if is_per_agent(name, role) and (groups := settings.get(f"{role}_groups")):
            way_out = "Drop that setting" + (", or use algo=mappo" if role == "critic" else "")
            raise ConfigError(
                f"With algo={name}, each {role} sees its agent's own group, and not algo.{role}_groups={groups}. "
                f"{way_out}."
            )
    cfg: AlgoCfg = ALGOS[name](**validated(ALGOS[name], settings, "algo."))
    for role in roles_of(cfg):
        key = f"{role}_options"
        setattr(cfg, key, plain(getattr(cfg, key), f"algo.{key}"))  # so that it is built as it will be when loaded
        if custom_network(cfg, role) is None:
            builtin_options(cfg, role)
    if getattr(cfg, "rnn", None) and custom_network(cfg, "actor"):
        raise ConfigError(
            "An actor of your own keeps no memory from step to step, so it cannot be recurrent. Use algo=ppo, or "
            "algo=distill without algo.rnn, and give it past frames with env.obs_history."
        )
    if isinstance(cfg, DistillCfg) and not cfg.teacher:
        raise ConfigError("algo=distill needs a teacher. Name a trained run: algo.teacher=RUN.")
    return cfg


def is_per_agent(algo: str, role: str) -> bool:
    """Whether each agent has an "actor", or a "critic", that sees only its own group."""
    return algo in FOR_ONE_AGENT and (algo, role) != ("mappo", "critic")


def require_suited(algo: str, task: str, agents: Collection[str]) -> None:
    if agents and algo not in FOR_ONE_AGENT:
        others = "algo=isac" if algo == "sac" else "algo=mappo or algo=ippo"
        raise ConfigError(f"algo={algo} trains one agent, and {task} has {len(agents)}: {list(agents)}. Use {others}.")
    if not agents and algo in FOR_ONE_AGENT:
        raise ConfigError(
            f"algo={algo} is for several agents, and {task} adds none with sim.add_agent(). "
            f"Use algo={FOR_ONE_AGENT[algo]}."
        )


def roles_of(cfg: AlgoCfg) -> tuple[str, ...]:
    return ROLES if isinstance(cfg, _WithCritic) else ROLES[:1]


def custom_network(cfg: AlgoCfg, role: str) -> Any:
    """The class, or the name, of the user's "actor" or "critic". None for a built-in one."""
    return getattr(cfg, role, None)


def builtin_options(cfg: AlgoCfg, role: str) -> BuiltinOptions:
    shared = {x.name: getattr(cfg, x.name) for x in fields(BuiltinOptions)}
    return BuiltinOptions(
        **shared | converted(BuiltinOptions, getattr(cfg, f"{role}_options"), f"algo.{role}_options.")
    )


@dataclass(kw_only=True)
class TrainCfg:
    task_name: str
    """As the user gave it; it names the run."""
    task_class: str
    """Any name that `find_task` takes."""
    task: TaskSettings
    env: EnvCfg
    algo: AlgoCfg
    iterations: Annotated[int, Field(ge=0)] | None
    """None until the env is built, if the task is to say."""
    max_seconds: Positive | None
    run_dir: str | None
    resume: str | None
    checkpoint_interval: Count
    keep_checkpoints: Count
    video_interval: Count | None
    video_seconds: Annotated[float, Field(gt=0, le=600)]
    wandb: str | None
    init_from: str | None = None
    eval_interval: Count | None = None
    eval_episodes: Annotated[Count, Field(le=10**6)] = 100


def check_sizes(algo: AlgoCfg, num_envs: int) -> None:
    """Refuse an algorithm whose batches this many envs cannot fill."""
    if isinstance(algo, OnPolicyCfg) and getattr(algo, "rnn", None) and num_envs % algo.minibatches:
        raise ConfigError(
            f"A recurrent policy's training splits the envs evenly, and env.num_envs={num_envs} is not a multiple of "
            f"algo.minibatches={algo.minibatches}. Change either."
        )
    if isinstance(algo, OnPolicyCfg) and num_envs * algo.steps_per_env < algo.minibatches:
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
