"""The `octjax` command, which `python -m octjax` also runs."""

from octjax.commands.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
