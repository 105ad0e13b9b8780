# Agility's Cassie, a biped with springs and closed chains, follows a joystick.
defaults: [velocity, _self_]

task:
  robot: menagerie:agility_cassie
