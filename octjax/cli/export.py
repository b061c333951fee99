"""`octjax export`."""

import argparse


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "export",
        help="write an encoder for PyTorch, or a store for TFDS",
        description="Writes a run's encoder as safetensors that torchvision or timm load, or a store as a "
        "TFDS dataset of ArrayRecord files, which TFDS and Grain read.",
    )
    parser.add_argument("source", metavar="RUN|STORE")
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="FILE.safetensors for a run, a folder for a store"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export at --out")
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.workflows.export import export

    print(export(args.source, args.out, overwrite=args.overwrite))
