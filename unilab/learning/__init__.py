"""Training, evaluation and export, with the algorithms, networks and runs behind them."""
