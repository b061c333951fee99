"""`octjax predict`."""

import argparse

from octjax.cli.sources import add_source_options, source_arguments


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "predict",
        help="apply a trained model or fitted probes to new scans",
        usage="octjax predict --model RUN --data SOURCE|STORE --out FILE.csv [options]",
        description="Writes a row per scan. A source is read as `octjax prepare` reads it, into scans like "
        "those that the model learnt from.",
    )
    parser.add_argument(
        "--model", required=True, metavar="RUN", help="of `octjax train` or `octjax evaluate`"
    )
    parser.add_argument("--data", dest="sources", required=True, nargs="+", metavar="SOURCE|STORE")
    parser.add_argument("--out", required=True, metavar="FILE.csv")
    parser.add_argument(
        "--encoder", metavar="NAME", help="of an evaluation (default: the best on validation)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a file at --out")
    add_source_options(parser, for_learning=False)
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.workflows.predict import predict

    source, options = source_arguments(args)
    predict(args.model, source, args.out, encoder=args.encoder, overwrite=args.overwrite, **options)
    print(args.out)
