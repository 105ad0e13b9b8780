# Any hand turns a cube in its palm: task.robot=FILE or menagerie:NAME. By default the LEAP hand.
task_class: unilab.tasks.spin:Spin

tuned:
  cpu:
    iterations: 1000
    env: {num_envs: 256, obs_history: 3}
    ppo:
      hidden_dims: [256, 128]
      steps_per_env: 12
      epochs: 3
      optimizer: soap
      critic_learning_rate: 2.0e-3
      desired_kl: 0.06
      desired_kl_decay: 1000
      init_std: 0.6
      reward_scale: 0.05
      gamma: 0.97
      lam: 0.85
      entropy_coef: 0.008
      entropy_half_life: 400
      ema_share: 0.05
      estimated_terms: [cube_position, cube_yaw]
