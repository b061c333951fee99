"""The parts of `benchmarks/federated.py`."""

import throughput  # noqa: F401  (it finds this checkout's octjax)
