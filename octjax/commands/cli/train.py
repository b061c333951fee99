"""`octjax train`."""

import argparse

from octjax.commands.cli.config_flags import LABEL_FORMS, add_codes_flag, add_training_flags, config_from


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "train",
        help="train or fine-tune an encoder on a label, or a U-Net on surfaces or masks",
        description="Trains an encoder with a linear head, and keeps the step that does best on validation. "
        "To fine-tune, add --config.start_from=ENCODER. With --config layer_surfaces, segmentation or "
        "vessel_unet, it trains a U-Net on the store's outlines instead, and scores the test patients. "
        "The same command again resumes it.",
    )
    add_training_flags(parser, example="supervised")
    parser.add_argument("--label", metavar="COLUMN", default="", help=f"what to predict: {LABEL_FORMS}")
    add_codes_flag(parser)
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.commands.train import train

    print(train(config_from(args), args.data, args.workdir, label=args.label, codes=args.codes).path)
