"""Brings a checkpoint of any released version up to the current one, in memory. The file stays as it is."""

import re
from typing import Any

import torch
from torch import Tensor

from unilab.learning.networks.models import MIN_SCALE


def upgraded(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return _from_version_1(checkpoint) if checkpoint["version"] == 1 else checkpoint


def _from_version_1(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """PPO's state was rsl_rl's. SAC's still is."""
    if checkpoint["config"]["algo"]["name"] == "sac":
        return checkpoint | {"version": 2}
    ranks = [rank | {"learner": {x: _memory(y) for x, y in rank["learner"].items()}} for rank in checkpoint["ranks"]]
    return checkpoint | {"version": 2, "learner": ppo_state_from_rsl_rl(checkpoint["learner"]), "ranks": ranks}


def ppo_state_from_rsl_rl(saved: dict[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = {}
    parameters: dict[str, Tensor] = {}  # in the order in which the optimiser numbers them
    for role in ("actor", "critic"):
        weights = state[f"{role}_state_dict"] = _network(saved[f"{role}_state_dict"])
        parameters |= {f"{role}.{name}": x for name, x in weights.items() if not name.startswith("normalizers.")}
    old = saved["optimizer_state_dict"]
    optimizer = {"learning_rate": torch.tensor(old["param_groups"][0]["lr"])}
    for index, (name, x) in enumerate(parameters.items()):
        untrained = {"exp_avg": torch.zeros_like(x), "exp_avg_sq": torch.zeros_like(x), "step": torch.zeros(())}
        optimizer |= {f"{name}.{key}": value for key, value in old["state"].get(index, untrained).items()}
    return state | {"optimizer_state_dict": optimizer}


def _network(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    images: dict[str, int] = {}
    weights = {}
    for key, value in saved.items():
        part, _, name = key.partition(".")
        if part == "obs_normalizer":
            name, value = ("scale", value + MIN_SCALE) if name == "_std" else (name.lstrip("_"), value)
            weights[f"normalizers.0.{name}"] = value.squeeze(0)
        elif part == "distribution":
            weights["log_std"] = value
        elif part == "cnns":
            group, layer, kind = name.rsplit(".", 2)
            weights[f"network.cnns.{images.setdefault(group, len(images))}.{layer}.{kind}"] = value
        else:
            weights["network." + re.sub(r"^rnn\.rnn\.(.*)_l0$", r"rnn.\1", key)] = value
    return weights


def _memory(saved: Tensor | tuple[Tensor, ...] | None) -> tuple[Tensor, ...]:
    """It had a leading axis for the layer, and was None before the first step."""
    return () if saved is None else tuple(x[0] for x in ([saved] if isinstance(saved, Tensor) else saved))
