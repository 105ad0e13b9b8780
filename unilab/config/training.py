"""The settings of a training run. Their defaults are in configs/train.yaml."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from unilab.config.env import Count, EnvCfg, Positive
from unilab.config.learner_settings import LearnerSettings
from unilab.config.task_settings import TaskSettings


@dataclass(kw_only=True)
class TrainCfg:
    task_name: str
    """As the user gave it; it names the run."""
    task_class: str
    """Any name that `find_task` takes."""
    task: TaskSettings
    env: EnvCfg
    algo: LearnerSettings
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
    ease_in: Annotated[int, Field(ge=0, le=2**60)] | None = 0
    """The iterations in which `sim.difficulty` rises to 1. None until the env is built, if the task is to say."""
    eval_interval: Count | None = None
    eval_episodes: Annotated[Count, Field(le=10**6)] = 100
