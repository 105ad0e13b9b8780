# Any legged robot gets up from a fall: task.robot=FILE or menagerie:NAME.
task_class: unilab.tasks.getup:Getup
iterations: null  # the task chooses: 900 on four or more legs, and 6,400 on two

tuned:
  cpu:
    env: {num_envs: 256, obs_history: 2}
    ppo:
      hidden_dims: [256, 128]
      steps_per_env: 12
      epochs: 3
      optimizer: soap
      critic_learning_rate: 2.0e-3
      desired_kl: 0.05
      desired_kl_decay: 2500
      clip: 0.25
      init_std: 1.0
      reward_scale: 0.03
      gamma: 0.98
      lam: 0.9
      entropy_coef: 0.008
      entropy_half_life: 600
      ema_share: 0.05
      denoised_terms: [gyro, up, joint_positions, joint_velocities]  # or it trembles where it stands
      denoising_coef: 0.5
