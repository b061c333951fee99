"""The store and the run, with their typed records."""
