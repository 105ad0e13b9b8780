"""One rollout's experience, its steps and its minibatches. Cursors on the device say which row is next."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn

from unilab.common.tensor_dicts import with_prefixes
from unilab.env.sim import describe
from unilab.errors import ConfigError, suggest
from unilab.learning.networks.builtin import Memory
from unilab.learning.networks.models import Actor, Network

_OWN = "the rollout"


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of all envs. The next overwrites its tensors: clone to keep, and never write."""

    obs: Mapping[str, Tensor]
    """What the action was chosen on."""
    action: Tensor
    reward: Tensor
    """In `record`, with the extensions' rewards. In their `rewards`, the task's alone."""
    terminated: Tensor
    truncated: Tensor
    next_obs: Mapping[str, Tensor]
    """What the action led to, before any reset."""
    may_be_truncated: bool
    """False only where it costs no wait to know that no env was."""


class Rows(Mapping[str, Tensor]):
    """Some rows of each record, which are fetched when they are first asked for."""

    def __init__(
        self, records: Mapping[str, Tensor], take: Callable[[Tensor], Tensor], known: Mapping[str, Tensor] | None = None
    ) -> None:
        self._records, self._take, self._known = records, take, dict(known or {})

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._known:
            self._known[name] = self._take(self._records[name])
        return self._known[name]

    def __iter__(self) -> Iterator[str]:
        return iter({**self._records, **self._known})

    def __len__(self) -> int:
        return len({**self._records, **self._known})


class _NoSuchAttributeError(ConfigError, AttributeError):
    """So that `hasattr` still works."""


class Minibatch:
    """Samples for one update. `batch[name]` is a record's rows, and `batch.obs[group]` the observations'."""

    def __init__(self, obs: Mapping[str, Tensor], records: Mapping[str, Tensor]) -> None:
        self.obs, self._records = obs, records

    def __getitem__(self, name: str) -> Tensor:
        return _named(self._records, name)

    def __getattr__(self, name: str) -> NoReturn:
        advice = f"For a record, write batch[{name!r}], after rollout.write({name!r}, values) in each step"
        raise _NoSuchAttributeError(f"A minibatch has no attribute {name!r}. {advice}.")

    def __len__(self) -> int:
        return len(next(iter(self.obs.values())))

    def outputs(self, network: nn.Module) -> Tensor:
        """For these observations. A recurrent network starts from the memory that it had."""
        outputs: Tensor = network(self.obs)
        return outputs

    def mean(self, values: Tensor) -> Tensor:
        """Over the samples, which are along the first axis."""
        return values.mean(dim=0)


class _Share(Minibatch):
    """A graph needs one size for all minibatches, so a smaller one is padded with a row of weight 0."""

    def __init__(self, rollout: "Rollout", rows: Tensor, weights: Tensor) -> None:
        def take(record: Tensor) -> Tensor:
            return record.flatten(0, 1).index_select(0, rows)

        super().__init__(Rows(rollout.obs, take), Rows(rollout._records, take))
        self._rollout, self._rows, self._weights = rollout, rows, weights

    def __len__(self) -> int:
        return len(self._rows)

    def outputs(self, network: nn.Module) -> Tensor:
        if not (isinstance(network, Network) and network.memory_sizes):
            return super().outputs(network)
        steps = self._rollout.steps  # its rows are all the steps of some envs, in order of time
        envs = self._rows.view(steps, -1)[0]
        memory = tuple(x.index_select(0, envs) for x in self._rollout._first_memory[network])
        return network.unroll(self.obs, memory, self["continues"].view(steps, -1))

    def mean(self, values: Tensor) -> Tensor:
        return self._weights @ values if values.ndim < 3 else torch.tensordot(self._weights, values, dims=1)


