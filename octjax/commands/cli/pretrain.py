"""`octjax pretrain`."""

import argparse

from octjax.commands.cli.config_flags import add_training_flags, config_from


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "pretrain",
        help="train an encoder without labels",
        description="Trains an encoder on the store's train split. The same command again resumes it.",
    )
    add_training_flags(parser, example="byol_me")
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.commands.pretrain import pretrain

    print(pretrain(config_from(args), args.data, args.workdir).path)
