# Teacher-student distillation: a student learns to act as algo.teacher=RUN does.
name: distill
teacher: null

hidden_dims: [256, 128]
cnn_channels: [16, 32]  # for a task with images; each layer halves their size
activation: elu
normalize_observations: true
rnn: null  # gru or lstm gives the student a memory
rnn_size: 64
init_std: 0.1  # the noise on the student's actions while it trains

actor: null  # a network of your own, as file.py:Class
actor_options: {}
actor_groups: null  # the observation groups that the student sees; by default "policy" and any images

steps_per_env: 8  # in one iteration
epochs: 2
minibatches: 4
learning_rate: 1.0e-3
max_grad_norm: 1.0
tf32: false
