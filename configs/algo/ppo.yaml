# Proximal policy optimisation, with a Gaussian policy.
name: ppo

hidden_dims: [128, 128]  # of the actor and of the critic
cnn_channels: [16, 32]  # for a task with images; each layer halves their size
activation: elu
normalize_observations: true
init_std: 1.0

actor: null  # a network of your own, as file.py:Class
actor_options: {}  # its arguments; for the built-in one, its own hidden_dims, cnn_channels or activation
actor_groups: null  # the observation groups that it sees; by default "policy" and any images
critic: null
critic_options: {}
critic_groups: null  # by default "critic" if the task has it, and else the actor's default

steps_per_env: 24  # in one iteration
epochs: 5
minibatches: 4
optimizer: adam  # or soap: fewer env steps, and more computing for each
learning_rate: 1.0e-3
critic_learning_rate: null  # a fixed one; with null, the critic has the actor's
desired_kl: 0.01  # the learning rate adapts to hold this; null keeps it fixed
desired_kl_decay: null  # with 1000, desired_kl is at a half after 1,000 iterations, at a third after 2,000, and so on
reward_scale: 1.0  # for the critic, which learns fastest when returns are of order 1
gamma: 0.99
lam: 0.95
clip: 0.2
entropy_coef: 0.005
entropy_half_life: null  # iterations in which entropy_coef halves, so that a policy explores early and ends precise
ema_share: 0.0  # the saved policy is a moving average of the actor over this share of the iterations so far
value_coef: 1.0
estimated_terms: []  # terms of the critic's that the actor learns to estimate, as an auxiliary loss
estimation_coef: 3.0
max_grad_norm: 1.0
symmetry: true  # keep the networks left-right symmetric, if the task is
tf32: false  # on an NVIDIA GPU, multiply the networks' matrices with 10 bits of mantissa
