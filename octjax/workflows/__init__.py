"""A file per public command: joins the parts below it, from config to result."""
