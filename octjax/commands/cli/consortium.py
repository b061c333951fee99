"""`octjax consortium`."""

import argparse
from typing import Any

from octjax import consortium
from octjax.commands.cli.config_flags import LABEL_FORMS, add_codes_flag, config_from
from octjax.errors import InputError

_MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}


def add_parser(commands: argparse._SubParsersAction) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "consortium",
        help="train across real hospitals, each in its own process",
        description="Federation over a network, on NVIDIA FLARE. Only weights and aggregates leave a site.",
    )
    actions = parser.add_subparsers(required=True, dest="action", metavar="ACTION")

    def action(name: str, text: str, whose: str = "") -> argparse.ArgumentParser:
        added = actions.add_parser(
            name, help=text, description=f"{text[0].upper()}{text[1:]}.", allow_abbrev=False
        )
        if whose:
            added.add_argument("--kit", required=True, metavar="DIR", help=f"{whose} folder from `init`")
        return added

    add = action("init", "make a kit for each site, the coordinator and the organiser").add_argument
    add("--sites", required=True, metavar="NAME", **_MANY)
    add("--address", required=True, metavar="HOST:PORT", help="where the sites will reach the coordinator")
    add("--out", required=True, metavar="DIR", help="a new or empty folder")

    action("serve", "run the coordinator, which holds no scans", "the coordinator's")

    join = action("join", "run a hospital's site on its own store", "this site's")
    add = join.add_argument_group("the site's rules, which are kept in site.json in its kit").add_argument
    add("--data", metavar="STORE", help="a folder made by `octjax prepare`")
    add("--label", metavar="COLUMN", help="the columns that jobs may read (default: none)", **_MANY)
    add(
        "--jobs",
        metavar="KIND",
        help="of pretraining, supervised, segmentation and test (default: all)",
        **_MANY,
    )
    add("--min-patients", type=int, metavar="N", help="behind any score or bin that leaves (default: 5)")
    add(
        "--rename-class",
        metavar="[COLUMN:]THEIRS=OURS",
        help="the store's class, then the consortium's",
        **_MANY,
    )

    submit = action(
        "submit", "train across the sites or test at each, and fetch the result", "the organiser's"
    )
    submit.epilog = "Change any field with --config.KEY=VALUE. The same command again resumes the job."
    submit.set_defaults(overrides=[])
    what, add = submit.add_mutually_exclusive_group(required=True).add_argument, submit.add_argument
    what("--config", help="any config of `pretrain` or `train`")
    what("--model", metavar="RUN|FILE", help="a model to test on each site's test split")
    what("--stop", action="store_true", help="end the job under way")
    add("--workdir", metavar="RUN", help="the folder to write")
    add("--label", default="", metavar="COLUMN", help=f"what to predict: {LABEL_FORMS}")
    add_codes_flag(submit)
    add("--task", metavar="NAME", help="of a model that predicts several")
    add("--quorum", type=int, metavar="N", help="the fewest sites in a round (default: over half)")
    add(
        "--timeout",
        type=float,
        default=3600,
        metavar="SECONDS",
        help="for a site's round (default: %(default)s)",
    )
    add("--allow-missing-classes", action="store_true", help="go on if a site truly has none of a class")

    action("status", "show who is connected, the round, and when certificates expire", "any party's")

    add = action("demo", "run a coordinator and three simulated sites on this computer").add_argument
    add("--workdir", default="octjax-consortium", metavar="DIR", help="(default: %(default)s)")
    add("--smoke", action="store_true", help="only check that every step runs, on too little to learn from")
    return parser


def run(args: argparse.Namespace) -> None:
    if args.action in ("serve", "submit", "demo"):
        _leave_accelerators_to_sites()
    if args.action == "init":
        for name, path in consortium.init(args.sites, args.address, args.out).items():
            print(f"{name}: {path}")
        print("Each kit holds a private key. Hand it to its party by a safe way, and then delete your copy.")
    elif args.action == "serve":
        _on_one_device()
        consortium.serve(args.kit)
    elif args.action == "join":
        _on_one_device()
        rules = {name: getattr(args, name) for name in ("label", "jobs", "min_patients", "rename_class")}
        consortium.join(args.kit, args.data, **rules)
    elif args.action == "submit":
        _submit(args)
    elif args.action == "status":
        print(consortium.status(args.kit))
    else:
        trained, tested = consortium.demo(args.workdir, "smoke" if args.smoke else "small")
        luck = " With --smoke, they are also luck." * args.smoke
        print(f"\nThese scans are simulated, so the figures say nothing about real eyes.{luck}\n")
        print(_table(tested.results))
        print(
            f"\nThe run: {trained.path}\nWhat a site sent: "
            f"{trained.path.parent / 'kits' / 'A' / 'sent.jsonl'}"
        )


def _submit(args: argparse.Namespace) -> None:
    if args.overrides and not args.config:
        raise InputError(f"Unknown argument {args.overrides[0]!r}. Only --config takes --config.KEY=VALUE.")
    if args.stop:
        consortium.stop(args.kit)
        return
    if not args.workdir:
        raise InputError("Say where the result goes, with --workdir.")
    names = "model", "label", "codes", "task", "quorum", "timeout", "allow_missing_classes"
    options = {name: getattr(args, name) for name in names} | {"config": args.config and config_from(args)}
    result = consortium.submit(args.kit, args.workdir, **options)
    print(f"{_table(result.results)}\n{result.path / result.RESULTS}" if args.model else result.path)


def _table(results: Any) -> str:
    """Returns each site's main metric and operating point, with 95% intervals."""
    from octjax.reporting.wording import with_interval

    rows = results[results["metric"].isin([results["metric"].iloc[0], "sensitivity", "specificity"])]
    rows = rows.assign(text=[with_interval(row.value, row.low, row.high) for row in rows.itertuples()])
    table = rows.pivot_table("text", ["site", "patients"], "metric", "first", "", sort=False)
    return table.rename_axis(columns=None).reset_index().to_string(index=False)


def _leave_accelerators_to_sites() -> None:
    """Only sites train, but JAX would take three quarters of a GPU's memory to hold or average weights."""
    import jax

    jax.config.update("jax_platforms", "cpu")  # not in the environment, which the demo's sites inherit


def _on_one_device() -> None:
    """A site trains on one device, which then has all the cores."""
    from octjax.runtime import cpu

    cpu.keep_freed_memory()
