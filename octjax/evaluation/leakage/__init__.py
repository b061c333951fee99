"""Checks that no test patient or test label reached a model."""
