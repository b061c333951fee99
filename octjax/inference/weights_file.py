"""Earlier names for what `octjax.inference.files` holds."""

import json
from pathlib import Path
from typing import Any

from octjax.errors import warn
from octjax.inference import files
from octjax.inference.encoder import Encoder

METADATA_KEY, MODEL_METADATA_KEY = files.ENCODER_KEY, files.MODEL_KEY
SEGMENTER_KEY, OUTLINER_KEY = "segmenter", "outliner"
save_encoder, is_saved, mark_finished = files.save_encoder, files.is_saved, files.mark_finished
restore_encoder = files.read_encoder


def encoder_metadata(encoder: Encoder) -> dict[str, str]:
    return {METADATA_KEY: json.dumps(files.describe_encoder(encoder))}


def warn_if_unfinished(path: Path, description: dict[str, Any]) -> None:
    if (step := description.get("step")) != (steps := description.get("steps")):
        warn(f"{path} is from step {step:,} of an unfinished run of {steps:,}.")
