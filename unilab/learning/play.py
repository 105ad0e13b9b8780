"""A trained policy at work, for a video or the live viewer."""

import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning.policy import Policy, policy_for
from unilab.learning.runs.checkpoint import Checkpoint, checkpoints_in, open_checkpoint
from unilab.viewing.video import Clips, VideoWriter

log = logging.getLogger(__name__)

_LONGEST_DEFAULT = 20.0  # s
_SECONDS_BETWEEN_LOOKS, _IDLE_SECONDS = 1.0, 0.25


class Player:
    def __init__(
        self, run: Path, load: Callable[[Path], tuple[TorchEnv, Policy]], changes: Mapping[str, Any] | None = None
    ) -> None:
        """`run` is a folder or a checkpoint. `load` opens a checkpoint, with the user's `changes` to its task."""
        checkpoint, self.follows, self._load = open_checkpoint(run), run.is_dir(), load
        self._folder, self._own_weights = checkpoint.path.parent, (changes or {}).get("reward_weights") or {}
        self._seen, self._looked_at = _stamp(checkpoint.path), 0.0
        self.problem: str | None = None
        self._open(checkpoint)

    def _open(self, checkpoint: Checkpoint) -> None:
        self.env, self._policy = self._load(checkpoint.path)
        self.env.task.before_evaluation(self.env.sim)
        self.env.reset()
        self._scene = _scene_of(checkpoint)
        self.title = f"{self._folder.resolve().name}: {Path(checkpoint.config['task_name']).name}"

    @property
    def iteration(self) -> int:
        return self._policy.iteration

    def load_latest(self) -> None:
        """If the folder's latest checkpoint is a new file. One with another task or other settings gets a new `env`."""
        if time.monotonic() < self._looked_at + _SECONDS_BETWEEN_LOOKS:
            return
        self._looked_at = time.monotonic()
        try:
            *_, path = checkpoints_in(self._folder).values()
            last, self._seen = self._seen, _stamp(path)
        except (OSError, ValueError):  # it is being deleted, or has none yet
            return
        if last == self._seen:
            return
        try:
            self._take(open_checkpoint(path))
            self.problem = None
        except ConfigError as error:
            self.problem = f"{path.name} cannot be shown. {error}"
            log.warning("The viewer keeps the policy from iteration %d. %s", self.iteration, error)

    def _take(self, checkpoint: Checkpoint) -> None:
        if _scene_of(checkpoint) != self._scene:
            self._open(checkpoint)
            return
        self._policy = policy_for(self.env, checkpoint)
        for name, value in checkpoint.ranks[0]["env"]["tensors"].items():  # as a curriculum has left them
            if (term := name.removeprefix("buffer/weight/")) != name and term not in self._own_weights:
                self.env.sim.reward_weight(term).copy_(value)

    def step(self) -> None:
        result = self.env.step(self._policy(self.env.get_observations()))
        self._policy.reset(result.terminated | result.truncated)

    def reset(self) -> None:
        self.env.reset()
        self._policy.reset()

    def close(self) -> None:
        self.env.close()

    def record(self, writer: VideoWriter, path: Path, frames: int | None) -> Clips:
        """A video of env 0, by default as long as an episode may be."""
        clips = Clips(self.env, writer, min(self.env.cfg.max_episode_seconds or 0, _LONGEST_DEFAULT))
        clips.frames = frames or clips.frames
        clips.start(path)
        while clips.recording:
            self.step()
            clips.after_step()
        self.env.check()
        clips.write(Path())
        return clips

    def serve(self, host: str, port: int, started: Callable[[str], None], stop: Callable[[], bool]) -> str:
        """Run the viewer until `stop()`. `started` gets its address, which is also returned."""
        from unilab.viewing.viewer import Viewer

        url = ""
        while not (url and stop()):
            env = self.env
            viewer = Viewer(env, self.step, self.reset, host, port, self)
            try:
                if viewer.url != url:
                    started(url := viewer.url)
                while self.env is env and not stop():
                    if viewer.is_watched:
                        viewer.update()
                    else:
                        time.sleep(_IDLE_SECONDS)
            finally:
                viewer.close()
            if self.env is not env:  # an open page finds the next server by itself
                env.close()
                port = viewer.port
        return url


def _stamp(path: Path) -> tuple[Path, int]:
    return path, path.stat().st_mtime_ns


def _scene_of(checkpoint: Checkpoint) -> object:
    """All that its env is built from."""
    return checkpoint.run["id"], checkpoint.config["task"], checkpoint.config["env"], checkpoint.files.get("task.py")
