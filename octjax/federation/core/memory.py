"""A site's memory of whom it has reported on, by which it knows when two reports could be subtracted.

A patient is remembered by a digest of their scans' pixels and labels. No id goes into it.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from octjax.common.files import write_whole
from octjax.errors import InputError
from octjax.storage.store import Store
from octjax.targets.kinds import Labels
from octjax.targets.segmentation import Segmentation
from octjax.training.tasks.subsets import Rows

EVERYONE = "all"
Groups = Mapping[str, set[str]]
"""The digests of `EVERYONE`, and of the patients of each class."""


@dataclass(frozen=True, eq=False)
class Coverage:
    """The scans that a statistic is made from."""

    purpose: str
    store: Store
    rows: Rows
    truth: Labels | Segmentation | None = None
    by_class: bool = True
    """Whether the statistic is given class by class."""

    @property
    def topic(self) -> str:
        """Statistics of one topic are compared with each other."""
        if isinstance(truth := self.truth, Labels):
            named = [truth.task.label, truth.task.window_days, *truth.target.class_names]
        else:
            named = [truth.array, *truth.names] if truth else []
        return ", ".join(str(part) for part in [self.purpose, *named] if part)

    def groups(self, skipped: int = 0) -> Groups:
        """Returns its patients, without the first `skipped`."""
        groups = defaultdict(set)
        for patient in self._digests[skipped:]:
            for group, digest in patient.items():
                groups[group].add(digest)
        return dict(groups)

    def rows_without(self, skipped: int) -> Rows:
        return self.rows[self.patients >= skipped]

    @cached_property
    def patients(self) -> np.ndarray:
        """A code for each scan's patient, in the order of the rows."""
        return self.store.scans["patient_id"].iloc[self.rows].factorize()[0]

    @cached_property
    def _digests(self) -> list[dict[str, str]]:
        """For each patient, a digest of their scans in each group."""
        scans = self.store.scans.iloc[self.rows].reindex(columns=["source_hash", "pixel_hash"]).astype(object)
        pixels = scans["source_hash"].fillna(scans["pixel_hash"])  # The first is the same at any --size.
        found: dict[int, dict[str, list[bytes]]] = defaultdict(lambda: defaultdict(list))
        for row, patient, image in zip(self.rows, self.patients, pixels, strict=True):
            label, classes = self._label(row)
            digest = hashlib.sha256(image.encode() + label).digest()
            for group in [EVERYONE, *map(str, classes if self.by_class else ())]:
                found[patient][group].append(digest)
        return [
            {group: hashlib.sha256(b"".join(sorted(own))).hexdigest()[:16] for group, own in groups.items()}
            for groups in found.values()
        ]

    def _label(self, row: int) -> tuple[bytes, np.ndarray]:
        """Returns a scan's label, and the codes of the classes that it has."""
        if isinstance(truth := self.truth, Labels):
            return truth.targets[row].tobytes(), truth.codes(np.array([row]))
        if truth is None:
            return b"", np.zeros(0, int)
        outlines = truth.truth(self.store)[row]
        return outlines.tobytes(), np.flatnonzero(truth.present(outlines))


class Memory:
    """A JSON file that lists, for each topic, the `Groups` of each different report."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            stored = json.loads(path.read_bytes()) if path.exists() else {}
            self._reports: dict[str, list[Groups]] = {
                topic: [{group: set(digests) for group, digests in report.items()} for report in reports]
                for topic, reports in stored.items()
            }
        except (ValueError, TypeError, AttributeError):
            raise InputError(
                f"{path} is damaged, so this site cannot tell what it has reported on. Restore it, or delete "
                "it to report as a new site would.",
                "damaged-kit",
            ) from None

    def changes(self, topic: str, groups: Groups) -> np.ndarray:
        """Returns at least how many patients differ, in each group that differs from an earlier report's.

        A relabelled patient has both gone and come, so only the larger of those two numbers counts.
        """
        pairs = [
            (groups.get(name, set()), earlier.get(name, set()))
            for earlier in self._reports.get(topic, [])
            for name in {*groups, *earlier}
        ]
        return np.array([max(len(now - then), len(then - now)) for now, then in pairs if now != then], int)

    def add(self, topic: str, groups: Groups) -> None:
        if groups not in (reports := self._reports.get(topic, [])):
            after = self._reports | {topic: [*reports, groups]}
            write_whole(self.path, json.dumps(after, default=sorted).encode())
            self._reports = after
