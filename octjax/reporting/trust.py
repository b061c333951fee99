"""What a page says of how far its scores can be trusted: leakage, and the labels that were used."""

from typing import Any

import pandas as pd

from octjax.evaluation.leakage.used_labels import LabelStatus

_VERDICTS = {
    "checked": "none found",
    "unchecked": "could not be checked",
    "doubt": "in doubt",
    "found": "seen in training",
}
_OF_THE_FIRST_RELEASE = (
    "These results do not record what was compared. Patients were matched by id within one cohort name, "
    "and by pixels at one size. Under another name at another size, overlap could not be checked. "
    "Run the command again for a full verdict."
)
_UNKNOWN_PATIENTS = (
    "Patients are unknown for {:,} scans, so those were split by image, and one person's scans may be in "
    "both training and test. Each counts as a patient on this page."
)


def describe_trust(summary: dict[str, Any], labels: list[LabelStatus]) -> dict[str, Any]:
    verdicts = summary.get("leakage", [])
    cautions = [verdict["caution"] for verdict in verdicts if verdict["status"] == "unchecked"]
    rows = [[one["whose"], _VERDICTS[one["status"]], one["compared"]] for one in verdicts]
    return {
        "leaks": leaks(summary),
        "relabelled": [status.text for status in labels if status.changed],
        "cautions": list(filter(None, cautions)) if verdicts else [_OF_THE_FIRST_RELEASE],
        "leakage": pd.DataFrame(rows, [one["who"] for one in verdicts], ["against", "overlap", "how"]),
        "labels": [status.text for status in labels if not status.changed],
    }


def leaks(summary: dict[str, Any]) -> list[str]:
    """Returns a sentence for each model that learnt from tested patients, or may have."""
    found = [*summary.get("overlaps", ()), summary.get("overlap"), *doubts(summary)]
    if unknown := unknown_patients(summary, "test"):
        found.insert(0, _UNKNOWN_PATIENTS.format(unknown))
    return list(dict.fromkeys(filter(None, found)))


def unknown_patients(summary: dict[str, Any], cohort: str) -> int:
    """Returns how many scans of a cohort, or of a study's, count as patients of their own."""
    return (
        summary.get("cohorts", {"test": summary.get("cohort", {})}).get(cohort, {}).get("unknown_patients", 0)
    )


def doubts(summary: dict[str, Any]) -> list[str]:
    return [verdict["caution"] for verdict in summary.get("leakage", ()) if verdict["status"] == "doubt"]


def is_unchecked(summary: dict[str, Any]) -> bool:
    by_encoder = any("unchecked" in encoder["overlap"] for encoder in summary.get("encoders", ()))
    by_verdict = any(verdict["status"] == "unchecked" for verdict in summary.get("leakage", ()))
    return by_encoder or by_verdict or bool(summary.get("origin"))
