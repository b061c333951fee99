"""Synthetic cohorts, written as ordinary manifests.

The files named `rop_*` simulate vessel maps of preterm infants, and the others OCT scans.
"""
