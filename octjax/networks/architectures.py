"""The registry of backbones, by the name of their architecture."""

from dataclasses import fields
from typing import Any

from octjax.common.registry import implementations
from octjax.errors import InputError
from octjax.networks.backbone import Backbone, Network


def architectures() -> dict[str, type[Backbone]]:
    return {name: cls for cls in implementations("octjax.networks", Backbone) for name in cls.layouts}


def build_network(architecture: str, **options: Any) -> Backbone:
    if architecture not in (known := architectures()):
        raise InputError(
            f"Unknown architecture {architecture!r}. Use one of {', '.join(known)}.", "unknown-name"
        )
    return known[architecture](architecture, **options)


def describe_network(network: Network) -> dict[str, Any]:
    """Returns the arguments that build it again, apart from those that choose how it is computed.

    An option that is None is left out, so that adding one changes no older encoder's fingerprint.
    """
    left_out = ("dtype", "remat", "variants", "parent", "name")
    given = {item.name: getattr(network, item.name) for item in fields(network) if item.name not in left_out}
    return {name: value for name, value in given.items() if value is not None or name == "width"}
