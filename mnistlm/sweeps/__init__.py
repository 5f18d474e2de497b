"""Hyperparameter sweeps: the search space, the execution of the runs, and their ranking."""
