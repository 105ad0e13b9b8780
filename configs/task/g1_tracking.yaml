# Unitree's G1 humanoid performs a recorded motion: task.motion=FILE task.motion_fps=N.
defaults: [tracking, _self_]

task:
  robot: menagerie:unitree_g1
  max_joint_speed: {.*: 37, .*(hip_pitch|hip_yaw|waist_yaw).*: 32, .*(ankle|waist_roll|waist_pitch).*: 30, .*wrist_(pitch|yaw).*: 22, .*(hip_roll|knee).*: 20}  # rad/s, as in Unitree's URDF
