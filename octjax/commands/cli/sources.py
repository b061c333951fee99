"""The flags that say how to read a source, which `prepare`, `inspect` and `predict` share."""

import argparse
import re
from pathlib import Path
from typing import Any

from octjax.errors import InputError


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a manifest (CSV, TSV, xlsx, Parquet), a folder, tfds:NAME or a store; several as SITE=SOURCE",
    )
    add_source_options(parser, for_learning=True)


def add_source_options(parser: argparse.ArgumentParser, for_learning: bool) -> None:
    """Adds flags that appear in the parsed arguments only if given, so that defaults live in one place."""

    def group(title: str) -> Any:
        return parser.add_argument_group(title, argument_default=argparse.SUPPRESS).add_argument

    add = group("tables and folders")
    add(
        "--column",
        dest="columns",
        action="append",
        type=_role_and_header,
        metavar="ROLE=HEADER",
        help="the header that holds a role, like eye=Laterality; may be repeated",
    )
    add("--pattern", help="read roles from paths, like '{patient_id}/W{week}/{eye}/*'")
    add("--root", metavar="FOLDER", help="where a manifest's paths start (default: its own folder)")
    add("--encoding", help="of a text table, like cp1251 (default: detected, and printed)")
    add("--date-format", metavar="FORMAT", help="like %%d/%%m/%%Y; for day numbers, their origin, like sas")
    add("--shifted-dates", action="store_true", help="accept visits in the future or before 1991")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',', where the numbers leave it open")
    add("--skip-bad", action="store_true", help="leave out bad rows and unreadable files, and record them")

    add = group("answers to doubts, which an error asks for")
    add("--hidden-rows", choices=("read", "skip"), help="the rows that a workbook does not show")
    add("--swapped-dates", choices=("mend", "keep"), help="dates whose day and month seem to be swapped")
    add("--doubtful-dates", choices=("use", "blank"), help="headers' dates that may not be the visit's")
    add("--accept", metavar="DOUBT,...", help="go on despite the doubts that an error has named")

    add = group("patients")
    add("--patient-per-image", action="store_true", help="a file without a patient id is its own patient")
    add("--patient-ids", choices=("global", "per-site"), help="whether an id is one person at every site")
    add("--similar-ids", choices=("same", "different"), help="whether 007 and 7, or Mild and mild, are one")

    add = group("pixels")
    add("--size", type=number_pair, metavar="HxW", help="of the stored scans (default: 208x256)")
    add("--channels", type=int, choices=(1, 3), help="default: 3 if any scan has colour, else 1")
    add("--slices", choices=("central", "all"), help="the B-scans taken from a volume (default: central)")
    add("--modality", help="the DICOM files to take: OPT (OCT) or OP (photographs)")
    add("--pixel-range", type=number_pair, metavar="BLACK:WHITE", help="of pixels over 8 bits, like 0:1")
    add("--cube-shape", type=number_pair, metavar="ASCANSxBSCANS", help="of a Cirrus .img, like 512x128")
    add("--variables", metavar="ROLE=NAME,...", help="the scan, mask or layers in a .mat or .npz file")
    add("--volume-axes", metavar="AXIS,...", help="of NIfTI, .npy and .mat scans, like rows,columns,slices")
    add("--remove-white-borders", action="store_true", help="blacken the white edges of registered B-scans")
    add(
        "--spacing-um",
        type=number_pair,
        metavar="AXIALxLATERAL",
        help="resample to these µm per pixel, then crop or pad to --size",
    )
    add("--source-spacing-um", type=number_pair, metavar="AXIALxLATERAL", help="of scans that give none")

    if not for_learning:
        return

    add = group("masks and layers")
    add("--mask-colours", metavar="COLOUR,...", help="of the classes 0, 1, 2, ..., like black,red,lime")
    add("--mask-ignore", metavar="VALUE|COLOUR", help="marks the pixels that nobody graded, like 255")
    add(
        "--mask-labels",
        metavar="NAME,...",
        help="of the classes 1, 2, ..., as labelme or the paths name them",
    )
    add(
        "--scanner-layers",
        metavar="all|NAME,...",
        help="take the surfaces in Heidelberg's .vol and XML files as tracings, like ILM,BM",
    )

    add = group("splits")
    add(
        "--split",
        metavar="TRAIN/VAL/TEST",
        help="split anew in these shares, or 'given' to keep splits that share patients "
        "(default: the source's own, else 70/15/15)",
    )
    add("--stratify", metavar="COLUMN,...", help="keep these columns in proportion in each split")
    add("--seed", type=int, help="of the split (default: 0)")

    add = group("labels from another table")
    add("--labels", metavar="TABLE", help="joined by patient, eye and nearest date")
    add(
        "--label-column",
        dest="label_columns",
        action="append",
        type=_role_and_header,
        metavar="ROLE=HEADER",
        help="as --column, for that table",
    )
    add("--keep-labels", metavar="COLUMN,...", help="the labels to take from that table (default: all)")
    add("--tolerance-days", type=float, metavar="DAYS", help="between a record and its scan (default: 0)")
    add("--labels-for-all-visits", action="store_true", help="that table's dates are labels, not visits")
    add("--labels-for-both-eyes", action="store_true", help="that table's column of eyes is only a label")


def source_arguments(args: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """Returns the source and the keyword arguments for `prepare`, `inspect` or `predict`."""
    from dataclasses import fields

    from octjax.ingest.options import Options

    options = {field.name: getattr(args, field.name) for field in fields(Options) if field.name in args}
    options |= {name: _by_role(options[name]) for name in ("columns", "label_columns") if name in options}

    named = [
        text.split("=", 1)
        for text in args.sources
        if re.match(r"[^/\\=]+=.", text) and not Path(text).exists()
    ]
    if not named:
        return args.sources if len(args.sources) > 1 else args.sources[0], options
    if len(dict(named)) < len(args.sources):
        raise InputError(
            "Give every source a site name of its own, like north=a.csv south=b.csv, or give none."
        )
    return dict(named), options


def _by_role(pairs: list[tuple[str, str]]) -> dict[str, str]:
    headers = dict(pairs)
    for role, header in pairs:
        if header != headers[role]:
            raise InputError(f'The role {role} is given to both "{header}" and "{headers[role]}". Keep one.')
    return headers


def _role_and_header(text: str) -> tuple[str, str]:
    role, _, header = text.partition("=")
    if not header:
        raise argparse.ArgumentTypeError(f"write ROLE=HEADER, like eye=Laterality, not {text!r}")
    return role.strip().lower(), header


def number_pair(text: str) -> tuple[float, float]:
    """Parses two numbers, such as 208x256, 7x23.4 or 0:4095. Whole numbers are returned as integers."""
    try:
        first, second = (int(part) if part.isdigit() else float(part) for part in re.split("[xX×:]", text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"write two numbers, like 208x256, not {text!r}") from None
    return first, second
