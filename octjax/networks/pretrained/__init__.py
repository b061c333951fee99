"""Reads and writes weights in the layouts that others publish. Each family of networks has a file."""
