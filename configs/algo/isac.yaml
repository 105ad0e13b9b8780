# Independent SAC, for several agents: each learns from its own observations, actions and rewards.
defaults: [sac, _self_]
name: isac

share_weights: false  # one actor and one pair of critics for all agents, which are told whose observations they have
