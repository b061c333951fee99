"""Lets `python -m octjax` run the command line."""

from octjax.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
