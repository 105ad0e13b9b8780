"""A run that starts from another's weights, or imitates them, keeps the robot that they were trained on."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from unilab.config.configurable import plain_settings
from unilab.config.resolver import combined
from unilab.config.training import TrainCfg
from unilab.config.validation import ReplacingDict, Settings, plain
from unilab.errors import ConfigError
from unilab.learning.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_OF_THE_MODEL = ("base", "forward", "feet", "wheels", "joints", "end_effector", "height", "collisions", "keep_solver")
_OF_THE_DRIVES = ("pose", "kp", "kd", "armature", "action_scale", "joint_speed", "motors")
_TIMING = ("sim_dt", "decimation")


def robot_settings(earlier: Checkpoint, cfg: TrainCfg, given: Settings, usual_robot: object) -> Settings:
    """A layer to go between the presets, which gave `cfg`, and what the user has `given`.

    `usual_robot` is the one that the earlier run's preset names. A preset that names another is a choice of robot.
    """
    old, new, chosen = earlier.config["task"], plain_settings(cfg.task), combined(given)
    named = chosen["task"].keys() | chosen["env"].keys()
    stays = "robot" not in named and new.get("robot") in (None, usual_robot)
    keys = [*(["robot"] if stays else []), *_OF_THE_DRIVES]
    keys += _OF_THE_MODEL if stays or new.get("robot") == old.get("robot") else ()
    keys += ["scan_grid"] if old.get("height_scan") else []
    follows_pose = "pose" in named and "height" in earlier.config.get("inferred", {"height": None})
    task = {x: old[x] for x in keys if x in old and x in new and not (x == "height" and follows_pose)}
    env = {"action_delay": earlier.config["env"]["action_delay"]}
    if not named.intersection(_TIMING):
        task |= {key: earlier.config["env"][key] for key in _TIMING if old[key] is not None or new[key] is not None}
    replaced = [f"task.{x}" for x in task if x not in named and new[x] not in (None, task[x])]
    replaced += [f"env.{x}" for x in env if x not in named and plain(getattr(cfg.env, x), x) != env[x]]
    if replaced:
        log.info("The robot stays as it was in %s, with that run's %s.", earlier.path, ", ".join(replaced))
    return {"task": {key: ReplacingDict(x) if isinstance(x, dict) else x for key, x in task.items()}, "env": env}


@contextlib.contextmanager
def naming_the_origin(earlier: Path | None) -> Iterator[None]:
    """Around building the env, which may refuse a setting that the user never gave."""
    try:
        yield
    except ConfigError as error:
        if earlier and re.search(rf"task\.({'|'.join(_OF_THE_MODEL + _OF_THE_DRIVES)})|model file", str(error)):
            note = f"The robot's settings are those of {earlier}, whose actions need a robot with the same joints."
            raise ConfigError(f"{error} {note} Set task.robot to it.") from None
        raise
