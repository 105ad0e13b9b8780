"""Scores a run of one of the standard tasks in real Gymnasium: python benchmarks/in_gymnasium.py RUN Hopper-v5"""

import argparse
import statistics

import gymnasium
import torch

import unilab


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("gymnasium_id")
    parser.add_argument("--episodes", type=int, default=20)
    args = parser.parse_args()
    _, policy = unilab.load(args.run, num_envs=1, backend="cpu")
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(args.gymnasium_id), args.episodes)
    for seed in range(args.episodes):
        policy.reset()
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            action = policy({"policy": torch.tensor(obs, dtype=torch.float32)[None]})[0]
            obs, _, terminated, truncated, _ = env.step(action.numpy())
            ended = terminated or truncated
    returns = list(map(float, env.return_queue))
    mean = statistics.fmean(returns)
    print(f"{args.gymnasium_id}: mean return {mean:.0f}, from {min(returns):.0f} to {max(returns):.0f}")


if __name__ == "__main__":
    main()
