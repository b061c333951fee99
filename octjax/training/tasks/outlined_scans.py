"""Which of a store's scans have surfaces or masks, what those hold, and how a model's compare with them."""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from octjax.errors import InputError, some, warn
from octjax.inference.outliner import Outliner, ScaledScan
from octjax.ingest.formats.array_files import kind_of
from octjax.ingest.options import SCANNER_LAYERS
from octjax.storage.roles import SPACING_ROLES
from octjax.storage.store import Store
from octjax.storage.volumes import is_plausible
from octjax.targets.segmentation import Masks, Outlines, Surfaces
from octjax.targets.segmentation.base import Scale, Tally
from octjax.targets.segmentation.surfaces import on_the_scan
from octjax.training.config.specs import MasksSpec, OutlineSpec, SurfacesSpec
from octjax.training.tasks.subsets import Rows

logger = logging.getLogger(__name__)


def truth_of(store: Store, kind: Outlines | type[Outlines]) -> np.ndarray:
    if (array := getattr(store, kind.array)) is None:
        raise InputError(
            f"{store.path} has no {kind.array}. Prepare it from a manifest with the column {kind.role}, or "
            f"name that column with --column {kind.role}=HEADER."
        )
    return array


def outlined_rows(store: Store, outlines: Outlines, split: str | None = None) -> Rows:
    """Returns the scans that have outlines. The blank mask of any other would teach errors."""
    truth, among = truth_of(store, outlines), store.scans["split"].eq(split) | (split is None)
    listed = np.flatnonzero(among & store.scans.reindex(columns=[outlines.role]).notna().all(axis=1))
    rows = np.array([row for row in listed if outlines.is_outlined(truth[row])], int)
    if left_out := among.sum() - len(rows):
        scans = f"{among.sum():,} scans{f' in {split!r}' if split else ''}"
        logger.info(f"{left_out:,} of {scans} have no {outlines.array}, and are left out.")
    return rows


def scanner_layers(store: Store) -> tuple[str, ...]:
    """Returns the names of the store's surfaces, if they were read from the scanner's files."""
    own = "layers_path" in store.scans and store.scans["layers_path"].eq(store.scans["path"]).any()
    own = own and not any(kind_of(Path(path)) for path in store.scans["layers_path"].dropna().unique())
    return tuple(store.recorded.options.scanner_layers or (SCANNER_LAYERS if own else ()))


def declared_outlines(spec: OutlineSpec, store: Store) -> Outlines:
    """Returns the surfaces or classes that the config names, or else that the store has."""
    outlines: Outlines
    if isinstance(spec, SurfacesSpec):
        count = truth_of(store, Surfaces).shape[1]
        names = spec.surfaces or scanner_layers(store)
        names = tuple(names) or tuple(f"surface {number}" for number in range(1, count + 1))
        outlines = Surfaces(names, (True,) * len(names))
    else:
        assert isinstance(spec, MasksSpec)
        given = spec.classes or store.recorded.options.mask_labels
        highest = 0 if given else _highest_class(truth_of(store, Masks), spec.ignore_index)
        names = tuple(given or (f"class {number}" for number in range(1, highest + 1)))
        if not names:
            raise InputError(f"Every mask of {store.path} is empty. Number the classes 1, 2, ... on black.")
        if spec.ignore_index is not None and spec.ignore_index <= len(names):
            raise InputError(
                f"config.ignore_index is {spec.ignore_index}, but the background and the classes take the "
                f"values 0 to {len(names)}. Prepare the store with --mask-ignore {spec.ignore_index}, and "
                "leave config.ignore_index as it was."
            )
        outlines = Masks(names, (True,) * len(names), spec.ignore_index)
    if len(store):  # a consortium's coordinator has no scans
        check_outlines(outlines, store, truth_of(store, outlines), f"config.{spec.names_key}")
    return outlines


