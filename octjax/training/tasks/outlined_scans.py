"""Earlier names, until their callers are ported."""

from typing import Any

from octjax.targets.segmentation import Segmentation
from octjax.targets.segmentation.surfaces import scanner_layers

__all__ = ["declared_outlines", "outlined_rows", "scanner_layers", "survey"]


def declared_outlines(spec: Any, store: Any) -> Segmentation:
    target = spec.target(store)
    if len(store):
        target.check(store, f"config.{spec.names_key}")
    return target


def outlined_rows(store: Any, target: Segmentation, split: str) -> Any:
    return target.rows(store, split)


def survey(target: Segmentation, store: Any, rows: Any, min_patients: int) -> Any:
    total, patients = target.survey(store, rows)
    return total * (patients >= min_patients)
