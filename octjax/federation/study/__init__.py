"""Compares federated, central and local training: the plan, the runs, their scores and statistics."""
