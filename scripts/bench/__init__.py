"""The sections of scripts/benchmark.py, and the networks and timers that they share."""
