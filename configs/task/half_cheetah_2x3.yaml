# MaMuJoCo's HalfCheetah 2x3: an agent for each leg.
defaults: [half_cheetah, _self_]
task_class: unilab.tasks.gym.multi_agent:HalfCheetah2x3
algo: mappo

tuned:
  cpu:
    iterations: 480
