# Independent PPO, for several agents: each one's actor and critic see only its own observations.
defaults: [ppo, _self_]
name: ippo

share_weights: false  # one network for all agents, which is told whose observations it has
