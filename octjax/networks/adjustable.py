"""A backbone whose layout can be changed, for pretrained networks that differ from every named one."""

from typing import Any, Self

import flax.linen as nn

from octjax.networks.backbone import Backbone


class Adjustable(Backbone):
    """`changes` holds pairs of a field of the layout, which is a named tuple, and the value to give it."""

    changes: tuple[tuple[str, Any], ...] | None = None

    @property
    def layout(self) -> Any:
        return self.layouts[self.architecture]._replace(**dict(self.changes or ()))

    @classmethod
    def changed(cls, architecture: str, **settings: Any) -> Self:
        """Returns the architecture with these settings, of which it records only those that differ."""
        stock = cls.layouts[architecture]
        changes = {name: value for name, value in settings.items() if value != getattr(stock, name)}
        width = changes.pop("width", None)
        return cls(architecture, width, changes=tuple(sorted(changes.items())) or None)

    @nn.nowrap
    def with_changes(self, **settings: Any) -> Self:
        changed = self.changed(self.architecture, **dict(self.changes or ()) | settings)
        return self.clone(changes=changed.changes)
