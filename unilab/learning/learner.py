"""`Learner`: the base class of every learning algorithm."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from unilab.config.configurable import warn_of_misspelt_methods
from unilab.config.learner_settings import LearnerSettings
from unilab.env.layout import Layout, groups_seen_by
from unilab.errors import ConfigError

if TYPE_CHECKING:
    from unilab.env.torch_env import TorchEnv
    from unilab.learning.adam import Adam
    from unilab.learning.driver import Driver
    from unilab.learning.extension import Extension
    from unilab.learning.replay import ReplayBuffer
    from unilab.learning.rollout import Minibatch, Rollout, Step

Losses = Mapping[str, Tensor | tuple[float | Tensor, Tensor]]
"""Named terms: a scalar or a value for each sample, alone or after its weight."""


@dataclasses.dataclass(init=False, kw_only=True)
class Learner(LearnerSettings):
    """An algorithm. Only `make_policy`, `act` and `losses` are required. Settings are declared as a task's are.

    Whatever it keeps in its attributes is checkpointed. Networks, gradients and scalar tensors are averaged over ranks.
    The methods from `act` to `losses` may be replayed from graphs, so they keep to a task's rules: they read no
    tensor's value on the host, and change state only in place.
    """

    # A subclass may make settings of these.
    epochs = 1
    minibatches = 1
    tf32 = False

    network_settings: ClassVar[tuple[str, ...]] = ()
    """Those that give the weights their meaning. A resume cannot change them, and `init_from` takes them over."""
    start_settings: ClassVar[tuple[str, ...]] = ()
    """Those that count only when a run starts. A resume cannot change them either."""
    roles: ClassVar[tuple[str, ...]] = ("actor", "critic")
    """The "actor" is `policy`, and the "critic" is `value`."""
    per_agent: ClassVar[tuple[str, ...]] = ()
    """The roles of which each agent has a network. A learner with none trains tasks that have no agents."""
    otherwise: ClassVar[str] = "algo=mappo or algo=ippo"
    """What an error advises for the other kind of task."""

    if TYPE_CHECKING:
        env: TorchEnv = dataclasses.field(init=False)
        device: torch.device = dataclasses.field(init=False)
        rollout: Rollout = dataclasses.field(init=False)
        policy: Any = dataclasses.field(init=False)
        """What `make_policy` returned. It is evaluated and exported."""
        value: Any = dataclasses.field(init=False)
        """The critic, if `setup` makes one, and else None. Fine-tuning and extensions use it."""
        _driver: Driver = dataclasses.field(init=False)

    def make_policy(self, layout: Layout) -> nn.Module:
        """A network from a dict of observation groups to the action without noise. Loading a run calls only this."""
        raise ConfigError(f"{type(self).__name__} has no make_policy(). Define one that returns a torch.nn.Module.")

    def setup(self) -> None:
        """Make other networks, optimisers and state, on `self.device`."""

    def act(self, obs: Mapping[str, Tensor]) -> Tensor:
        """The action to take in training, (num_envs, num_actions)."""
        raise ConfigError(f"{type(self).__name__} has no act(). Define one that returns the action to take.")

    def record(self, step: Step) -> None:
        """After each step: write what else the losses will need to `self.rollout`."""

    def after_rollout(self) -> None:
        """Work out targets, such as returns, and put them in `self.rollout`."""

    def minibatch(self) -> Minibatch:
        """The samples for one update: by default, the rollout's next share."""
        return self.rollout.next_minibatch()

    def losses(self, batch: Minibatch) -> Losses:
        """Each term's mean is logged as `loss/NAME`. Every `Adam` that their weighted sum reaches takes a step."""
        raise ConfigError(f"{type(self).__name__} has no losses(). Define one that returns named terms.")

    def iterate(self) -> None:
        """One iteration. It is never replayed."""
        self.collect()
        for _ in range(self.epochs * self.minibatches):
            self.update()

    def default_extensions(self) -> list[Extension]:
        """Those that it has without being asked. One that turns out to be unusable is left out."""
        return []

    def inputs(self, role: str, shapes: Mapping[str, Sequence[int]], agents: Sequence[str] = ()) -> list[str]:
        """The observation groups that the "actor" or the "critic" sees."""
        if agents and role in self.per_agent:
            return list(agents)
        return groups_seen_by(role, shapes, getattr(self, f"{role}_groups", None), agents)

    def fine_tuned_by(self) -> object:
        """The `algo` that `init_from` goes on with, unless it is given another."""
        return self.sources.get("learner", self.name)

    def __init_subclass__(cls) -> None:
        warn_of_misspelt_methods(cls, Learner)
        super().__init_subclass__()

    # To call.

    def collect(self, steps: int | None = None) -> None:
        """Take `steps_per_env` steps with `act` and `record`, or just some of them. The last runs `after_rollout`."""
        self._driver.collect(steps)

    def update(self, losses: Callable[[Any], Losses] | None = None) -> None:
        """One gradient step on one `minibatch`: on its `losses` and the extensions', or on those of another method."""
        self._driver.update(losses)

    def replay_buffer(self, capacity: int, groups: Sequence[str], setting: str = "its capacity") -> ReplayBuffer:
        """For `setup`: it keeps the latest transitions, with these observation groups. `setting` is for an error."""
        return self._driver.replay_buffer(capacity, groups, setting)

    def log(self, name: str, value: Tensor | float) -> None:
        """The run's logs get the mean of these values over the iteration, with no wait for the device."""
        self._driver.figures.add(name, value)

    def buffer(self, name: str, shape: int | Sequence[int] = (), dtype: torch.dtype = torch.float32) -> Tensor:
        """For `setup`: zeros of shape (num_envs, *shape). An env's row is zeroed again when its episode ends."""
        return self.rollout.buffer(name, shape, dtype)

    @property
    def optimizers(self) -> list[Adam]:
        """Its own, and those of the extensions that have been set up."""
        return self._driver.state.optimizers

    @property
    def iteration(self) -> Tensor:
        """Of shape (): the number of this iteration, from 1."""
        return self._driver.iteration

    @property
    def trained_before(self) -> list[nn.Module]:
        """For an extension's `setup`: which of `policy` and `value` came from a checkpoint."""
        return self._driver.trained_before
