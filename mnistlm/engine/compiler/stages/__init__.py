"""Stages: the parts that layers are lowered to. Each emits its own ops for every pass."""
