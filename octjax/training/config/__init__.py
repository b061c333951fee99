"""Loads a config, and parses it into the typed spec of its kind of run."""
