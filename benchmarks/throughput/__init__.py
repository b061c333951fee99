"""The parts of `benchmarks/pretrain.py`. They time the octjax of this checkout, installed or not."""

import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(CHECKOUT))

import octjax  # noqa: E402

# Only an installation maps configs/ to `octjax.configs`; this finds it without one.
octjax.__path__.append(str(CHECKOUT))
