"""Scores predictions by group, with intervals over patients."""
