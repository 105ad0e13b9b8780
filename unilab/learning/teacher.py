"""The part of a trained run that a student's run keeps, so that it resumes without it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from torch import Tensor

from unilab.config.class_sources import Source
from unilab.config.configurable import plain_settings
from unilab.config.validation import Settings
from unilab.env.layout import PlainLayout, from_plain
from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning.action_compatibility import require_same_actions
from unilab.learning.runs.checkpoint import open_checkpoint
from unilab.learning.runs.learner_code import learner_from
from unilab.learning.teacher_view import Teacher

TEACHER_ROLES = {"teacher": "actor", "teacher_learner": "learner"}
"""What a student's run calls the classes of its teacher's."""


class StoredTeacher(TypedDict):
    algo: Settings
    layout: PlainLayout
    weights: dict[str, Tensor]


def read_teacher(path: Path, env: TorchEnv) -> StoredTeacher:
    run = open_checkpoint(path)
    if agents := run.layout.get("agents"):
        raise ConfigError(f"The teacher in {path} has the agents {list(agents)}. Name a run with a single agent.")
    require_same_actions(run, env, are_copied=True)
    old, grid = run.config["task"], plain_settings(env.task).get("scan_grid")
    if old.get("height_scan") is True and grid and old.get("scan_grid", grid) != grid:
        raise ConfigError(f"The teacher in {path} has task.scan_grid={old['scan_grid']}, not {grid}. Leave that unset.")
    layout = run.layout.copy()
    layout["action_limit"] = layout["action_limit"] or env.action_limit
    return StoredTeacher(algo=run.config["algo"], layout=layout, weights=dict(run.learner["actor_state_dict"]))


def as_teacher(stored: StoredTeacher, sources: Mapping[str, Source]) -> Teacher:
    """`sources` are the student's."""
    own = {role: sources[name] for name, role in TEACHER_ROLES.items() if name in sources}
    return Teacher(from_plain(stored["layout"]), learner_from(stored["algo"], own), stored["weights"])
