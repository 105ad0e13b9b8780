# The root of `unilab train`. A task's `tuned` section replaces these defaults, and the command line replaces both.
defaults:
  - _self_
  - task@_global_: cartpole
  - backend: auto
  - algo: ppo

iterations: 300
max_seconds: null  # stop before this much time has passed
run_dir: null  # runs/TASK-DATE-TIME
checkpoint_interval: 50  # iterations

env: {}  # any field of unilab.EnvCfg
task: {}  # any field of the task's class
