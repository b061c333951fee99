"""Gives what an earlier release stored today's form, once, as it is read."""
