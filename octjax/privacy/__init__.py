"""Differential privacy for each patient: what a run spends, and the secure source of its noise."""
