# Unitree's G1 humanoid follows a joystick with its legs, while servos hold its waist and arms.
defaults: [velocity, _self_]

task:
  robot: menagerie:unitree_g1
  joints:
    [left_hip_pitch_joint, left_hip_roll_joint, left_hip_yaw_joint, left_knee_joint,
     left_ankle_pitch_joint, left_ankle_roll_joint,
     right_hip_pitch_joint, right_hip_roll_joint, right_hip_yaw_joint, right_knee_joint,
     right_ankle_pitch_joint, right_ankle_roll_joint]
  # The model's keyframe has straight knees, and its gains of 500 are for holding a pose.
  pose: {.*hip_pitch.*: -0.25, .*knee.*: 0.5, .*ankle_pitch.*: -0.25}
  kp: {.*: 40, .*hip.*: 100, .*knee.*: 150, waist.*: 300}
  kd: {.*: 2, .*hip.*: 3, .*knee.*: 4, waist.*: 6}
  action_scale: {.*: 0.3}
  reward_weights: {foot_lift: 4}

tuned:
  cpu:
    iterations: 800
    ppo: {gamma: 0.98}
  gpu: {iterations: 1500}
