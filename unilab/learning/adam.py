"""Adam with all of its state on the device, at addresses that never change, so that a step can be replayed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from unilab.common.tensor_dicts import with_prefixes
from unilab.errors import ConfigError, suggest

MIN_RATE, MAX_RATE = 1e-5, 1e-2
"""The bounds of a rate that adapts."""

Trained = nn.Module | nn.Parameter
Constraint = Callable[[Mapping[Tensor, Tensor]], None]

_ROUNDING = 1e-11  # a KL divergence this small is from a policy that has not yet moved
_RATE_FACTOR = 1.5
_STATE = ("exp_avg", "exp_avg_sq", "step")
_HYPERPARAMETERS: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0,
    "amsgrad": False,
    "maximize": False,
}


class Adam:
    """Keep it in an attribute of a learner or an extension. It then takes a step in each update whose loss reaches it.

    Args:
        networks: A module or a parameter, or a list or a dict of them.
        max_grad_norm: For each of those on its own.
        fixed_rates: For those of a dict's networks that have a rate of their own.
        desired_kl: The rate then adapts, so that what `note_kl` is told stays near this.

    Attributes:
        learning_rate, desired_kl: Of shape (). A schedule may change them in place.
        parameters: Those that it trains.
    """

    def __init__(
        self,
        networks: Trained | Sequence[Trained] | Mapping[str, Trained],
        learning_rate: float = 1e-3,
        *,
        max_grad_norm: float | None = None,
        fixed_rates: Mapping[str, float] | None = None,
        desired_kl: float | None = None,
    ) -> None:
        trained, fixed_rates = _by_network(networks), fixed_rates or {}
        for name in fixed_rates.keys() - trained.keys():
            raise ConfigError(f"fixed_rates names {name!r}, which is not among the networks. {suggest(name, trained)}")
        self._named = with_prefixes(**trained)
        self.parameters = weights = list(self._named.values())
        self._max_norm, self._adapts = max_grad_norm, bool(desired_kl)
        self.learning_rate, self.desired_kl = (weights[0].new_full((), x) for x in (learning_rate, desired_kl or 0))
        self._given = torch.tensor([learning_rate, self._adapts], dtype=torch.float64)
        sharing = with_prefixes(**{name: own for name, own in trained.items() if name not in fixed_rates})
        self._groups = [(self.learning_rate, list(sharing))] if sharing else []
        for name, rate in fixed_rates.items():
            self._groups.append((weights[0].new_full((), rate), list(with_prefixes(**{name: trained[name]}))))
        self._state = {
            name: {key: x.new_zeros(() if key == "step" else x.shape) for key in _STATE}
            for name, x in self._named.items()
        }
        sizes = [sum(x.numel() for x in own.values()) for own in trained.values()]
        self._flat = weights[0].new_zeros(
            sum(sizes) + 1
        )  # with the KL divergence, so that ranks average it all at once
        *self._by_network, self._kl = self._flat.split([*sizes, 1])
        parts = self._flat[:-1].split([x.numel() for x in weights])
        self._gradients = {x: part.view_as(x) for part, x in zip(parts, weights, strict=True)}

    def note_kl(self, kl: Tensor) -> None:
        """For `losses`: how far the policy has moved from the one that collected this minibatch."""
        self._kl.copy_(kl.detach())

    # For the driver.

    def _take(self, gradients: Sequence[Tensor | None]) -> None:
        pairs = zip(gradients, self.parameters, strict=True)
        torch.cat([(torch.zeros_like(like) if x is None else x).reshape(-1) for x, like in pairs], out=self._flat[:-1])

    def _step(self, constrain: Constraint) -> None:
        if self._adapts:
            rate, kl = self.learning_rate, self._kl[0]
            is_slow, is_fast = (kl > _ROUNDING) & (kl < self.desired_kl / 2), kl > 2 * self.desired_kl
            raised = torch.where(is_slow, (rate * _RATE_FACTOR).clamp_(max=MAX_RATE), rate)
            torch.where(is_fast, (rate / _RATE_FACTOR).clamp_(min=MIN_RATE), raised, out=rate)
        self._prepare(constrain)
        for rate, names in self._groups:
            weights = [self._named[name] for name in names]
            means, squares, steps = ([self._state[name][key] for name in names] for key in _STATE)
            gradients = [self._gradients[x] for x in weights]
            adam(weights, gradients, means, squares, [], steps, fused=True, lr=rate, **_HYPERPARAMETERS)

    def _after_iteration(self) -> None:
        """Adam has nothing to do then."""

    def _prepare(self, constrain: Constraint) -> None:
        constrain(self._gradients)
        for gradient in self._by_network if self._max_norm else ():
            gradient *= (self._max_norm / (gradient.norm() + 1e-6)).clamp_(max=1.0)

    def _saved(self) -> dict[str, Tensor]:
        """All that a checkpoint needs, live."""
        return {"learning_rate": self.learning_rate, "given": self._given, **with_prefixes(**self._state)}

    def _load(self, saved: Mapping[str, Tensor], keep_rate: bool) -> None:
        """The rate starts afresh if it was given another value, or has stopped adapting."""
        for name, tensor in with_prefixes(**self._state).items():
            tensor.copy_(saved[name])
        rate, adapted = saved["given"].tolist()
        if keep_rate and rate == self._given[0] and (self._adapts or not adapted):
            self.learning_rate.copy_(saved["learning_rate"])


def _by_network(networks: object) -> dict[str, dict[str, Tensor]]:
    listed = networks if isinstance(networks, list | tuple) else [networks]
    named = networks if isinstance(networks, Mapping) else {str(index): x for index, x in enumerate(listed)}
    trained: dict[str, dict[str, Tensor]] = {}
    seen: set[Tensor] = set()
    for name, x in named.items():
        if not isinstance(x, nn.Module | nn.Parameter):
            raise ConfigError(f"Adam takes modules and parameters, not a {type(x).__name__}. Pass the module itself.")
        found = dict(x.named_parameters()) if isinstance(x, nn.Module) else {"weight": x}
        trained[name] = {key: x for key, x in found.items() if x.requires_grad and x not in seen}
        seen.update(found.values())
    if not any(trained.values()):
        raise ConfigError(
            "Adam was given nothing to train. Pass it a module with a parameter that requires a gradient."
        )
    return trained
