"""`Task`: the base class of everything that a policy is trained to do."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from unilab.config.configurable import warn_of_misspelt_methods
from unilab.config.task_settings import TaskSettings
from unilab.errors import ConfigError, TaskError

if TYPE_CHECKING:
    import mujoco
    import numpy as np
    from torch import Tensor

    from unilab.env.markers import Marker
    from unilab.env.playlist import Playlist
    from unilab.env.sim import Sim
    from unilab.env.symmetry import Symmetry


@dataclasses.dataclass(init=False, kw_only=True)
class Task(TaskSettings):
    """A scene, its rewards and its observations. Only `build` and `rewards` are required.

    Settings are dataclass fields; a subclass needs no decorator, and may use a plain list or dict as a default. Every
    task has `sim_dt`, `decimation`, `max_episode_seconds`, `reward_weights` and `randomize`.

    From `act` on, methods run for all envs at once and may be replayed from a graph. So they never read a tensor's
    value on the host (`item`, `if tensor`, boolean indexing), and keep state only in `sim.buffer`s, changed in place.
    They are listed in the order in which they run.
    """

    if TYPE_CHECKING:
        num_actions: int = dataclasses.field(init=False)
        """The width of an action: `nu`, unless `setup` sets it."""

        action_limit: float = dataclasses.field(init=False)
        """Actions mean something up to this far from zero: 1, unless `setup` sets it. Bounded policies keep to it."""

        training_iterations: int = dataclasses.field(init=False)
        """How long `unilab train` runs with `iterations=null`: 300, unless `setup` sets it."""

        denoised_terms: list[str] = dataclasses.field(init=False)
        """Those whose noise PPO learns to ignore with `algo.denoised_terms=null`: none, unless `setup` sets it."""
        ease_in_iterations: int = dataclasses.field(init=False)
        """How long `sim.difficulty` takes to rise to 1 with `ease_in=null`: 0, unless `setup` sets it."""

        rng: np.random.Generator = dataclasses.field(init=False)
        """For `build`, to generate a scene. It is seeded from the env's seed."""

    control: ClassVar[Callable[[Any, Sim, Tensor], Tensor] | None] = None
    """If defined, `control(self, sim, target)` turns `act`'s result into the control before every substep."""

    steer: ClassVar[Callable[[Any, Any], None] | None] = None
    """If defined, `steer(self, command)` holds a command, and the viewer has sliders for it.

    The task then also has `command`, (num_envs, n), and `command_ranges`, (n, 2).
    """
    command_names: ClassVar[Sequence[str]] = ()
    """The labels of those sliders."""

    def build(self) -> mujoco.MjSpec:
        """The scene, with the sensors that it needs. It may fill in settings that it infers.

        A saved run stores the model and the settings, so loading one does not need the model's files.
        """
        raise ConfigError(f"{type(self).__name__} has no build(). Define one that returns a mujoco.MjSpec.")

    def setup(self, sim: Sim) -> None:
        """Resolve names, allocate buffers and constants on `sim.device`, and set `num_actions` and `action_limit`."""

    def act(self, sim: Sim, action: Tensor) -> Tensor:
        """The control, (num_envs, nu), held for all substeps. By default [-1, 1] spans each control's range."""
        return sim.scale_action(action)

    def measure(self, sim: Sim) -> None:
        """Update the buffers that later methods share. Runs once per step, after physics, and not after a reset."""

    def terminations(self, sim: Sim) -> dict[str, Tensor]:
        """Named reasons for an episode to end, each bool (num_envs,). The env adds the time limit."""
        return {}

    def truncations(self, sim: Sim) -> dict[str, Tensor]:
        """Named time-outs, each bool (num_envs,). They count as the time limit does: a learner bootstraps past them."""
        return {}

    def rewards(self, sim: Sim) -> dict[str, Tensor]:
        """Named terms, each (num_envs,) or (num_envs, num_agents). The reward is their sum, each times its weight."""
        raise TaskError("rewards", f"{type(self).__name__} has no rewards(). Define one that returns named terms.")

    def metrics(self, sim: Sim) -> dict[str, Tensor]:
        """Named figures, each (num_envs,). Logs average a float over steps, and a bool over episodes' last steps."""
        return {}

    def advance(self, sim: Sim, terminated: Tensor, truncated: Tensor) -> None:
        """After scoring, with the old episode still in place: new commands, pushes, a curriculum."""

    def observe(self, sim: Sim) -> dict[str, dict[str, Tensor]]:
        """Groups of named terms, each (num_envs, ...). May run twice in a step, so it changes no state."""
        return {"policy": {"qpos": sim.qpos, "qvel": sim.qvel}}

    def reset(self, sim: Sim, mask: Tensor) -> None:
        """Start new episodes where `mask` is set. The env has already restored the model's initial state."""

    def draw_markers(self, sim: Sim) -> dict[str, Marker]:
        """Named shapes to draw. It runs only for a frame of a video or of the viewer, so it changes no state."""
        return {}

    def mirror_symmetry(self, sim: Sim) -> Symmetry | None:
        """The task's left-right mirror, if it has one. With it, PPO learns both sides at once."""
        return None

    def ignored_columns(self, sim: Sim) -> dict[str, list[int]]:
        """What PPO need not learn from: columns of observation terms, by name, and under "action" those of actions."""
        return {}

    def before_training(self, sim: Sim) -> None:
        """Change tensors in place for `unilab train`, where practice should differ from the task as it is set."""

    def before_evaluation(self, sim: Sim) -> None:
        """Change tensors in place for `unilab eval` and `play`, where episodes should differ from those of training."""

    def playlist(self, sim: Sim) -> Playlist | None:
        """The clips that its episodes play, if it has any."""
        return None

    def check_notes(self, sim: Sim) -> list[str]:
        """What `unilab check` should tell the user before training, a sentence or two each."""
        return []

    def export_metadata(self, sim: Sim) -> dict[str, Any]:
        """Plain values for the exported file: under "observations", what each term means. See docs/export.md."""
        return {}

    def __init_subclass__(cls) -> None:
        warn_of_misspelt_methods(cls, Task, settings_too=True)
        super().__init_subclass__()
