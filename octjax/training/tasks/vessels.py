"""Earlier names, until their callers are ported."""

from typing import Any

VesselTask: Any = None
