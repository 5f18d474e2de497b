"""Training. It reports through callbacks and `logging`, and prints nothing.

From the outside in: `run` turns a `TrainConfig` into a finished run, `config` adapts the spec to
the dataset, `loop` runs the epochs, and `trainer` takes the steps of one epoch. `tasks` holds all
that differs between classification and CTC.
"""
