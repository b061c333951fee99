"""What a probe learns from and is tested on: an encoder's features, clinical columns, or both."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float

from octjax.augment import Views
from octjax.errors import BadOption, InputError, some
from octjax.evaluation.probes.protocol import Protocol
from octjax.evaluation.probes.unlabelled import Unlabelled
from octjax.inference.covariates import FEWEST_PATIENTS, Covariate, as_table, encode, read_column
from octjax.inference.reference import Features
from octjax.storage.derived import giving_away, source_columns
from octjax.storage.splits import MAX_GRADES
from octjax.storage.store import Store
from octjax.storage.summary import INSIDE
from octjax.storage.task import label_column
from octjax.targets.base import Target
from octjax.targets.codes import CLASSES, check_codes, decoded, said_of

MOST_LEVELS = 50
_MEASURED = r"[<>≤≥~=\s]*[-+−]?[.,]?\d"
"""The start of a number that was saved as text, such as `12 weeks`, `20/40` or a date."""


@dataclass(frozen=True, eq=False)
class Inputs:
    features: Mapping[str, Features]
    """By cohort."""
    views: Sequence[Features]
    """The inside cohort's features, and then those of each augmented view."""
    unlabelled: Mapping[str, Unlabelled] = field(default_factory=dict)
    """By task."""

    def stacked(self) -> Float[np.ndarray, "views scans features"]:
        return np.stack(self.views) if len(self.views) > 1 else self.views[0][None]  # which copies nothing

    def read(self, cohort: str, rows: np.ndarray) -> Features:
        return self.features[cohort][rows]


@dataclass(frozen=True, eq=False)
class Covariates:
    """Clinical columns, alone or beside an encoder's features."""

    tables: dict[str, pd.DataFrame]
    """The columns of each cohort, as floats or as text."""

    @classmethod
    def read(
        cls, columns: Sequence[str], stores: Mapping[str, Store], protocols: Sequence[Protocol]
    ) -> "Covariates":
        for protocol in protocols:
            if given := giving_away(columns, protocol.task.label):
                hint = " If it is the baseline, subtract it, as in AFTER-BEFORE."
                raise BadOption(
                    f"--covariate {' '.join(given)} is what {protocol.name} predicts. Leave it out."
                    + hint * (len(source_columns(protocol.task.label)) > 1)
                )
            future = set(protocol.task.outcome_columns if protocol.task.is_forecast else ())
            if ends := [name for name in columns if future & set(source_columns(name))]:
                raise BadOption(
                    f"--covariate {min(ends)} lies in the future, and gives the outcome away. Leave it out."
                )
        codes = protocols[0].task.codes
        stores = {cohort: decoded(store, codes) for cohort, store in stores.items()}
        inside = stores[INSIDE]
        read = cls(
            {
                cohort: pd.DataFrame({name: _read(name, store, inside, codes) for name in columns})
                for cohort, store in stores.items()
            }
        )
        for one in (one for protocol in protocols for one in read._as_saved(protocol)):
            for cohort in stores.keys() - {INSIDE}:
                one.check_scale(read.tables[cohort][one.name], stores[cohort])
        return read

    def fit(self, rows: np.ndarray, patients: np.ndarray) -> tuple[Covariate, ...]:
        """Takes means and levels from these inside rows alone."""
        return tuple(Covariate.fit(x, patients[rows]) for _, x in self.tables[INSIDE].iloc[rows].items())

    def encode(self, fitted: Sequence[Covariate], cohort: str, rows: np.ndarray) -> pd.DataFrame:
        terms = encode(fitted, as_table(fitted, self.tables[cohort].iloc[rows]))
        return pd.DataFrame(terms, columns=[term for one in fitted for term in one.terms])

    def joined(self, fitted: Sequence[Covariate], inputs: Inputs, cohort: str, rows: np.ndarray) -> Features:
        return np.hstack([inputs.read(cohort, rows), self.encode(fitted, cohort, rows)])

    def notes(self, protocols: Sequence[Protocol]) -> list[str]:
        """Counts the tested scans whose value is blank, or is a level that no probe learnt from."""
        notes, rare = [], f"under {FEWEST_PATIENTS} training patients"
        for protocol in protocols:
            for one in self._as_saved(protocol):
                if one.levels == []:
                    notes.append(f"{protocol.name}: {rare} share any value of {one.name}, so none is used.")
                for cohort, test_set in protocol.test_sets.items() if one.levels != [] else ():
                    values = one.numbers(self.tables[cohort][one.name].iloc[test_set.rows])
                    where = "" if cohort == INSIDE else f" of the cohort {cohort}"
                    opening = f"{protocol.name}: of {len(values):,} tested scans{where},"
                    if blank := np.isnan(values).sum():
                        notes.append(
                            f"{opening} {blank:,} have no {one.name}, so the models answer without it."
                        )
                    if one.levels and (new := (values < 0).sum()):
                        notes.append(
                            f"{opening} {new:,} have a value of {one.name} that {rare} have, which the "
                            "models ignore."
                        )
        return notes

    def _as_saved(self, protocol: Protocol) -> tuple[Covariate, ...]:
        """Returns the most that any of its models can know of the columns."""
        subset, scans = protocol.largest_subset, protocol.test_sets[INSIDE].store.scans
        return self.fit(np.union1d(subset.train, subset.validation), scans["patient_id"].to_numpy())


