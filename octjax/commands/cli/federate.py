"""`octjax federate`."""

import argparse

from octjax.commands.cli.config_flags import LABEL_FORMS, add_codes_flag, add_training_flags, config_from


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "federate",
        help="train across sites, or study what each would gain",
        description="Runs any config of `pretrain` or `train` across the store's sites. The config rop_study "
        "compares federated, central and local training, and writes a report. The same command again "
        "resumes it.",
    )
    add_training_flags(parser, example="rop_study")
    parser.add_argument(
        "--label",
        metavar="COLUMN",
        nargs="+",
        action="extend",
        default=[],
        help=f"what to predict: {LABEL_FORMS}. A study takes the reference, then any clinical labels",
    )
    parser.epilog = "Change any field with --config.KEY=VALUE, as in --config.federation.algorithm=fedprox."
    add_codes_flag(parser)
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.commands.federate import federate
    from octjax.reporting.study_tables import text_table

    finished = federate(config_from(args), args.data, args.workdir, label=args.label, codes=args.codes)
    if finished.is_study:
        print(text_table(finished))
        print(finished.path / finished.REPORT)
    else:
        print(finished.path)
