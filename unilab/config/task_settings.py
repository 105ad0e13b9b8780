"""The settings that every task has, and what keeps those that were given apart from those that were inferred."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Optional, TypeAlias, TypeVar

from unilab.common.python_state import copy_containers, python_state
from unilab.config.configurable import Configurable, setting_names
from unilab.config.env import FROM_TASK, Count, EnvCfg, Moderate, Positive, Randomize
from unilab.config.validation import Settings, converted, plain, reject_unknown

if TYPE_CHECKING:
    T = TypeVar("T")
    Inferred: TypeAlias = T | Any
else:
    Inferred = Optional
"""The hint of a setting that may be None until `build` has filled it in."""

RECORD = "_inferred"  # an attribute of the task, so that a copy has it too


class _Replaced(NamedTuple):
    given: object
    result: object
    """As a `python_state`."""
    by_env: bool = False


@dataclasses.dataclass
class _RewardWeights:
    reward_weights: dict[str, Moderate]


@dataclasses.dataclass(init=False, kw_only=True)
class TaskSettings(Configurable):
    """The base of `unilab.Task`."""

    sim_dt: Positive | None = None
    """Seconds per physics step. None keeps the model's."""
    decimation: Count = 1
    """Physics steps per action."""
    max_episode_seconds: Positive = 20.0
    reward_weights: dict[str, float] = dataclasses.field(default_factory=dict)
    """A factor for each reward term; 1 for a term that is not listed."""
    randomize: list[Randomize] = dataclasses.field(default_factory=list)

    preset: ClassVar[str | None] = None
    """The shipped preset whose settings it starts from. By default, that of its nearest shipped base."""

    def fill_in(self, **inferred: object) -> None:
        """For `build`: give settings the values that were inferred. A run stores what was given beside them."""
        reject_unknown(inferred, setting_names(type(self)), "task.")
        for name, value in inferred.items():
            _replace(self, name, getattr(self, name), value)

    @classmethod
    def _section(cls) -> str:
        return "task."

    @classmethod
    def _check(cls, values: Settings) -> None:
        converted(_RewardWeights, {"reward_weights": values["reward_weights"]}, "task.")


def _replace(task: TaskSettings, name: str, old: object, new: object, by_env: bool = False) -> None:
    record, state = vars(task).get(RECORD, {}), python_state(new)
    if name in record:
        vars(task)[RECORD] = record | {name: record[name]._replace(result=state)}
    elif state != python_state(old):
        vars(task)[RECORD] = record | {name: _Replaced(copy_containers(old), state, by_env)}
    setattr(task, name, new)


@contextlib.contextmanager
def inferring(task: TaskSettings, cfg: EnvCfg, afresh: bool = True) -> Iterator[None]:
    """Around `build`, which sees `env.sim_dt` and the like as the task's own settings.

    With `afresh`, what an earlier build inferred is inferred again, unless the user has set it since.
    """
    record: dict[str, _Replaced] = vars(task).get(RECORD, {})
    kept = vars(task)[RECORD] = {name: x for name, x in record.items() if not (afresh or x.by_env)}
    for name in record.keys() - kept.keys():
        if python_state(getattr(task, name)) == record[name].result:
            setattr(task, name, copy_containers(record[name].given))
    for name in (x for x in FROM_TASK if getattr(cfg, x) is not None):
        _replace(task, name, getattr(task, name), copy_containers(getattr(cfg, name)), by_env=True)
    before = {name: copy_containers(getattr(task, name)) for name in setting_names(type(task)) if hasattr(task, name)}
    try:
        yield
    finally:  # `build` may also assign to a setting, or change it in place
        for name, old in before.items():
            _replace(task, name, old, getattr(task, name))


def inferred_settings(task: TaskSettings) -> Settings:
    """Each setting that `build` filled in, with what it was before: None, or a short form such as one gain for all."""
    record: dict[str, _Replaced] = vars(task).get(RECORD, {})
    names = [name for name, x in record.items() if not x.by_env and not is_a_full_path(getattr(task, name))]
    return {name: plain(record[name].given, f"task.{name}") for name in names}


def is_a_full_path(value: object) -> bool:
    """Then it only spells out what was given, which from another working folder would name another file."""
    if isinstance(value, list):
        return bool(value) and all(map(is_a_full_path, value))
    return isinstance(value, str | Path) and Path(value).is_absolute()


def was_built(task: Configurable) -> bool:
    return RECORD in vars(task)
