"""Layer surfaces, predicted over the scan's central columns (Holland et al.). They move with the image."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from octjax.augment import Draw
from octjax.common.drawing import as_json_list, inline_png
from octjax.errors import InputError
from octjax.storage.store import Store
from octjax.storage.volumes import is_plausible
from octjax.targets.base import Fit, Outputs, Predictions, Targets
from octjax.targets.labels.regression import Measured

EXAMPLES = 3


class Layers(Measured):
    kind = "layers"

    def annotations(self, store: Store) -> Float[np.ndarray, "scans surfaces width"]:
        if store.layers is None:
            raise InputError(
                f"{store.path} holds no layers. Give the manifest a column `layers_path`.", "no-surfaces"
            )
        return np.asarray(store.layers[:])  # Indexing checks the rows.

    def read(self, store: Store) -> tuple[Targets, dict[str, int]]:
        targets = self._central(self.annotations(store)).reshape(len(store), -1)
        return targets, {"no label": int(np.isnan(targets).all(axis=1).sum())}

    def in_view(self, draw: Draw, annotation: Array, height: int) -> Float[Array, " columns"]:
        return self._central(move_surfaces(draw, annotation, height)).ravel()

    def unit(self, store: Store) -> tuple[str, float]:
        axial_um = store.spacing_um[0] if store.spacing_um else np.nan
        # A store of an earlier release may hold a spacing in mm.
        return ("µm", axial_um) if is_plausible("spacing_y_um", axial_um) else ("pixels", 1.0)

    def geometry(self, size: tuple[int, ...], surfaces: int) -> str:
        return f"{surfaces} surfaces on scans of {size[0]}×{size[1]}"

    def columns(self, outputs: Outputs, fit: Fit) -> dict[str, np.ndarray]:
        width = outputs.shape[1] // fit.surfaces
        margin = (fit.size[1] - width) // 2
        return {f"surface {n // width} column {margin + n % width}": rows for n, rows in enumerate(outputs.T)}

    def prediction_columns(self, predictions: Predictions, store: Store) -> dict[str, Any]:
        """A scan has thousands of points, so it gets their number and their mean absolute error."""
        known = ~np.isnan(predictions.targets)
        errors = abs(predictions.outputs - predictions.targets).mean(axis=1, where=known)
        return {"error": errors * self.unit(store)[1], "points": known.sum(axis=1)}

    def examples(self, predictions: Predictions, store: Store, encoder: str) -> dict[tuple[str, ...], Any]:
        """A few test scans with their surfaces. They are evenly spaced, and so not chosen for success."""
        chosen = predictions.take(np.unique(np.linspace(0, len(predictions.rows) - 1, EXAMPLES).astype(int)))
        shape = len(chosen.rows), store.surfaces, -1
        return {
            ("images",): [inline_png(image) for image in store.images[chosen.rows]],
            ("truth",): as_json_list(chosen.targets.reshape(shape), 1),
            ("predicted", encoder): as_json_list(chosen.outputs.reshape(shape), 1),
        }

    def _central(self, surfaces: Any) -> Any:
        margin = round(surfaces.shape[-1] * (1 - self.task.width_share) / 2)
        return surfaces[..., margin : surfaces.shape[-1] - margin]


def move_surfaces(
    draw: Draw, surfaces: Float[Array, "surfaces width"], height: int
) -> Float[Array, "surfaces width"]:
    """Returns where surfaces lie after the draw's turn and shift; NaN in the columns that they have left."""
    columns = jnp.arange(surfaces.shape[1], dtype=float)
    middle_y, middle_x = (height - 1) / 2, (len(columns) - 1) / 2
    cos, sin = jnp.cos(jnp.deg2rad(draw.degrees)), jnp.sin(jnp.deg2rad(draw.degrees))

    def move(rows: Array) -> Array:
        known = ~jnp.isnan(rows)
        # An unknown point still needs a column, or the interpolation would lose its order.
        y, x = jnp.where(known, rows, jnp.nanmean(rows)) - middle_y, columns - middle_x
        new_rows = jnp.where(known, cos * y - sin * x + middle_y + draw.shift[0], jnp.nan)
        return jnp.interp(columns, sin * y + cos * x + middle_x + draw.shift[1], new_rows, jnp.nan, jnp.nan)

    return jax.vmap(move)(surfaces)
