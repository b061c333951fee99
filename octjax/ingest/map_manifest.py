"""Earlier names, until their callers are ported."""

FRACTION = "vessel_fraction"
