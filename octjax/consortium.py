"""Federation between real hospitals, each in its own process."""

from octjax.commands.consortium import demo, init, join, serve, status, stop, submit

__all__ = ["demo", "init", "join", "serve", "status", "stop", "submit"]
