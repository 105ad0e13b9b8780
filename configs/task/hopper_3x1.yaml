# MaMuJoCo's Hopper 3x1: an agent for each joint.
defaults: [hopper, _self_]
task_class: unilab.tasks.gym.multi_agent:Hopper3x1
algo: mappo
