"""Argument parsing and terminal output: a module per command, with no logic of its own."""
