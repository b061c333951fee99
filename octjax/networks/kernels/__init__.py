"""Faster ways to compute the same layers."""
