"""Keeps what the user set apart from what a task's `build` filled in, so that the second can follow the first."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from unilab.common.python_state import copy_containers, python_state
from unilab.config.env import FROM_TASK, EnvCfg
from unilab.config.task_settings import TaskSettings, setting_names
from unilab.config.validation import Settings, plain

_RECORD = "_inferred"  # an attribute of the task, so that a copy has it too


class _Change(NamedTuple):
    given: object
    result: object
    """As a `python_state`."""
    by_env: bool


@contextlib.contextmanager
def inferring(task: TaskSettings, cfg: EnvCfg, afresh: bool = True) -> Iterator[None]:
    """Around `build`, which sees `env.sim_dt` and the like as the task's own settings.

    With `afresh`, what an earlier build inferred is inferred again, unless the user has set it since.
    """
    record: dict[str, _Change] = vars(task).get(_RECORD, {})
    kept = {name: change for name, change in record.items() if not (afresh or change.by_env)}
    for name, change in record.items():
        if name not in kept and python_state(getattr(task, name)) == change.result:
            setattr(task, name, copy_containers(change.given))
    before = {name: copy_containers(getattr(task, name, None)) for name in setting_names(type(task))}
    overrides = {name: copy_containers(value) for name in FROM_TASK if (value := getattr(cfg, name)) is not None}
    vars(task).update(overrides)
    try:
        yield
    finally:
        after = {name: python_state(getattr(task, name, None)) for name in before}
        changed = [name for name in before if after[name] != python_state(before[name])]
        vars(task)[_RECORD] = kept | {name: _Change(before[name], after[name], name in overrides) for name in changed}


def inferred_settings(task: TaskSettings) -> Settings:
    """Each setting that `build` filled in, with what it was before: None, or a short form such as one gain for all."""
    record: dict[str, _Change] = vars(task).get(_RECORD, {})
    names = [name for name, change in record.items() if not change.by_env and not _is_a_full_path(getattr(task, name))]
    return {name: plain(record[name].given, f"task.{name}") for name in names}


def _is_a_full_path(value: object) -> bool:
    """Then it only spells out what was given, which from another working folder would name another file."""
    return isinstance(value, str | Path) and Path(value).is_absolute()


def was_built(task: TaskSettings) -> bool:
    return _RECORD in vars(task)
