# MaMuJoCo's Ant 4x2: an agent for each leg.
defaults: [ant, _self_]
task_class: unilab.tasks.gym.multi_agent:Ant4x2
algo: mappo
