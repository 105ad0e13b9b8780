"""A plain torch loop over TorchEnv: a random search for a linear cartpole policy, with one candidate per env."""

import torch

import unilab

torch.manual_seed(0)
with unilab.make("cartpole", num_envs=256, max_episode_seconds=4.0) as env:
    best = torch.zeros(env.get_observations()["policy"].shape[1], env.num_actions, device=env.device)
    for generation in range(8):
        weights = best + 0.5 * torch.randn(env.num_envs, *best.shape, device=env.device)
        obs, _ = env.reset()
        returns = torch.zeros(env.num_envs, device=env.device)
        for _ in range(round(env.cfg.max_episode_seconds / env.dt)):
            action = torch.einsum("no,noa->na", obs["policy"], weights)
            obs, reward, terminated, truncated, info = env.step(action)
            returns += reward  # stays on the device: nothing in this inner loop waits for it
        best = weights[returns.topk(16).indices].mean(dim=0)
        print(f"generation {generation}: mean return {returns.mean().item():.1f}")
