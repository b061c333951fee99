"""`octjax inspect`."""

import argparse
import json

from octjax.commands.cli.sources import add_source_arguments, source_arguments


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "inspect",
        help="count a cohort's patients, pairs and labels",
        usage="octjax inspect SOURCE...|STORE [--json] [options]",
        description="Says what a cohort can support. A table needs no images.",
    )
    parser.add_argument("--json", action="store_true", help="print every count and list as JSON")
    parser.add_argument("--no-images", action="store_true", help="do not look for duplicates and bad files")
    add_source_arguments(parser)
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.commands.inspect import inspect

    source, options = source_arguments(args)
    summary = inspect(source, images=not args.no_images, **options)
    print(json.dumps(summary, indent=2) if args.json else summary)
