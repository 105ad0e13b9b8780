"""Stable-Baselines3's PPO learns the cartpole. It has a vector interface of its own, which this maps onto ours."""

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

import unilab


class Sb3Env(VecEnv):
    def __init__(self, env):
        self.env = env
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self):
        return self.env.reset()[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        obs, reward, terminated, truncated, info = self.env.step(self.actions)
        infos = [{} for _ in range(self.num_envs)]
        for i in np.flatnonzero(terminated | truncated):
            infos[i] = {"terminal_observation": info["final_obs"][i], "TimeLimit.truncated": truncated[i]}
        return obs, reward, terminated | truncated, infos

    def close(self):
        self.env.close()

    def get_attr(self, name, indices=None):
        return [getattr(self.env, name)] * self.num_envs

    def env_is_wrapped(self, wrapper, indices=None):
        return [False] * self.num_envs

    set_attr = env_method = None  # there are no envs inside to address singly


env = VecMonitor(Sb3Env(unilab.gymnasium.VectorEnv(unilab.make("cartpole", num_envs=128))))
model = PPO("MlpPolicy", env, n_steps=32, batch_size=1024, n_epochs=8, gamma=0.97, learning_rate=2e-3, seed=0)
print(f"return before: {evaluate_policy(model, env, 128)[0]:.0f}")
model.learn(500_000)
print(f"return after: {evaluate_policy(model, env, 128)[0]:.0f}")
