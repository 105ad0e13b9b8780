# Unitree's Go1 quadruped follows a joystick.
defaults: [velocity, _self_]

task:
  robot: menagerie:unitree_go1
  kp: {.*: 40}  # softer than the model's 100, as on the real robot
  kd: {.*: 0.5}
  action_scale: {.*: 0.4}
