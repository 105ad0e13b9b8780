# Any legged robot performs a recorded motion: task.robot=FILE task.motion=FILE task.motion_fps=N.
task_class: unilab.tasks.tracking:Tracking
iterations: null  # the task chooses, from the motion

tuned:
  cpu:
    env: {num_envs: 512}
    ppo: {hidden_dims: [256, 128], steps_per_env: 12, epochs: 4, lam: 0.9, init_std: 0.5, reward_scale: 0.03, gamma: 0.98, desired_kl: 0.03, entropy_coef: 0.003, entropy_half_life: 500}
  gpu:
    env: {num_envs: 4096}
    ppo: {hidden_dims: [512, 256, 128], steps_per_env: 12, epochs: 4, lam: 0.9, init_std: 0.5, reward_scale: 0.03, gamma: 0.98, desired_kl: 0.03, entropy_coef: 0.003, entropy_half_life: 500}
