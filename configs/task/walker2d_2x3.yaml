# MaMuJoCo's Walker2d 2x3: an agent for each leg.
defaults: [walker2d, _self_]
task_class: unilab.tasks.gym.multi_agent:Walker2d2x3
algo: mappo
