# MaMuJoCo's HalfCheetah 2x3: an agent for each leg.
task_class: unilab.tasks.gym.multi_agent:HalfCheetah2x3
algo: mappo

# With less exploration early on, more seeds settle on a gait that flips over.
tuned:
  cpu:
    iterations: 970
    env: {num_envs: 256}
    ppo: {hidden_dims: [64, 64], reward_scale: 0.05, steps_per_env: 16, lam: 0.9, init_std: 0.8, gamma: 0.98, desired_kl: 0.02, entropy_coef: 0.08, entropy_half_life: 150}
    # An agent's critic does not see the other leg, so it needs longer returns, and recent ones.
    sac: {learning_rate_decay: 150, return_steps: 6, gamma: 0.985, target_std: 0.1, replay_capacity: 150000}
