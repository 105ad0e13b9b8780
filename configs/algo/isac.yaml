# Independent SAC, for several agents: each learns from its own observations, actions and rewards.
name: isac
learner_class: unilab.learning.algos.sac:IndependentSac  # which has the settings
