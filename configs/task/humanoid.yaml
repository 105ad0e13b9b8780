# Gymnasium's Humanoid-v5.
task_class: unilab.tasks.gym.humanoid:Humanoid

tuned:
  cpu:
    iterations: 600
    env: {num_envs: 256}
    ppo: {hidden_dims: [128, 128], steps_per_env: 32, init_std: 0.3, reward_scale: 0.01, gamma: 0.99, desired_kl: 0.02, entropy_coef: 0.0}
    sac: {gamma: 0.99, learning_rate_decay: 100}
