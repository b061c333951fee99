"""Gives today's form to what earlier releases kept of a consortium's job, in the kits' folders `jobs/`."""

import gzip
import json
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from octjax.storage.migrations.run import upgrade_task, vessels_as_segmentation
from octjax.storage.task import FOLLOW_UP_KEYS, Task

AGREEMENT_FORMAT = 2
_IMPLIED = {"ghost_batch_size": None, "readout.viewed": 1.0, "readout.largest_size": None}
_IMPLIED |= {"federation.secure_aggregation": None}
_IMPLIED |= dict.fromkeys(["federation.min_patients", *(f"task.{key}" for key in FOLLOW_UP_KEYS)])
"""The keys that configs have gained since jobs were first stored, each with what its absence meant."""


def keys_of_format_1(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a config's keys and values as the first jobs had them, so that a stored job keeps its name."""
    vessels = (
        flatten_dict(vessels_as_segmentation({"optimizer": {}}), sep=".") if config.get("vessels") else {}
    )
    implied = (_IMPLIED | vessels).items()
    keys = {key: value for key, value in flatten_dict(config, sep=".").items() if (key, value) not in implied}
    return keys | {"method": "unet"} if vessels else keys


def digests_of_format_1(record: dict[str, Any]) -> dict[str, str]:
    """Returns the digests of a site's labels under their first names, so that its stored digest holds."""
    renamed = {"outlines_digest": "masks_digest"} if record.get("vessels") else {}
    return {renamed.get(key, key): value for key, value in record.items() if key.endswith("s_digest")}


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    return vessels_as_segmentation(config) if config.get("method") == "unet" else config


def upgrade_agreement(stored: Any) -> dict[str, Any]:
    """Format 1 had no number, its terms as JSON, and what was fitted to the sites' sums in their place."""
    if "format_version" in stored:
        return stored
    old, sites = json.loads(stored["terms"]), {}
    terms = {key: old[key] for key in ("size", "channels", "surfaces", "simulated")}
    terms |= {"preparation": json.loads(old["preparation"]), "sums": np.array(old.get("survey", [[1.0]]))}
    numbered = [f"surface {number + 1}" for number in range(old["surfaces"])]
    terms["names"] = old["scanner_layers"].split(",") if old.get("scanner_layers") else numbered
    for name, plan in stored["plans"].items():
        sizes = {key: size for key, size in plan["description"]["fields"].items() if key != "name"}
        batch = {path: (dtype, shape) for path, (dtype, *shape) in plan["batch"].items()}
        if "masks" in batch:  # as a vessel U-Net called them
            batch["targets"] = batch.pop("masks")
        sites[name] = sizes | {"batch": batch, "gaps_days": plan["gaps"]}
        sites[name] |= {key: plan[key] for key in ("train_patients", "validates")}
    if "task" in old:
        mean, scale = old.get("scaler", ([0] * plan["targets"], 1))
        moments = np.array([np.ones(len(mean)), mean, np.square(mean) + scale**2])
        terms |= {"label": Task(**upgrade_task(old["task"])), "sums": moments}
    return {"terms": terms, "sites": sites}


def read_site_state(path: Path) -> bytes:
    """Returns a site's state between two rounds, which was at first written without gzip."""
    return gzip.decompress(content) if (content := path.read_bytes()).startswith(b"\x1f\x8b") else content
