# Any legged robot follows a joystick: task.robot=FILE or menagerie:NAME.
task_class: unilab.tasks.velocity:Velocity
iterations: null  # the task chooses: 400 on four or more legs, and 1,600 on two

tuned:
  cpu:
    env: {num_envs: 256, obs_history: 3}
    ppo:
      hidden_dims: [256, 128]
      steps_per_env: 12
      epochs: 3
      optimizer: soap
      desired_kl: 0.06
      desired_kl_decay: 1500
      clip: 0.25
      init_std: 0.6
      reward_scale: 0.05
      gamma: 0.98
      lam: 0.85
      entropy_coef: 0.015  # with less, a biped stops exploring before it walks well
      entropy_half_life: 600
      ema_share: 0.05
      estimated_terms: [velocity]
      denoised_terms: null  # the task chooses
