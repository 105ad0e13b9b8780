# Unitree's G1 humanoid follows a joystick with its legs, while servos hold its waist and arms.
defaults: [velocity, _self_]

task:
  robot: menagerie:unitree_g1
  joints:
    [left_hip_pitch_joint, left_hip_roll_joint, left_hip_yaw_joint, left_knee_joint,
     left_ankle_pitch_joint, left_ankle_roll_joint,
     right_hip_pitch_joint, right_hip_roll_joint, right_hip_yaw_joint, right_knee_joint,
     right_ankle_pitch_joint, right_ankle_roll_joint]
