# Multi-agent PPO: each agent's actor sees only its own observations, and one central critic sees the shared state.
defaults: [ippo, _self_]
name: mappo
