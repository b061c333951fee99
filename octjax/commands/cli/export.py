"""`octjax export`."""

import argparse


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "export",
        help="write a model file, an encoder for PyTorch, or a store for TFDS",
        description="Writes an encoder for PyTorch, in the layout that it came in, or a store as a "
        "TFDS dataset of ArrayRecord files, which TFDS and Grain read. With --model, it writes all that "
        "`predict`, `validate` and `explain` need as one file that names nobody, and a model card beside it.",
    )
    parser.add_argument("source", metavar="RUN|STORE")
    parser.add_argument(
        "--out",
        required=True,
        metavar="PATH",
        help="FILE.safetensors; for an encoder also FILE.pth, or a folder if it came from Transformers or "
        "timm; a folder for a store",
    )
    parser.add_argument(
        "--model", action="store_true", help="write the encoder with its head, calibration and threshold"
    )
    parser.add_argument("--encoder", metavar="NAME", help="with --model (default: the best on validation)")
    parser.add_argument("--task", metavar="NAME", help="with --model (default: all the run's tasks)")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export at --out")
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.commands.export import export

    options = {name: getattr(args, name) for name in ("overwrite", "model", "encoder", "task")}
    print(export(args.source, args.out, **options))