def central_name(encoder: str) -> str:
    return f"{encoder}-central"


def _read(name: str, store: Store, inside: Store, codes: Sequence[str] | None) -> pd.Series:
    column = label_column(store, name)
    check_codes(store, name, codes)
    if column.isna().all():
        raise InputError(
            f'--covariate {name}: no scan of {store.path} has a value of "{name}". Leave it out.',
            "bad-covariate",
        )
    numeric = pd.api.types.is_numeric_dtype(label_column(inside, name))
    if not numeric and column.nunique() > MOST_LEVELS:
        raise InputError(
            f"--covariate {name}: in {store.path} it is text with {column.nunique():,} values, and "
            f"{MOST_LEVELS} is the most. If it is a measurement, leave only numbers and blanks in it.",
            "bad-covariate",
        )
    if not numeric and CLASSES not in said_of(name, codes):
        measured = (values := column.dropna().astype("str"))[values.str.match(_MEASURED)]
        if measured.nunique() > MAX_GRADES and 2 * len(measured) > len(values):
            raise InputError(
                f"--covariate {name}: in {store.path} it is text, such as {measured.iloc[0]!r}, so each of "
                f"its {values.nunique()} values would be a class with no order. If it is a measurement, "
                f"leave only numbers and blanks in it. If they are classes, pass --codes {name}={CLASSES}.",
                "bad-covariate",
            )
    return read_column(store, name, numeric)


def targets_in_views(target: Target, annotations: np.ndarray, views: Views, seed: int) -> np.ndarray:
    """Returns each scan's targets in the view that `Encoder.embed_views` makes of it with this seed."""

    def move(row: jax.Array, annotation: jax.Array) -> jax.Array:
        draw = views.draw(jax.random.fold_in(jax.random.key(seed), row), views.size)
        return target.in_view(draw, annotation, views.size[0])

    return np.asarray(jax.jit(jax.vmap(move))(np.arange(len(annotations)), annotations))


def read_features(path: Path, store: Store) -> Features:
    """Reads an archive with `features` and each row's `path`, in any order, as `octjax embed` writes."""
    try:
        with np.load(path) as archive:
            features, paths = archive["features"].astype(np.float32), pd.Index(archive["path"].astype(str))
        if features.ndim != 2 or len(features) != len(paths) or not features.size:
            raise ValueError(f"it has {len(paths):,} paths and features shaped {features.shape}")
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"Cannot read features from {path} ({error}). Write it with "
            "numpy.savez(FILE, features=scans × features, path=an array of text).",
            "bad-features",
        ) from error
    wanted = pd.Index(store.scans["path"])
    if paths.equals(wanted):
        return features
    if paths.has_duplicates or wanted.has_duplicates:
        raise InputError(
            f"Some scans share a path, so {path} must list exactly the store's scans, in order.", "same-path"
        )
    if missing := list(wanted.difference(paths)):
        raise InputError(
            f"{path} has no features for {some(missing)}. Give a row for every scan of {store.path}.",
            "bad-features",
        )
    return features[paths.get_indexer(wanted)]
