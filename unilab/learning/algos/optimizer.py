"""Adam with all of its state on the device, at addresses that never change, so that a step can be replayed."""

from collections.abc import Mapping, Sequence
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

    def __init__(self, networks: Mapping[str, nn.Module], learning_rate: float, max_norm: float, extra: int) -> None:
        trained = {role: {k: x for k, x in net.named_parameters() if x.requires_grad} for role, net in networks.items()}
        self._parameters = with_prefixes(**trained)
        self._max_norm, weights = max_norm, list(self._parameters.values())
        self.learning_rate = weights[0].new_full((), learning_rate)
        self._state = {
            name: {key: x.new_zeros(() if key == "step" else x.shape) for key in _STATE}
            for name, x in self._parameters.items()
        }
        sizes = [sum(x.numel() for x in own.values()) for own in trained.values()]
        self.gradients = weights[0].new_zeros(sum(sizes) + extra)
        *self._by_network, self.extra = self.gradients.split([*sizes, extra])
        parts = self.gradients[: sum(sizes)].split([x.numel() for x in weights])
        self._by_parameter = [part.view_as(x) for part, x in zip(parts, weights, strict=True)]

    def differentiate(self, loss: Tensor, extra: Sequence[Tensor]) -> None:
        gradients = torch.autograd.grad(loss, list(self._parameters.values()), materialize_grads=True)
        torch.cat([x.detach().reshape(-1) for x in (*gradients, *extra)], out=self.gradients)

    def step(self) -> None:
        for gradient in self._by_network:
            gradient *= (self._max_norm / (gradient.norm() + 1e-6)).clamp_(max=1.0)
        means, squares, steps = ([state[key] for state in self._state.values()] for key in _STATE)
        weights = list(self._parameters.values())
        adam(
            weights,
            self._by_parameter,
            means,
            squares,
            [],
            steps,
            fused=True,
            lr=self.learning_rate,
            **_HYPERPARAMETERS,
        )

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint needs, live."""
        return {"learning_rate": self.learning_rate, **with_prefixes(**self._state)}
