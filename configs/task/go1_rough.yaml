# Go1 on slopes, steps and bumps, with a height scan and a curriculum.
defaults: [go1, _self_]

task:
  terrain: {levels: 4, slope_degrees: 12, step_height: 0.06, bump_height: 0.06}
  height_scan: true
  swing_height: 0.09
  reward_weights: {tilt: 1.5, height: 4}

tuned:
  cpu: {iterations: 400}
  gpu: {iterations: 1000}
