# The root of `unilab train`. A task's preset replaces these defaults, and the command line replaces both.
defaults:
  - _self_
  - backend: auto
  - algo: ppo
  - task@_global_: cartpole

iterations: 300
max_seconds: null  # stop when one more iteration would pass this
run_dir: null  # runs/TASK-DATE-TIME
checkpoint_interval: 50  # iterations

env: {}  # any field of unilab.EnvCfg
task: {}  # any field of the task's class
