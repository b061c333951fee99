"""Synthetic cohorts, written as ordinary manifests."""

KINDS = ("oct",)
DEFAULT_PATIENTS = 500
DEFAULT_SIZE = (208, 256)
