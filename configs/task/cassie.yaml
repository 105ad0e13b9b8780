# Agility's Cassie, a biped with springs and closed chains, follows a joystick.
defaults: [velocity, _self_]

task:
  robot: menagerie:agility_cassie
  kp: {.*: 100, .*pitch: 150, .*knee: 200, .*foot: 40}
  kd: {.*: 4, .*pitch: 6, .*knee: 8, .*foot: 2}
  reward_weights: {foot_lift: 4}

tuned:
  cpu:
    iterations: 350
    ppo: {gamma: 0.98}
  gpu: {iterations: 1500}
