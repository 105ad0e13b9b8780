# PPO whose critic also learns the risk of failing, for tasks in which every termination is a failure.
name: ppo_risk
learner_class: unilab.learning.algos.risk_ppo:RiskPpo  # which has the settings
