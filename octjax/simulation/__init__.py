"""Synthetic cohorts, written as ordinary manifests.

The files named `rop_*` simulate vessel maps of preterm infants, and the others OCT scans.
"""

KINDS = ("oct", "rop")
DEFAULT_PATIENTS = {"oct": 500, "rop": 867}
SCENARIOS = ("clinic", "trial")  # of the OCT scans
TRIAL_PATIENTS = 1_200
DEFAULT_SIZE = {"oct": (208, 256), "rop": (240, 320)}
