"""Keeps Flower and Ray on this machine. By default, both reach for the network as they start."""

import os

CHECKED_RAY = "2.55.1"  # whose start-up code these switches were read from

ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Read on Linux too. Without it, Ray swaps 127.0.0.1 for the address that routes to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USE_TLS": "0",  # whose certificates look that address up too
}
RAY_ARGUMENTS = {
    "address": "local",  # never a cluster that is already running
    "_node_ip_address": "127.0.0.1",
    "include_dashboard": False,
    "resources": {"TPU": 0},  # on finding one, Ray would ask the cloud's metadata server about it
}


def keep_offline() -> None:
    """Call it before Flower or Ray is imported. Ray's own processes inherit the environment."""
    os.environ.update(ENVIRONMENT)
    import ray
    from ray._private.node import Node

    if ray.__version__ != CHECKED_RAY:
        raise RuntimeError(
            f"Only Ray {CHECKED_RAY} is known to stay offline, and this is {ray.__version__}. "
            "Run benchmarks/federating/install-flower."
        )
    # With the dashboard and usage statistics both off, the dashboard's process still starts, and asks three
    # clouds' metadata servers where it is. No setting prevents that, and a simulation does not use it.
    Node.start_api_server = lambda self, **options: None
