"""A file per method: its heads, the pairs it asks for, its loss."""
