"""`EnvCfg`: how a task is run."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StrictBool, model_validator
from pydantic.dataclasses import dataclass

from unilab.config.validation import reject_unknown

FROM_TASK = ("sim_dt", "decimation", "max_episode_seconds", "randomize")
"""The fields that a task has too. Where one is None here, the task's counts."""

MAX_FRAMES = 1000
"""The longest observation history, action delay and flight record."""
MAX_SUBSTEPS = 10_000
MAX_MAGNITUDE = 1e9
"""Of a weight or a range. Squared and summed, a larger one would overflow float32."""


def _ordered(value: Any) -> Any:
    if isinstance(value, tuple) and value[0] > value[1]:
        raise ValueError("a range goes from low to high")
    return value


def _regular_expression(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return pattern


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    return value


def _on_or_off(value: Any) -> Any:
    return ("off", "on")[value] if isinstance(value, bool) else value  # YAML reads a bare `on` as true


def _as_text(value: Any) -> Any:
    return None if value is None else str(value)  # takes a torch.device or a Path too


class Checked:
    """A base for pydantic dataclasses, which makes the error for an unknown field suggest a known one."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_fields(cls, data: Any) -> Any:
        given = data if isinstance(data, dict) else getattr(data, "kwargs", None)
        reject_unknown(given or (), vars(cls)["__dataclass_fields__"])
        return data


Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_bool)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Moderate = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
Substeps = Annotated[Count, Field(le=MAX_SUBSTEPS)]
Range = Annotated[tuple[Moderate, Moderate], AfterValidator(_ordered)]
Pattern = Annotated[str, AfterValidator(_regular_expression)]
_Delay = Annotated[int, Field(ge=0, le=MAX_FRAMES)]
_Frames = Annotated[int, Field(ge=1, le=MAX_FRAMES)]
_Room = Annotated[Count, Field(le=100_000)]
_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True)


@dataclass(config=_CONFIG, kw_only=True)
class Randomize(Checked):
    """Gives one model field a random value per env, always starting from the model's nominal value."""

    field: str
    """An `MjModel` field, such as "body_mass", "geom_friction", "actuator_gainprm" or "opt.gravity"."""
    range: Range
    """Each element draws uniformly from this."""
    names: Pattern = ".*"
    """A regular expression that must match the whole name of each body, geom, joint or actuator to change."""
    op: Literal["scale", "add", "set"] = "scale"
    when: Literal["reset", "startup"] = "reset"
    columns: tuple[int, ...] | None = None
    """Which components of a vector field. By default sliding friction, an actuator's gain or damping, or else all."""
    inertia: bool = True
    """For "body_mass": whether the body's inertia scales with it."""
    shared: bool = False
    """One draw for all the elements of an env, as for a floor's friction or a link's latency."""
    log: bool = False
    """Draw the logarithm uniformly, for a value whose order of magnitude is in doubt."""


@dataclass(config=_CONFIG, kw_only=True)
class EnvCfg(Checked):
    """Every field has a default, and an unknown one is an error. docs/configuration.md describes them all."""

    num_envs: Annotated[Count, Field(le=2**40)] = 256
    seed: Annotated[int, Field(ge=0)] = 0
    backend: str = "auto"
    device: Annotated[str | None, BeforeValidator(_as_text)] = None

    sim_dt: Annotated[float, Field(ge=1e-12, le=100)] | None = None
    decimation: Substeps | None = None
    max_episode_seconds: Positive | None = None
    randomize: list[Randomize] | None = None

    defer_finite_validation: bool = True
    finite_validation_interval: Count = 32
    mjwarp_validate_tensor_finite: StrictBool = False
    on_divergence: Literal["reset", "raise"] = "reset"
    max_divergence_rate: Annotated[float, Field(ge=0, le=1)] = 0.1
    divergence_reward: Moderate = 0.0
    recorder_steps: Annotated[int, Field(ge=0, le=MAX_FRAMES)] = 16
    dump_dir: Annotated[str | None, BeforeValidator(_as_text)] = None

    graphs: Annotated[Literal["auto", "on", "off"], BeforeValidator(_on_or_off)] = "auto"
    compile: bool = False
    deterministic: bool = False
    mjwarp_nconmax: _Room | None = None
    mjwarp_njmax: _Room | None = None
    num_threads: Annotated[int, Field(ge=1, le=4096)] | None = None

    obs_history: _Frames | dict[str, _Frames] = 1
    action_delay: Annotated[_Delay | tuple[_Delay, _Delay], AfterValidator(_ordered)] = 0
    camera_near: Annotated[float, Field(gt=0, le=1e6)] | None = 0.01


def frames_by_group(obs_history: Any) -> dict[str, Any]:
    """A single number is for the group "policy"."""
    return dict(obs_history) if isinstance(obs_history, Mapping) else {"policy": obs_history}


def env_backend_kwargs(cfg: EnvCfg) -> dict[str, Any]:
    """The options that a backend's factory gets. All are always present, so no backend's default is inherited."""
    names = ("mjwarp_validate_tensor_finite", "mjwarp_nconmax", "mjwarp_njmax", "num_threads", "deterministic")
    return {name: getattr(cfg, name) for name in names}
