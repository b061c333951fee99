"""Pairing rules: which two scans belong together, and which are known to differ.

One rule drives both the sampler (on NumPy arrays) and the masks inside the step (on JAX arrays), so the
two cannot disagree. A rule's relations therefore use operators only: `==`, `<`, `&`, `abs` and the like.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, ArrayLike, Bool

from octjax.common.ranges import NonNegative
from octjax.data.partners import PartnerIndex
from octjax.errors import BadConfig, InputError
from octjax.storage.roles import DAYS_PER_YEAR, predates_protocols, source_slices
from octjax.storage.volumes import volume_codes

MIN_GAP_DAYS = 0.02 * DAYS_PER_YEAR
NEARBY = 1 / 20
"""Slices within this share of a volume, which is 300 µm of a macular cube, show much the same lesions."""
CROWDED = 256
"""In an eye with more slices, those that have other visits pair only with these, to keep the search short."""

Columns = Mapping[str, Any]
"""Numeric arrays by name, an entry per scan."""


def scan_columns(scans: pd.DataFrame) -> dict[str, np.ndarray]:
    """Returns the scans' roles as numbers that a device can compare, as `PairRule.columns` lists."""
    patient = pd.factorize(scans["patient_id"])[0]
    day = scans["day"] - scans["day"].groupby(patient).transform("min")
    columns = {
        "scan": np.arange(len(scans), dtype=np.int32),
        "patient": patient.astype(np.int32),
        "eye": pd.Index(["L", "R"]).get_indexer(scans["eye"]).astype(np.int32),
        "slice": pd.factorize(scans["slice"])[0].astype(np.int32),
        "day": day.to_numpy(np.float32, na_value=np.nan),
    }
    if "protocol" in scans and not predates_protocols(scans):
        columns["protocol"] = pd.factorize(scans["protocol"])[0].astype(np.int32)
    return columns


