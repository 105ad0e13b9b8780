# Any legged robot performs a recorded motion: task.robot=FILE task.motion=FILE task.motion_fps=N.
task_class: unilab.tasks.tracking:Tracking
algo: ppo_risk
iterations: null  # the task chooses, from the motion

tuned:
  cpu:
    env: {num_envs: 256}
    ppo:
      hidden_dims: [256, 128, 128]
      steps_per_env: 12
      epochs: 3
      optimizer: soap
      learning_rate: 6.0e-4
      critic_learning_rate: 1.5e-3
      desired_kl: 0.035
      desired_kl_decay: 2000
      init_std: 1.1
      reward_scale: 0.035
      gamma: 0.98
      lam: 0.88
      clip: 0.3
      entropy_coef: 0.009
      entropy_half_life: 2500
      ema_share: 0.1
      estimated_terms: [balance, momenta, foot_height_errors, foot_contacts]
    ppo_risk: {gamma: 0.97, lam: 0.65, entropy_coef: 0.018, entropy_half_life: 1200}
