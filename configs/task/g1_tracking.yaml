# Unitree's G1 humanoid performs a recorded motion: task.motion=FILE task.motion_fps=N.
defaults: [tracking, _self_]

task:
  robot: menagerie:unitree_g1
  max_joint_speed: {.*: 37, .*(hip_pitch|hip_yaw|waist_yaw).*: 32, .*(ankle|waist_roll|waist_pitch).*: 30, .*wrist_(pitch|yaw).*: 22, .*(hip_roll|knee).*: 20}  # rad/s, as in Unitree's URDF
  # Softer than the gains that would be inferred, which learn a motion more slowly.
  kp: {.*: 40, .*hip.*: 100, .*knee.*: 150, waist.*: 150, .*ankle.*: 60, .*wrist.*: 15}
  kd: {.*: 2, .*hip.*: 4, .*knee.*: 5, waist.*: 5, .*wrist.*: 0.7}
  action_scale: {.*: 0.05, waist.*: 0.12, .*(hip|knee|ankle).*: 0.25}
