"""SAC's replay buffer in a checkpoint: the filled part alone, oldest first, each tensor (steps, num_envs, ...)."""

import torch
from rsl_rl.storage import ReplayBuffer
from tensordict import TensorDict
from torch import Tensor

_PARTS = ("observations", "actions", "rewards", "next_observations", "dones", "terminated")


def save_replay(buffer: ReplayBuffer) -> dict[str, Tensor]:
    if not buffer.num_steps:
        return {}
    parts = TensorDict({name: getattr(buffer, name) for name in _PARTS}, batch_size=[buffer.num_slots])
    return dict(parts[buffer.latest_indices(buffer.num_steps)].flatten_keys("/").items())


def load_replay(buffer: ReplayBuffer, saved: dict[str, Tensor], same_episodes: bool) -> None:
    """Fill an empty buffer, which may have another capacity or, unless `same_episodes`, another number of envs."""
    if not saved:
        return
    parts = TensorDict(saved, batch_size=saved["dones"].shape).unflatten_keys("/")
    if not same_episodes:
        # Each env's steps are laid end to end and dealt out again. `dones` keeps a return from running over a seam.
        parts["dones"][-1] = True
        steps = parts.numel() // buffer.num_envs
        if not steps:
            return
        parts = parts.transpose(0, 1).reshape(-1)[: steps * buffer.num_envs].reshape(-1, steps).transpose(0, 1)
        parts["dones"][-1] = True
    parts = parts[-buffer.num_slots :]

    first = ReplayBuffer.Transition()
    vars(first).update(parts[0].items())
    buffer.add_transition(first)  # which allocates
    with torch.no_grad():
        for name in _PARTS:
            getattr(buffer, name)[: len(parts)] = parts[name].to(buffer.device)
    buffer.num_steps, buffer.step = len(parts), len(parts) % buffer.num_slots
    buffer._num_steps_tensor.fill_(buffer.num_steps)
    buffer._step_tensor.fill_(buffer.step)
