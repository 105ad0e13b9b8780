"""A trained policy at work, for a video or the live viewer."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from unilab.env.torch_env import TorchEnv
from unilab.errors import ConfigError
from unilab.learning.policy import Policy, policy_for
from unilab.learning.runs.checkpoint import checkpoints_in, open_checkpoint
from unilab.viewing.video import Clips, VideoWriter

log = logging.getLogger(__name__)

_LONGEST_DEFAULT = 20.0  # s
_SECONDS_BETWEEN_LOOKS = 1.0


class Player:
    def __init__(self, env: TorchEnv, policy: Policy, run: Path) -> None:
        """`run` is the folder or the checkpoint that the policy came from."""
        self.env, self._policy, self.follows = env, policy, run.is_dir()
        self._folder, self._tried, self._looked_at = run if self.follows else run.parent, policy.iteration, 0.0

    @property
    def iteration(self) -> int:
        return self._policy.iteration

    def load_latest(self) -> None:
        """If the run has a later checkpoint. With one that is damaged, gone or for another env, the policy stays."""
        if time.monotonic() < self._looked_at + _SECONDS_BETWEEN_LOOKS or not self._folder.is_dir():
            return
        self._looked_at, saved = time.monotonic(), checkpoints_in(self._folder)
        if max(saved, default=0) > self._tried:
            self._tried = max(saved)
            try:
                self._policy = policy_for(self.env, open_checkpoint(saved[self._tried]))
            except ConfigError as error:
                log.warning("The viewer keeps the policy from iteration %d. %s", self.iteration, error)

    def step(self) -> None:
        result = self.env.step(self._policy(self.env.get_observations()))
        self._policy.reset(result.terminated | result.truncated)

    def reset(self) -> None:
        self.env.reset()
        self._policy.reset()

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

        viewer = Viewer(self.env, self.step, self.reset, host, port, self)
        try:
            started(viewer.url)
            while not stop():
                viewer.update()
        finally:
            viewer.close()
        return viewer.url
