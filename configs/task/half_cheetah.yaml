# Gymnasium's HalfCheetah-v5.
task_class: unilab.tasks.gym.half_cheetah:HalfCheetah
task: {short_episodes_until: 4000}

tuned:
  cpu:
    iterations: 600
    env: {num_envs: 128}
    ppo:
      hidden_dims: [64, 64]
      steps_per_env: 24
      epochs: 5
      optimizer: soap
      critic_learning_rate: 2.0e-3
      desired_kl: 0.07
      desired_kl_decay: 300
      init_std: 0.5
      reward_scale: 0.05
      gamma: 0.985
      lam: 0.93
      entropy_coef: 0.02
      entropy_half_life: 150
      ema_share: 0.05
    sac: {updates_per_step: 16, learning_rate_decay: 200, gamma: 0.99, return_steps: 1, target_std: 0.08}