class Rollout:
    """Records of shape (steps, num_envs, ...): `rollout.obs[group]`, and `rollout[name]`.

    It always has "action", "reward", and "continues", which is 0 where an episode ended and else 1.

    Attributes:
        latest_obs: What the next action will be chosen on.
    """

    def __init__(self, steps: int, minibatches: int, latest_obs: Mapping[str, Tensor]) -> None:
        num_envs, device = next((len(x), x.device) for x in latest_obs.values())
        self.steps, self._num_envs, self._minibatches, self._device = steps, num_envs, minibatches, device
        self.latest_obs = latest_obs
        self.obs: dict[str, Tensor] = {}
        self._records: dict[str, Tensor] = {}
        self._writers = dict.fromkeys(("action", "reward", "continues"), _OWN)
        self._writer = _OWN
        self._buffers: dict[str, Tensor] = {}
        self._memory: dict[nn.Module, Memory] = {}
        self._first_memory: dict[nn.Module, Memory] = {}
        self._step, self._minibatch = (torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2))
        size = steps * num_envs
        self._order = torch.arange(size, device=device)
        edges = torch.arange(minibatches + 1, device=device)[:, None] * size // minibatches
        places = edges[:-1] + torch.arange(math.ceil(size / minibatches), device=device)
        self._weights = (places < edges[1:]) / (edges[1:] - edges[:-1])
        self._places = torch.minimum(places, edges[1:] - 1)

    def __getitem__(self, name: str) -> Tensor:
        return _named(self._records, name)

    def __setitem__(self, name: str, values: Tensor) -> None:
        """A whole record, which is copied."""
        if not isinstance(values, Tensor) or values.shape[:2] != (self.steps, self._num_envs):
            shape = f"(steps, num_envs, ...) = ({self.steps}, {self._num_envs}, ...)"
            raise ConfigError(f"rollout[{name!r}] needs the shape {shape}, not {describe(values)}.")
        self._record(self._records, name, values[0]).copy_(values)

    def write(self, name: str, values: Tensor) -> None:
        """This step's row of a record: (num_envs, ...). For `act`, `record` and an extension's `rewards`."""
        if not isinstance(values, Tensor) or values.shape[:1] != (self._num_envs,):
            raise ConfigError(f"rollout.write({name!r}) needs a row for each env, not {describe(values)}.")
        if (first := self._writers.setdefault(name, self._writer)) != self._writer:
            raise ConfigError(f"{self._writer} writes the record {name!r}, which is {first}'s. Give it another name.")
        self._record(self._records, name, values).index_copy_(0, self._step, values[None])

    def outputs(self, network: nn.Module, obs: Mapping[str, Tensor], remember: bool = True) -> Tensor:
        """For each env's observation. A recurrent network uses that env's memory and, with `remember`, moves it on."""
        if not isinstance(network, Actor):
            outputs: Tensor = network(obs)
            return outputs
        outputs, memory = network.step(obs, self._memory.get(network, ()))
        for own, new in zip(self._memory.get(network, ()), memory, strict=True) if remember else ():
            own.copy_(new)
        return outputs

    def next_minibatch(self) -> Minibatch:
        """The minibatches take turns. Together they hold each sample once."""
        places, weights = (x.index_select(0, self._minibatch)[0] for x in (self._places, self._weights))
        self._minibatch.add_(1).remainder_(self._minibatches)
        return _Share(self, self._order.index_select(0, places), weights)

    def buffer(self, name: str, shape: int | Sequence[int], dtype: torch.dtype) -> Tensor:
        """See `Learner.buffer`."""
        if name in self._buffers:
            raise ConfigError(f"There is already a buffer {name!r}. Allocate each one once, in setup().")
        full = (self._num_envs, *(shape if isinstance(shape, Sequence) else [shape]))
        self._buffers[name] = torch.zeros(full, dtype=dtype, device=self._device)
        return self._buffers[name]

    def _record(self, records: dict[str, Tensor], name: str, like: Tensor) -> Tensor:
        if name not in records:
            records[name] = like.new_zeros(self.steps, *like.shape)
        return records[name]

    # For the driver.

    @contextlib.contextmanager
    def _written_by(self, owner: object) -> Iterator[None]:
        self._writer = type(owner).__name__
        try:
            yield
        finally:
            self._writer = _OWN

    def _add_memory(self, name: str, network: Actor, is_trained: bool) -> None:
        sizes = enumerate(network.memory_sizes.values())
        self._memory[network] = tuple(self.buffer(f"memory/{name}/{i}", size, torch.float32) for i, size in sizes)
        if is_trained:
            require_even_split(self._num_envs, self._minibatches)
            self._first_memory[network] = tuple(map(torch.zeros_like, self._memory[network]))
            rows = torch.arange(len(self._order), device=self._device)
            self._order = rows.view(self.steps, self._minibatches, -1).transpose(0, 1).flatten()

    def _note_memory(self) -> None:
        for network, first in self._first_memory.items():
            torch._foreach_copy_(first, self._memory[network])

    def _begin_step(self, obs: Mapping[str, Tensor], action: Tensor) -> None:
        for group, values in obs.items():
            self._record(self.obs, group, values).index_copy_(0, self._step, values[None])
        self.write("action", action)

    def _acted_on(self) -> Mapping[str, Tensor]:
        return Rows(self.obs, lambda record: record.index_select(0, self._step)[0])

    def _written(self) -> dict[str, Tensor]:
        """In this step."""
        return {name: self._records[name].index_select(0, self._step)[0] for name in self._writers}

    def _end_step(self, ended: Tensor) -> None:
        for buffer in self._buffers.values():
            buffer.masked_fill_(ended.view(-1, *[1] * (buffer.ndim - 1)), 0)
        self._step.add_(1)

    def _rewind(self) -> None:
        torch._foreach_zero_([self._step, self._minibatch])

    def _shuffle(self) -> None:
        """Once for all epochs."""
        if not self._first_memory:
            torch.randperm(len(self._order), device=self._device, out=self._order)

    def _tensors(self) -> dict[str, Tensor]:
        """All that a step or an update may change."""
        firsts: Iterable[Tensor] = (x for memory in self._first_memory.values() for x in memory)
        others = {str(index): x for index, x in enumerate([self._step, self._minibatch, *firsts])}
        return with_prefixes(obs=self.obs, rollout=self._records, buffer=self._buffers, cursor=others)


def require_even_split(num_envs: int, minibatches: int) -> None:
    if num_envs % minibatches:
        raise ConfigError(
            f"A recurrent policy's training splits the envs evenly, and env.num_envs={num_envs} is not a multiple "
            f"of algo.minibatches={minibatches}. Change either."
        )


def _named(records: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in list(records):
        raise ConfigError(f"The rollout has no {name!r}. {suggest(name, records)} Add one with rollout.write().")
    return records[name]
