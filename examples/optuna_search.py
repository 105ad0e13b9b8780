"""Tunes PPO on cartpole with Optuna, and prunes trials that fall behind: python optuna_search.py [TRIALS]"""

import sys

import optuna

import unilab


def objective(trial):
    def report(progress):
        if "eval/mean_return" in progress.stats:
            trial.report(progress.stats["eval/mean_return"], progress.iteration)
            if trial.should_prune():
                raise optuna.TrialPruned

    algo = {"gamma": trial.suggest_float("gamma", 0.5, 0.99), "clip": trial.suggest_float("clip", 0.02, 0.4, log=True)}
    run = unilab.train("cartpole", algo=algo, iterations=30, eval_interval=10, callback=report)
    return run.history[-1]["eval/mean_return"]


pruner = optuna.pruners.MedianPruner(n_startup_trials=2)
study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
study.optimize(objective, n_trials=int(sys.argv[1]) if len(sys.argv) > 1 else 10)
print(study.best_params)
