"""Flax networks, NHWC."""
