# Soft actor-critic: it needs fewer env steps than PPO, and more computing for each.
name: sac

hidden_dims: [256, 256]  # of the actor and of both critics
cnn_channels: [16, 32]  # for a task with images; each layer halves their size
activation: relu
normalize_observations: true

steps_per_env: 24  # in one iteration
updates_per_step: 8  # gradient steps after each step of all envs
batch_size: 256
replay_capacity: 500000  # transitions, on each rank
warmup_transitions: 10000  # taken with random actions, before the first update
return_steps: 3
learning_rate: 1.0e-3
gamma: 0.98
tau: 0.01  # how fast the target critics follow
init_alpha: 0.01
target_std: 0.15  # the entropy's weight adapts to keep about this much noise in an action
