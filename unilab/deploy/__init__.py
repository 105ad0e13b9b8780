"""From a run to a robot: exporting, stressing and recording a policy, and fitting a model to logs."""
