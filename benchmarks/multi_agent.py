"""Figures for the multi-agent tasks. It needs gymnasium-robotics, which the dev group has.

python benchmarks/multi_agent.py score RUN ...   runs of MaMuJoCo's tasks, in MaMuJoCo's own env
python benchmarks/multi_agent.py idle RUN ...    `success` with all agents at work, and with each doing nothing
python benchmarks/multi_agent.py speed           against the single-agent tasks, and against MaMuJoCo's own env
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from gymnasium_robotics import mamujoco_v1

import unilab
from unilab.env.torch_env import stepper_of

SCENARIOS = {
    "half_cheetah_2x3": ("HalfCheetah", "2x3"),
    "hopper_3x1": ("Hopper", "3x1"),
    "walker2d_2x3": ("Walker2d", "2x3"),
    "ant_4x2": ("Ant", "4x2"),
}


def in_mamujoco(run: str, episodes: int = 20) -> str:
    ours, policy = unilab.load(run, num_envs=1, backend="cpu")
    scenario = next(x for x in SCENARIOS.values() if "".join(x) == type(ours.task).__name__)
    env, returns = mamujoco_v1.parallel_env(*scenario), [0.0] * episodes
    for seed in range(episodes):
        obs, _ = env.reset(seed=seed)
        while env.agents:
            seen = dict.fromkeys(obs, env.state()) if ours.task.full_state else obs
            action = policy({agent: torch.tensor(x, dtype=torch.float32)[None] for agent, x in seen.items()})[0]
            obs, rewards, *_ = env.step({agent: action[list(x)].numpy() for agent, x in ours.layout.agents.items()})
            returns[seed] += rewards["agent_0"]
    spread = f"from {min(returns):.0f} to {max(returns):.0f}"
    return f"{' '.join(scenario)}: mean return {statistics.fmean(returns):.0f}, {spread}"


def with_idle_agents(run: str, episodes: int = 200) -> str:
    env, policy = unilab.load(run, num_envs=episodes, seed=1, backend="cpu")
    shares = []
    for label, columns in {"all at work": (), **{f"{x} idle": own for x, own in env.layout.agents.items()}}.items():
        obs, _ = env.reset(seed=1)
        running, successes = torch.ones(episodes, dtype=torch.bool), 0
        while running.any():
            action = policy(obs).index_fill(1, torch.tensor(columns, dtype=torch.int64), 0)
            obs, _, terminated, truncated, info = env.step(action)
            successes += int((running & (terminated | truncated) & info["metrics"]["success"]).sum())
            running &= ~(terminated | truncated)
        shares.append(f"{label} {successes / episodes:.1%}")
    return f"success: {', '.join(shares)}"


def stepping(task: str, num_envs: int, steps: int = 20) -> Callable[[], int]:
    """A round of random actions, which returns its env steps."""
    env = unilab.make(task, num_envs=num_envs, backend="cpu")
    stepper_of(env).stagger_time_limits()
    actions = 2 * torch.rand(steps, num_envs, env.num_actions, generator=torch.Generator().manual_seed(0)) - 1
    return lambda: num_envs * len([env.step(action) for action in actions])


def stepping_mamujoco(scenario: tuple[str, str], steps: int = 500) -> Callable[[], int]:
    env = mamujoco_v1.parallel_env(*scenario)
    env.reset(seed=0)
    actions = [{agent: env.action_space(agent).sample() for agent in env.agents} for _ in range(steps)]

    def step(action: Any) -> None:
        env.step(action)
        if not env.agents:
            env.reset()

    return lambda: len([step(action) for action in actions])


def speed(name: str, num_envs: int = 256, rounds: int = 11) -> str:
    """Ratios are taken within a round."""
    contenders = (
        stepping(name, num_envs),
        stepping(name.rpartition("_")[0], num_envs),
        stepping_mamujoco(SCENARIOS[name]),
    )

    def rate(work: Callable[[], int]) -> float:
        began = time.perf_counter()
        return work() / (time.perf_counter() - began)

    table = [list(map(rate, contenders)) for _ in range(rounds + 1)][1:]
    ours, of_single, of_theirs = map(statistics.median, zip(*((a, a / b, a / c) for a, b, c in table), strict=True))
    return f"{ours:,.0f} env steps a second: {of_single:.2f} of the single agent's, and {of_theirs:.1f}x MaMuJoCo's"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measures = {"score": in_mamujoco, "idle": with_idle_agents, "speed": speed}
    parser.add_argument("measure", choices=measures)
    parser.add_argument("runs", nargs="*", metavar="RUN")
    args = parser.parse_args()
    if (args.measure == "speed") == bool(args.runs):
        parser.error("score and idle need a RUN, and speed takes none")
    for subject in args.runs or SCENARIOS:
        print(f"{subject}: {measures[args.measure](subject)}", flush=True)


if __name__ == "__main__":
    main()
