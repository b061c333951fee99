"""Tasks, label subsets, probes, and the comparison of encoders on them."""
