# PPO with memory, for tasks that hide part of their state.
defaults: [ppo, _self_]
name: ppo_recurrent

rnn: gru  # or lstm; it comes before the hidden layers
rnn_size: 64
