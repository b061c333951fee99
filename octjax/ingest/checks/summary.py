"""Counts a cohort's patients, visits, pairs and labels from its table of scans."""

import html
import math
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from octjax.data.pairs import LaterVisit, SameEye
from octjax.data.partners import PartnerIndex
from octjax.errors import EXAMPLES
from octjax.ingest.checks.cohort import MAX_CLASSES, VISIT, duplicate_sets
from octjax.ingest.tables.roles import hints
from octjax.storage.roles import DAYS_PER_YEAR, any_simulated, label_columns, protocols
from octjax.storage.splits import SPLITS, is_measurement

WINDOWS_YEARS = (0.5, 1.0, math.inf)


class Summary(dict[str, Any]):
    """A dict of plain numbers, lists and dicts, as `inspect --json` prints them. Its repr is a report."""

    def __repr__(self) -> str:
        sections = [_overview(self), _pairs(self), _by_part("", self), _protocols(self), *_labels(self)]
        text = "\n\n".join(section for section in sections if section)
        # A terminal would obey an escape sequence in a label.
        return "".join(each if each.isprintable() or each == "\n" else "\ufffd" for each in text)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def summarise(scans: pd.DataFrame) -> Summary:
    visits = scans.dropna(subset=VISIT).drop_duplicates(VISIT).sort_values(VISIT)
    by_eye = visits.groupby(["patient_id", "eye"])["day"]
    windows = {
        str(years): PartnerIndex(scans, SameEye(max_gap_days=years * DAYS_PER_YEAR)).counts
        for years in WINDOWS_YEARS
    }
    pairable = scans.dropna(subset=VISIT).groupby("patient_id").size().to_numpy(np.int64)
    parts = {name: scans[scans["split"] == name] for name in SPLITS}
    sites = {str(site): rows for site, rows in scans.groupby("site")}
    by_protocol = {str(name): _counts(rows) for name, rows in scans[["patient_id"]].groupby(protocols(scans))}
    return Summary(
        simulated=any_simulated(scans),
        **_counts(scans),
        eyes=scans.groupby(["patient_id", "eye"]).ngroups,
        sites=len(sites),
        protocols=len(by_protocol),
        groups=scans["group_id"].nunique(),
        visits=len(visits),
        visits_per_eye=_spread(by_eye.size()),
        gap_days=_spread(by_eye.diff()),
        follow_up_days=_spread(by_eye.max() - by_eye.min()),
        without_eye=int(scans["eye"].isna().sum()),
        without_time=int(scans["day"].isna().sum()),
        pairs={years: int(counts.sum()) // 2 for years, counts in windows.items()},
        scans_with_partner={years: int((counts > 0).sum()) for years, counts in windows.items()},
        negative_pairs=int(pairable.sum() ** 2 - (pairable**2).sum()) // 2,
        time_equivariant_pairs=int(PartnerIndex(scans, LaterVisit()).counts.sum()),
        by_split={name: _counts(rows) for name, rows in parts.items()},
        by_site={name: _counts(rows) for name, rows in sites.items()},
        by_protocol=by_protocol,
        labels={name: _label(scans[name], parts, sites) for name in label_columns(scans)},
        duplicates=duplicate_sets(scans) if "pixel_hash" in scans else None,
    )


def _counts(scans: pd.DataFrame) -> dict[str, int]:
    return {"scans": len(scans), "patients": scans["patient_id"].nunique()}


def _spread(values: pd.Series) -> dict[str, float] | None:
    return {name: float(values.agg(name)) for name in ("min", "median", "max")} if values.count() else None


def _label(
    values: pd.Series, parts: dict[str, pd.DataFrame], sites: dict[str, pd.DataFrame]
) -> dict[str, Any]:
    """Counts the scans in each class; or else the labelled scans, with the median of a measurement."""
    few = values.nunique() <= MAX_CLASSES and not is_measurement(values)
    classes = sorted(values.dropna().unique()) if few else None

    def describe(subset: pd.Series) -> dict[str, Any]:
        if classes is not None:
            return {str(value).removesuffix(".0"): int((subset == value).sum()) for value in classes}
        labelled = int(subset.count())
        median = {"median": float(subset.median()) if labelled else None} if is_measurement(values) else {}
        return {"labelled": labelled, **median}

    return {
        "kind": "classes" if classes is not None else "measurement" if is_measurement(values) else "text",
        "labelled": int(values.count()),
        "all": describe(values),
        "by_split": {name: describe(values[rows.index]) for name, rows in parts.items()},
        "by_site": {name: describe(values[rows.index]) for name, rows in sites.items()},
    }


def _overview(summary: Summary) -> str:
    counts = [
        f"{summary[name]:,} {name if summary[name] != 1 else name[:-1]}"
        for name in ("scans", "patients", "eyes", "visits", "sites", "protocols")
        if summary[name]
    ]
    lines = [", ".join(counts) + (" (simulated)" if summary["simulated"] else "")]
    for key, words in {
        "visits_per_eye": "Visits of an eye",
        "gap_days": "Days between visits",
        "follow_up_days": "Days of follow-up",
    }.items():
        if spread := summary[key]:
            lines.append(f"{words}: median {spread['median']:g}, from {spread['min']:g} to {spread['max']:g}")
    duplicates = "not checked without pixels" if summary["duplicates"] is None else len(summary["duplicates"])
    return "\n".join([*lines, f"Sets of duplicate scans: {duplicates}"])


def _pairs(summary: Summary) -> str:
    if not summary["visits"]:
        missing = [role for role in ("eye", "time") if summary[f"without_{role}"] == summary["scans"]]
        fact = (
            "No scan has an eye and a time, so none pair across visits. The rule same_patient needs neither."
        )
        return " ".join([fact, *islice(hints(summary["labels"], missing), EXAMPLES)])
    names = {"0.5": "within 0.5 years", "1.0": "within 1 year", "inf": "at any gap"}
    rows = {
        names[years]: {"pairs": pairs, "scans with a partner": summary["scans_with_partner"][years]}
        for years, pairs in summary["pairs"].items()
    }
    window = f"{LaterVisit.min_gap_days:g} to {LaterVisit.max_gap_days:g} days"
    time = "time" if summary["time"] == "mixed" else summary["time"]
    return (
        f"{_table('Same eye', rows)}\n"
        f"Time-equivariant pairs ({window}): {summary['time_equivariant_pairs']:,}\n"
        f"Negative pairs among scans with eye and time: {summary['negative_pairs']:,}\n"
        f"Rows that cannot pair: {summary['without_time']:,} without a {time}, "
        f"{summary['without_eye']:,} without an eye"
    )


def _protocols(summary: Summary) -> str:
    commonest = sorted(summary["by_protocol"].items(), key=lambda item: -item[1]["scans"])
    if not commonest:
        return ""
    lines = [_table("Protocol", dict(commonest[:MAX_CLASSES]))]
    if len(commonest) > MAX_CLASSES:
        lines.append(f"  and {len(commonest) - MAX_CLASSES:,} more")
    if unknown := summary["scans"] - sum(counts["scans"] for _, counts in commonest):
        lines.append(f"Scans without a protocol, which pair only with each other: {unknown:,}")
    return "\n".join(lines)


def _by_part(title: str, described: dict[str, Any], **first: dict[str, Any]) -> str:
    """Returns a table with a column for each split and each site."""
    parts = first | described["by_split"] | {f"site {name}": x for name, x in described["by_site"].items()}
    return _table(title, {key: {name: x[key] for name, x in parts.items()} for key in parts["train"]})


def _labels(summary: Summary) -> list[str]:
    """Returns a table for each label that varies, and the names of the others."""
    shown = {
        name: x for name, x in summary["labels"].items() if len(x["all"]) > 1 and max(x["all"].values()) > 1
    }
    others = ", ".join(name for name in summary["labels"] if name not in shown)
    return [
        *(_by_part(name, x, all=x["all"]) for name, x in shown.items()),
        others and f"Other columns: {others}",
    ]


def _table(title: str, rows: dict[str, dict[str, Any]]) -> str:
    def cell(value: float | None) -> str:
        return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.5g}"

    lines = [
        [title, *next(iter(rows.values()))],
        *([f"  {name}", *map(cell, row.values())] for name, row in rows.items()),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines
    )
