"""The global generators of Python, NumPy and torch, which a user's code may draw from."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def own_draws(device: torch.device, seed: int | None = None, with_torch: bool = True) -> Iterator[None]:
    """What is drawn inside does not move the caller's generators. With a `seed`, it is the same every time."""
    pythons, numpys = random.getstate(), np.random.get_state()
    gpus = [device] if device.type == "cuda" else []
    states = generator_states(device)
    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed % 2**32)
        if seed is not None and with_torch:
            torch.default_generator.manual_seed(seed % 2**64)
            for gpu in gpus:
                torch.cuda.set_rng_state(torch.Generator(gpu).manual_seed(seed % 2**64).get_state(), gpu)
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        if with_torch:
            set_generator_states(states, device)


def generator_states(device: torch.device) -> dict[str, torch.Tensor]:
    """Of torch's global generators: the CPU's, and that of `device`, which need not be the current GPU."""
    own = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return {"cpu": torch.get_rng_state(), **own}


def set_generator_states(states: dict[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[device.type], device)