def _places(scans: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Returns each scan's place among the listed slices of its volume, from 0 to 1, and their distance.

    Both are NaN unless several are listed.
    """
    if scans["slice"].nunique() < 2:
        return np.full(len(scans), np.nan), np.full(len(scans), np.nan)
    scans = scans.reset_index(drop=True)
    slices = source_slices(scans).groupby(volume_codes(scans))
    gaps = slices.transform("nunique") - 1
    step = 1 / gaps.where(gaps > 0).to_numpy(float)
    return (slices.rank(method="dense").to_numpy(float) - 1) * step, step


def _same_protocol(a: Columns, b: Columns) -> Any:
    """A cube of the macula and one of the disc show different places, so no bundled rule pairs them."""
    return a["protocol"] == b["protocol"] if "protocol" in a else True


class PairRule:
    """Decides which scans pair. Subclass it and write `positive`; by default, other patients are negative.

    Both relations take the columns of two sets of scans, as NumPy or JAX arrays that broadcast against
    each other, so use operators only:

        class FellowEyes(octjax.PairRule):
            def positive(self, a, b):
                return (a["eye"] >= 0) & (b["eye"] >= 0) & (a["eye"] != b["eye"])
    """

    within: ClassVar[tuple[str, ...]] = ("patient",)
    """Scans are positive only if they agree in these columns, so partners are sought in small groups."""
    needs_partners: ClassVar[bool] = True
    """Whether it is an error that no scan has a partner."""
    registers: ClassVar[bool] = False
    """Whether an eye's volumes are first registered, so that equal `slice`s show the same place."""

    def columns(self, scans: pd.DataFrame) -> dict[str, np.ndarray]:
        """Returns the columns that `positive` and `negative` read. Extend it to read other columns.

        `scan` is the row number, and `patient` and `slice` are codes. `eye` is 0 (left), 1 (right) or -1
        (unknown). `day` counts from the patient's first scan, and is NaN where unknown. If the scans have
        protocols, `protocol` is a code too. A rule pairs across protocols unless it compares them.
        """
        return scan_columns(scans)

    def check(self, scans: pd.DataFrame) -> None:
        """Raises `InputError` if these scans lack something that the rule needs."""

    def positive(self, a: Columns, b: Columns) -> Any:
        """Whether `b` is a partner of `a`, given two different scans that agree in `within`."""
        raise NotImplementedError

    def negative(self, a: Columns, b: Columns) -> Any:
        """Whether two scans that are not positive are known to differ. All other pairs are ignored."""
        return a["patient"] != b["patient"]

    def masks(self, columns: Columns) -> tuple[Bool[Array, "rows rows"], Bool[Array, "rows rows"]]:
        """Returns masks of the positive and negative pairs in a batch. Two rows of one scan are positive."""
        a = {name: values[:, None] for name, values in columns.items()}
        b = {name: values[None, :] for name, values in columns.items()}
        positive = self.positive(a, b)
        for name in self.within:
            positive = positive & (a[name] == b[name])
        positive = positive | (a["scan"] == b["scan"])
        return positive & ~jnp.eye(len(positive), dtype=bool), self.negative(a, b) & ~positive


@dataclass(frozen=True)
class SameScan(PairRule):
    """Standard SimCLR and BYOL: the views of one scan are positive, and all else is negative.

    The exception is the slices of one patient's volumes, which may be nearly the same picture.
    """

    within = ("scan",)
    needs_partners = False

    def columns(self, scans: pd.DataFrame) -> dict[str, np.ndarray]:
        in_volume = ~np.isnan(_places(scans)[0])
        return scan_columns(scans) | ({"in_volume": in_volume} if in_volume.any() else {})

    def positive(self, a: Columns, b: Columns) -> Any:
        return a["scan"] == b["scan"]

    def negative(self, a: Columns, b: Columns) -> Any:
        if "in_volume" in a:
            return (a["scan"] != b["scan"]) & ~(
                (a["patient"] == b["patient"]) & (a["in_volume"] | b["in_volume"])
            )
        return a["scan"] != b["scan"]


@dataclass(frozen=True)
class SamePatient(PairRule):
    """Any two scans of a patient and a protocol are positive: for cohorts without eye or time."""

    def positive(self, a: Columns, b: Columns) -> Any:
        return (a["patient"] == b["patient"]) & _same_protocol(a, b)


@dataclass(frozen=True)
class _Visits(PairRule):
    """Rules that pair one slice of one eye, under one protocol, across visits."""

    min_gap_days: float
    max_gap_days: float
    registers: bool = field(default=False, repr=False, kw_only=True)  # type: ignore[misc]
    within = ("patient", "eye", "slice")
    remedy: ClassVar[str] = ""

    def __post_init__(self) -> None:
        if not 0 <= self.min_gap_days < self.max_gap_days:
            raise BadConfig(
                f"Gaps need 0 ≤ min_gap_days < max_gap_days, not {self.min_gap_days} and {self.max_gap_days}."
            )

    def check(self, scans: pd.DataFrame) -> None:
        needs = {"eye": "an eye (column `eye`)", "day": "a time (column `date`, `day`, `week` or `month`)"}
        if missing := [words for role, words in needs.items() if scans[role].isna().all()]:
            raise InputError(
                f"This method pairs visits of one eye, but no scan has {' or '.join(missing)}. "
                f"Add what is missing to the manifest and prepare the store again{self.remedy}.",
                "no-pairs",
            )


@dataclass(frozen=True)
class SameEye(_Visits):
    """Holland et al., eq. 1: visits of one eye with min_gap < |Δt| ≤ max_gap are positive."""

    min_gap_days: float = MIN_GAP_DAYS
    max_gap_days: float = DAYS_PER_YEAR
    remedy = ", or pair any two scans of a patient with --config.pairs.rule=same_patient"

    def positive(self, a: Columns, b: Columns) -> Any:
        gap = abs(a["day"] - b["day"])
        return (a["eye"] >= 0) & (self.min_gap_days < gap) & (gap <= self.max_gap_days) & _same_protocol(a, b)


@dataclass(frozen=True)
class LaterVisit(_Visits):
    """Emre et al.: a scan's partners are the later visits of its eye with min_gap ≤ Δt ≤ max_gap."""

    min_gap_days: float = 30.0
    max_gap_days: float = 360.0

    def positive(self, a: Columns, b: Columns) -> Any:
        gap = b["day"] - a["day"]
        return (
            (a["eye"] >= 0) & (self.min_gap_days <= gap) & (gap <= self.max_gap_days) & _same_protocol(a, b)
        )


@dataclass(frozen=True)
class Auto(PairRule):
    """Gives each scan the best partners that its metadata allows. No scan of its patient is ever negative.

    They are its eye's other visits, as in `SameEye`. A scan with none takes the other scans of its eye, or
    of its patient if the eye is unknown, that are not known to be more than `max_gap_days` away. Of a
    volume, it takes only the slices nearby, as a far one would teach the encoder to overlook a lesion.
    """

    visits: SameEye
    within = ("patient", "eye", "layer")
    needs_partners = False

    @property
    def registers(self) -> bool:  # type: ignore[override]
        return self.visits.registers

    def columns(self, scans: pd.DataFrame) -> dict[str, np.ndarray]:
        columns, followed = scan_columns(scans), PartnerIndex(scans, self.visits).counts > 0
        place, step = _places(scans)
        slices = pd.Series(place).groupby([columns["patient"], columns["eye"]]).transform("count")
        layer = np.where(followed & (slices > CROWDED), columns["slice"], -2)
        reach = 1.001 * np.maximum(step, NEARBY)
        return columns | {"followed": followed, "layer": layer, "place": place, "reach": reach}

    def positive(self, a: Columns, b: Columns) -> Any:
        visit = self.visits.positive(a, b) & (a["slice"] == b["slice"])
        near = ~(abs(a["day"] - b["day"]) > self.visits.max_gap_days) & _same_protocol(a, b)
        apart = abs(a["place"] - b["place"])
        far = (apart > a["reach"]) & (apart > b["reach"])
        return visit | (near & ~far & ~a["followed"])


def named_rule(
    rule: str, min_gap_days: NonNegative, max_gap_days: float | None, register: bool = False
) -> PairRule:
    """Returns the rule that a config names.

    Args:
        rule: `same_scan`, `same_patient`, `same_eye`, `later_visit`, or `auto`, which gives each scan the
            best partners that it has.
        min_gap_days: The shortest gap between two visits that the last three rules pair.
        max_gap_days: The longest. 182.6, 365.25 and `None`, which is no bound, are Holland et al.'s windows.
        register: Whether those rules pair the slices that show the same place, by registering an eye's
            volumes. Otherwise they pair equal numbers, which is right only if the scanner tracked the eye.
    """
    gaps = min_gap_days, math.inf if max_gap_days is None else max_gap_days
    match rule:
        case "same_scan":
            return SameScan()
        case "same_patient":
            return SamePatient()
        case "same_eye":
            return SameEye(*gaps, registers=register)
        case "later_visit":
            return LaterVisit(*gaps, registers=register)
        case "auto":
            return Auto(SameEye(*gaps, registers=register))
    raise InputError(
        f"Unknown pairing rule {rule!r}. Use auto, same_scan, same_patient, same_eye or later_visit.",
        "unknown-name",
    )


def pair_masks(
    patient: ArrayLike,
    eye: ArrayLike,
    day: ArrayLike,
    *,
    scan: ArrayLike | None = None,
    protocol: ArrayLike | None = None,
    rule: str = "same_eye",
    min_gap_days: float = 7.305,
    max_gap_days: float | None = 365.25,
) -> tuple[Bool[Array, "rows rows"], Bool[Array, "rows rows"]]:
    """Returns masks of the positive and negative pairs among a batch's rows (Holland et al., eq. 1).

    `patient`, `eye`, `scan` and `protocol` are integer codes; eye -1 and day NaN are unknown. Two rows of
    one `scan` are positive, and rows of different protocols never are. To keep slices apart, give each slice
    of an eye its own eye code. Under `jax.jit`, the rule and the gaps are static.
    """
    if rule == "auto":
        raise BadConfig("The rule auto depends on a whole store, and not on one batch. Name another rule.")
    patient = jnp.asarray(patient)
    columns = {
        "scan": jnp.arange(len(patient)) if scan is None else jnp.asarray(scan),
        "patient": patient,
        "eye": jnp.asarray(eye),
        "slice": jnp.zeros_like(patient),
        "day": jnp.asarray(day, dtype=float),
    }
    if protocol is not None:
        columns["protocol"] = jnp.asarray(protocol)
    return named_rule(rule, min_gap_days, max_gap_days).masks(columns)
