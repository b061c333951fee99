"""Reads a source's scans at their own size, for a model that writes a file for each."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from octjax.common.threads import in_order
from octjax.errors import BadFile, BadOption, InputError
from octjax.ingest import formats
from octjax.ingest.checks.problems import Problems
from octjax.ingest.decoding import frames_of, rows_by_file
from octjax.ingest.options import FOR_PREDICTING, Options
from octjax.ingest.tables.opening import Sources, as_store
from octjax.ingest.tables.read import read_sources
from octjax.storage.roles import SPACING_ROLES
from octjax.storage.store import Store
from octjax.storage.volumes import with_places

Made = TypeVar("Made")
THREADS = 4  # each may hold a very large picture
_FOR_PREPARE = ("size", "channels", "spacing_um", "split", "stratify", "seed")


@dataclass(frozen=True, eq=False)
class NewScans:
    scans: pd.DataFrame
    """All that are listed, also those that turn out to be bad."""
    time: str | None
    options: dict[str, Any]
    """Those of `prepare` that the scans were, or are, read with."""
    problems: Problems
    store: Store | None = None

    @classmethod
    def open(
        cls, source: Sources | Store, defaults: dict[str, Any], options: dict[str, Any], scratch: Path
    ) -> "NewScans":
        if unused := [f"--{name.replace('_', '-')}" for name in _FOR_PREPARE if name in options]:
            raise BadOption(
                f"What this model writes has its scan's size and split, so leave out {', '.join(unused)}. "
                "They belong to `octjax prepare`, which takes the manifest next."
            )
        if (store := as_store(source, options)) is not None:
            return cls(store.scans, store.recorded.time, vars(store.recorded.options), Problems(), store)
        settings = Options(**defaults | options)
        # No patients are needed, but a stand-in id must not reach the manifest unless it was asked for.
        lenient = replace(Options(**defaults | FOR_PREDICTING | options), patient_per_image=True)
        listing = read_sources(source, lenient, scratch)
        listing.options = settings
        listing.add_labels()
        scans = listing.scans
        if not settings.patient_per_image:
            stand_in = (scans["site"] + "/" if settings.patient_ids == "per-site" else "") + scans["path"]
            scans["patient_id"] = scans["patient_id"].mask(
                scans["patient_id"] == stand_in.fillna(scans["path"])
            )
            scans = with_places(scans)  # The stand-ins had made each picture a volume of its own.
        if settings.source_spacing_um:
            unknown = scans.reindex(columns=SPACING_ROLES).isna().any(axis="columns")
            scans.loc[unknown, list(SPACING_ROLES)] = np.array(settings.source_spacing_um, float)
        if not settings.skip_bad:
            listing.settle()  # before hours of work, not after
        return cls(scans, listing.time, vars(settings), listing.problems)

    @property
    def folders(self) -> set[Path]:
        """Those that the scans are read from."""
        return set() if self.store else {Path(file).parent for file in self.scans["_file"].dropna()}

    @property
    def usable(self) -> pd.DataFrame:
        return self.scans if self.store else self.scans[~self.problems.spoil(self.scans["_origin"])]

    def each(self, work: Callable[[int, np.ndarray, tuple[float, float]], Made]) -> Iterator[Made]:
        """Yields `work(row, pixels, spacing_um)` of each scan in turn. It runs in threads, a little ahead."""

        def of_file(rows: list[dict[str, Any]]) -> list[Made]:
            try:
                if self.store:
                    pictures: Iterable[np.ndarray] = [self.store.images[rows[0]["index"]]]
                else:
                    pictures = formats.read(Path(rows[0]["_file"]), frames_of(rows), Options(**self.options))
                pairs = zip(rows, pictures, strict=True)
                return [
                    work(x["index"], pixels, (x["spacing_y_um"], x["spacing_x_um"])) for x, pixels in pairs
                ]
            except InputError as error:
                if self.store:
                    raise BadFile(f"{self.store.path}: {rows[0]['path']!r} {error}") from None
                for row in rows:
                    self.problems.add(row["_origin"], f"{rows[0]['path']!r} {error}")
                return []

        for made in in_order(of_file, rows_by_file(self.usable), THREADS):
            yield from made
        if not self.store:
            self.problems.settle(self.scans["_origin"], self.options["skip_bad"])
