"""What the author of a task file has changed since a run took its copy, for a resume that names the file again."""

import copy
import dataclasses
import logging
from typing import Any

from unilab.env.config import FROM_TASK
from unilab.env.scene import apply_time_step, build_scene, model_bytes
from unilab.env.task import Task
from unilab.learning.config import TrainCfg
from unilab.learning.run import Run
from unilab.tasks.registry import find_task, task_code

log = logging.getLogger(__name__)


def config_for_edited(run: Run, name: str) -> dict[str, Any]:
    """The run's config for the task `name`, less the saved values that would hide a default that was edited."""
    old = _defaults(find_task(run.config["task_class"], run.folder / "task.py"))
    new = _defaults(find_task(name))
    edited = [key for key in old if old[key] != new.get(key)]
    if edited:
        log.info("The edited task replaces the run's %s.", ", ".join(edited))
    task = {key: value for key, value in run.config["task"].items() if key not in edited}
    env = run.config["env"] | dict.fromkeys(set(edited) & set(FROM_TASK))
    return run.config | {"task_name": name, "task_class": name, "task": task, "env": env}


def is_edited(run: Run, cfg: TrainCfg) -> bool:
    """Whether the task's code, or the model that it now builds, is not the run's."""
    if task_code(cfg.task) != (run.folder / "task.py").read_bytes():
        return True
    model = build_scene(copy.deepcopy(cfg.task), cfg.env).model
    apply_time_step(model, dataclasses.replace(cfg.env))
    return model_bytes(model) != model_bytes(run.load_model())


def _defaults(task_class: type[Task]) -> dict[str, str]:
    """As text, since the two classes come from two runs of a file, which share no types."""
    fields = dataclasses.fields(task_class)
    return {x.name: repr(x.default_factory() if callable(x.default_factory) else x.default) for x in fields}
