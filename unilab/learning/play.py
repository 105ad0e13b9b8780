"""A trained policy at work, for a video or the live viewer."""

from collections.abc import Callable
from pathlib import Path

from unilab.env.torch_env import TorchEnv
from unilab.learning.policy import Policy
from unilab.viewing.video import Clips, Painter

_LONGEST_DEFAULT = 20.0  # s


class Player:
    def __init__(self, env: TorchEnv, policy: Policy) -> None:
        self.env, self._policy = env, policy

    def step(self) -> None:
        result = self.env.step(self._policy(self.env.get_observations()))
        self._policy.reset(result.terminated | result.truncated)

    def reset(self) -> None:
        self.env.reset()
        self._policy.reset()

    def record(self, painter: Painter, path: Path, frames: int | None) -> Clips:
        """A video of env 0, by default as long as an episode may be."""
        clips = Clips(self.env, painter, min(self.env.cfg.max_episode_seconds or 0, _LONGEST_DEFAULT))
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

        viewer = Viewer(self.env, self.step, self.reset, host, port)
        try:
            started(viewer.url)
            while not stop():
                viewer.update()
        finally:
            viewer.close()
        return viewer.url
