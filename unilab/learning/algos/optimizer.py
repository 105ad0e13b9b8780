"""Adam with all of its state on the device, at addresses that never change, so that a step can be replayed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from unilab.common.tensor_dicts import with_prefixes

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
    """Each network's gradient is clipped on its own.

    Attributes:
        gradients: Flat, so that ranks average them in one call. The caller's `extra` figures ride at its end.
    """

    def __init__(
        self,
        networks: Mapping[str, nn.Module],
        learning_rate: float,
        fixed_rates: Mapping[str, float],
        max_norm: float,
        extra: int,
    ) -> None:
        """A network in `fixed_rates` has that rate. The others share `learning_rate`, which the caller may change."""
        trained = {role: {k: x for k, x in net.named_parameters() if x.requires_grad} for role, net in networks.items()}
        self._parameters = with_prefixes(**trained)
        self._max_norm, weights = max_norm, list(self._parameters.values())
        self.learning_rate = weights[0].new_full((), learning_rate)
        sharing = with_prefixes(**{role: own for role, own in trained.items() if role not in fixed_rates})
        self._groups = [(self.learning_rate, list(sharing))]
        for role, rate in fixed_rates.items():
            self._groups.append((weights[0].new_full((), rate), list(with_prefixes(**{role: trained[role]}))))
        self._state = {
            name: {key: x.new_zeros(() if key == "step" else x.shape) for key in _STATE}
            for name, x in self._parameters.items()
        }
        sizes = [sum(x.numel() for x in own.values()) for own in trained.values()]
        self.gradients = weights[0].new_zeros(sum(sizes) + extra)
        *self._by_network, self.extra = self.gradients.split([*sizes, extra])
        parts = self.gradients[: sum(sizes)].split([x.numel() for x in weights])
        self._by_parameter = {k: part.view_as(x) for part, (k, x) in zip(parts, self._parameters.items(), strict=True)}

    def differentiate(self, loss: Tensor, extra: Sequence[Tensor]) -> None:
        gradients = torch.autograd.grad(loss, list(self._parameters.values()), materialize_grads=True)
        torch.cat([x.detach().reshape(-1) for x in (*gradients, *extra)], out=self.gradients)

    def step(self, constrain: Callable[[Tensor], None]) -> None:
        """`constrain` changes a tensor that is laid out as `gradients`, in place, to what the weights may move by."""
        self._prepare(constrain)
        for rate, names in self._groups:
            weights, gradients = ([x[name] for name in names] for x in (self._parameters, self._by_parameter))
            means, squares, steps = ([self._state[name][key] for name in names] for key in _STATE)
            adam(weights, gradients, means, squares, [], steps, fused=True, lr=rate, **_HYPERPARAMETERS)

    def after_iteration(self) -> None:
        """For work that is not replayed. Adam has none."""

    def _prepare(self, constrain: Callable[[Tensor], None]) -> None:
        constrain(self.gradients)
        for gradient in self._by_network:
            gradient *= (self._max_norm / (gradient.norm() + 1e-6)).clamp_(max=1.0)

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint needs, live."""
        return {"learning_rate": self.learning_rate, **with_prefixes(**self._state)}