def check_outlines(outlines: Outlines, store: Store, truth: Iterable[np.ndarray], who: str) -> None:
    """Refuses a store whose surfaces or classes cannot be the ones that `who` names."""
    named = f"{who} names {len(outlines.names)} ({some(list(outlines.names))})"
    if isinstance(outlines, Masks):
        # labelme's labels are numbered within a store, so another store's may differ.
        labels = store.recorded.options.mask_labels or ()
        if any(x in outlines.names and outlines.names.index(x) != n for n, x in enumerate(labels)):
            raise InputError(
                f"{store.path} numbers its classes {', '.join(labels)}, but {named}. Prepare the store with "
                f"--mask-labels {','.join(outlines.names)}."
            )
        if (highest := _highest_class(truth, outlines.ignore_index)) > len(outlines.names):
            raise InputError(
                f"The masks of {store.path} have classes up to {highest}, but {named}. If {highest} marks "
                f"pixels to leave out, prepare the store with --mask-ignore {highest}."
            )
        return
    if store.surfaces != len(outlines.names):
        raise InputError(f"{store.path} has {store.surfaces} surfaces, but {named}.")
    read = scanner_layers(store)
    if read and set(read) & set(outlines.names) and tuple(read) != outlines.names:
        raise InputError(f"{store.path} has the surfaces {', '.join(read)}, but {named}.")
    above = below = np.zeros((store.surfaces, store.surfaces))
    beyond = 0
    for given in truth:
        rows = on_the_scan(given, store.images.shape[1])
        beyond += np.isnan(rows).sum() - np.isnan(given).sum()
        higher = (rows[:, None] < rows[None]).sum(axis=2)
        above, below = above + higher, below + higher.T
    if beyond:
        warn(f"{beyond:,} traced points of {store.path} lie above or below their scan, and are left out.")
    for first, second in np.argwhere(np.triu(below > above))[:1]:
        raise InputError(
            f"In {store.path}, surface {first + 1} lies mostly below surface {second + 1}. Save the surfaces "
            "from the top of the scan to the bottom, with row 0 at the top."
        )


def survey(outlines: Outlines, store: Store, rows: Rows, min_patients: int = 1) -> np.ndarray:
    """Returns what `Outlines.fitted` takes. Whatever fewer than `min_patients` have is left at 0."""
    truth, height = truth_of(store, outlines), store.images.shape[1]
    total = 0 * outlines.survey(np.zeros(truth.shape[1:], truth.dtype), height)
    patients = np.zeros_like(total[0])
    for own in store.scans.iloc[rows].groupby("patient_id").indices.values():
        found = np.sum([outlines.survey(truth[row], height) for row in rows[own]], axis=0)
        total, patients = total + found, patients + (found[0] > 0)
    return total * (patients >= min_patients)


def spacings(store: Store) -> np.ndarray:
    return store.scans.reindex(columns=SPACING_ROLES).to_numpy(float)


def scales(spacings_um: np.ndarray) -> list[Scale]:
    """Returns each scan's scale. A table has one unit, so a spacing counts only if every scan has it."""
    # A store of an earlier release may hold a spacing in mm.
    known = [is_plausible(role, um).all() for role, um in zip(SPACING_ROLES, spacings_um.T, strict=True)]
    return [Scale(*(float(x) if ok else None for x, ok in zip(um, known, strict=True))) for um in spacings_um]


def draw_rows(outliner: Outliner, store: Store, rows: Rows) -> Iterator[np.ndarray]:
    """Yields the model's outlines of each of these scans."""

    def scale(row: int, spacing_um: np.ndarray) -> ScaledScan:
        try:
            return outliner.scale(store.images[row], (spacing_um[0], spacing_um[1]))
        except InputError as error:
            raise InputError(f"{store.path}: {store.scans['path'][row]!r} {error}") from None

    return (drawn.outlines for drawn in outliner(map(scale, rows, spacings(store)[rows])))


def tally(
    outliner: Outliner, store: Store, rows: Rows, in_pixels: bool, advance: Callable[[], None] = lambda: None
) -> Tally:
    """Outlines these scans, and compares each with the store's own."""
    outlines, spacings_um, tallies = outliner.outlines, spacings(store)[rows], []
    truth, size = truth_of(store, outlines), (store.images.shape[1], store.images.shape[2])
    for row, found, scale in zip(rows, draw_rows(outliner, store, rows), scales(spacings_um), strict=True):
        true = outliner.as_learnt(truth[row])
        tallies.append(outlines.compare(true, found, size, Scale() if in_pixels else scale))
        advance()
    return {name: np.array([one[name] for one in tallies]) for name in tallies[0]}


def _highest_class(masks: Iterable[np.ndarray], ignored: int | None) -> int:
    return max((int(mask.max(where=mask != ignored, initial=0)) for mask in masks), default=0)
