"""The parts of `benchmarks/accelerator.py` and `benchmarks/h100_estimate.py`."""
