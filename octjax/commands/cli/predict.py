"""`octjax predict`."""

import argparse

from octjax.commands.cli.config_flags import add_precision_flag
from octjax.commands.cli.model_flags import add_model_flags
from octjax.commands.cli.sources import add_source_options, source_arguments


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "predict",
        help="apply a trained model or fitted probes to new scans",
        usage="octjax predict --model RUN|FILE --data SOURCE|STORE --out FILE.csv|FOLDER [options]",
        description="Writes a row per scan. A source is read as `octjax prepare` reads it, into scans like "
        "those that the model learnt from. A vessel U-Net writes a folder instead: a map for each "
        "photograph, at its own size, and a manifest.csv that `octjax prepare` takes. So does a model of "
        "surfaces or masks, with outlines for each scan and tables of thicknesses or lesion areas.",
    )
    add_model_flags(parser)
    parser.add_argument("--data", dest="sources", required=True, nargs="+", metavar="SOURCE|STORE")
    parser.add_argument("--out", required=True, metavar="FILE.csv|FOLDER")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result at --out")
    parser.add_argument(
        "--horizon",
        type=float,
        nargs="+",
        default=(),
        metavar="DAYS",
        help="for a model of COLUMN@time, also give the risk by each of these days",
    )
    add = parser.add_argument_group("volumes, for a model of surfaces or masks").add_argument
    add(
        "--macular-raster",
        action="store_true",
        help="they are rasters centred on the macula, unless a header or a protocol says otherwise",
    )
    add("--volume-slices", type=int, metavar="N", help="in a whole volume, where the files do not say")
    add("--slice-spacing-um", type=float, metavar="UM", help="between B-scans, where the files do not say")
    add("--first-slice", choices=("superior", "inferior"), help="where a volume starts, if it does not say")
    add_precision_flag(parser)
    add_source_options(parser, for_learning=False)
    return parser


def run(args: argparse.Namespace) -> None:
    from octjax.commands.predict import predict

    source, options = source_arguments(args)
    own = ("encoder", "overwrite", "precision", "horizon")
    of_volumes = ("macular_raster", "volume_slices", "slice_spacing_um", "first_slice")
    options |= {name: getattr(args, name) for name in (*own, *of_volumes)}
    predict(args.model, source, args.out, **options)
    print(args.out)
