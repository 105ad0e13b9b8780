# Any legged robot performs a recorded motion: task.robot=FILE task.motion=FILE task.motion_fps=N.
task_class: unilab.tasks.tracking:Tracking
iterations: null  # the task chooses, from the motion

tuned:
  cpu:
    env: {num_envs: 256}
    ppo:
      <<: &both
        steps_per_env: 12
        init_std: 0.35
        reward_scale: 0.015
        gamma: 0.99
        desired_kl_decay: 1000
        clip: 0.3
        entropy_coef: 0.003
        entropy_half_life: 1000
        ema_share: 0.1
        estimated_terms: [stance, foot_errors, velocity_error, foot_height_errors, foot_contacts]
      hidden_dims: [256, 128]
      epochs: 3
      optimizer: soap
      learning_rate: 6.0e-4
      critic_learning_rate: 2.0e-3
      lam: 0.75
      desired_kl: 0.05
  gpu:
    env: {num_envs: 4096}
    ppo:
      <<: *both
      hidden_dims: [512, 256, 128]
      desired_kl: 0.06
