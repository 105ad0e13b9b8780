# MaMuJoCo's HalfCheetah 2x3: an agent for each leg.
defaults: [half_cheetah, _self_]
task_class: unilab.tasks.gym.multi_agent:HalfCheetah2x3
algo: mappo

tuned:
  cpu:
    iterations: 480
    sac: {hidden_dims: [128, 128], updates_per_step: 4}
