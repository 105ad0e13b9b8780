# Unitree's Go2 on stairs, with a height scan and a curriculum.
defaults: [velocity, _self_]

task:
  robot: menagerie:unitree_go2
  pose: {.*thigh.*: 0.75, .*calf.*: -1.45, .L_hip.*: 0.18, .R_hip.*: -0.18}  # taller, so that its chin clears the next step, and wider
  terrain: {kinds: [stairs_up, stairs_down], levels: 5, stair_height: 0.14}  # a margin over the 12 cm that it is for
  height_scan: true
  scan_grid: {ahead: [-0.4, 0.6, 11], left: [-0.3, 0.3, 5]}
  forward_speed: [-0.4, 0.8]
  sideways_speed: [-0.3, 0.3]
  speed_tolerance: 0.35
  gait_seconds: 0.5
  swing_height: 0.1
  swing_lookahead: 0.2
  reward_weights: {alive: 6, track_velocity: 5, track_yaw: 3, tilt: 2, height: 6, bounce: 0.25, pose: 0.6}

tuned:
  cpu:
    iterations: 865
    ease_in: 60
    env: {num_envs: 768, obs_history: 2}  # falls are rare, and a small batch has too few of them
    ppo:
      epochs: 4
      estimated_terms: [velocity, foot_heights, foot_heights_ahead, foot_contacts]
      reward_scale: 0.015
      gamma: 0.985
      critic_learning_rate: 2.0e-3
      desired_kl_decay: 600
      entropy_coef: 0.01
      entropy_half_life: 250
    distill: {optimizer: soap, ema_share: 0.05, init_std: 0.2}  # with noise it stumbles, and sees the teacher recover
