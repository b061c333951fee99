"""Argument parsing and terminal output, with one module per command. The logic is in `octjax.commands`."""
