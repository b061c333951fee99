"""The private step of a ViT: the sum of some patients' gradients, each clipped (Abadi et al., 2016).

A patient's gradient is the ordinary step's, on that patient's scans alone. It takes them as the finished
model will, without random views, so each scan passes the frozen blocks only once in a run.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from threading import Lock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from octjax.augment import Preprocessing
from octjax.common.progress import progress
from octjax.inference.embedding import batch_size
from octjax.networks.vit import Midway
from octjax.privacy import randomness
from octjax.runtime import cpu
from octjax.runtime.compiler import full_precision
from octjax.runtime.devices import DataMesh
from octjax.runtime.variants import compiler_options
from octjax.targets.units import Index
from octjax.training.learner import Learner
from octjax.training.objectives.base import Batch, Weights
from octjax.training.objectives.units import UnitSlices

logger = logging.getLogger(__name__)
Tree = dict[str, Any]

CPU_PIECE, LARGEST_PIECE = 8, 256  # a device's patients in one call of the compiled function
WORKING_COPIES = 64  # of a scan's tokens, for each block that trains


@dataclass(eq=False)
class Clipping:
    """Gives clipped sums over any of the patients of `rows`, which are rows of `images`.

    This host's devices share the patients. Each keeps a sum of its own, so that none waits for another.
    """

    model: Learner
    preprocessing: Preprocessing
    images: UInt8[np.ndarray, "all height width channels"]
    patients: Int[np.ndarray, " all"]
    rows: Int[np.ndarray, " scans"]
    clip_norm: float
    scans_per_patient: int
    turns: float
    """The number of sums in which a patient is expected."""
    piece: int | None = None
    """A device's patients in one call of the compiled function. By default, it follows from the memory."""
    units: tuple[Index, Float[np.ndarray, " all"]] | None = None
    """Each scan's unit and position. A patient then gives slices from across one random unit."""
    _fixed: Tree | None = None
    _kept: Midway | None = None
    _lock: Lock = field(default_factory=Lock)  # Simulated sites call it at once, and take turns.

    def __post_init__(self) -> None:
        self.rows, self._mesh = np.sort(self.rows), DataMesh(jax.local_devices())
        most = np.bincount(self.patients[self.rows]).max(initial=1)
        if not self.units:
            self.scans_per_patient = min(self.scans_per_patient, int(most))  # More would only be padding.

    def __call__(self, weights: Weights, rows: np.ndarray, targets: Float[np.ndarray, "rows n"]) -> Tree:
        """Returns the sum over the patients of `rows`.

        Each adds their mean gradient divided by `clip_norm`, and scaled down to a norm of 1 if it is longer.
        """
        places, is_scan, columns = self._choose(rows)
        targets = np.where(is_scan[..., None], targets[places], np.nan).astype(np.float32)
        with self._lock:
            if self._fixed is None:
                self._prepare(weights)
            given = self._mesh.replicate(weights), self._fixed
            totals, devices = self._zeros(given[0].params), len(self._mesh.devices)
            # The sample's size varies and the pieces' does not, so nobody is dropped and nothing recompiles.
            dealt = np.arange(devices * (self.piece or 1)).reshape(-1, devices).T.ravel()
            for start in range(0, len(places), len(dealt)):
                piece = np.minimum(start + dealt, len(places) - 1)
                truth = targets[piece], {name: column[piece] for name, column in columns.items()}
                patients = self._tokens(rows[places[piece]]), truth, piece != start + dealt
                jax.block_until_ready(totals)  # or the pieces' tokens would pile up
                totals = self._add(totals, *jax.device_put(patients, self._mesh.split), *given)
        return jax.tree.map(lambda x: x.sum(axis=0) if devices > 1 else x[0], jax.device_get(totals))

    def _choose(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """Returns what `group_by_patient` does, and any columns of those scans that the loss reads."""
        if not self.units:
            return *group_by_patient(self.patients[rows], self.scans_per_patient), {}
        units, positions = (x[rows] for x in self.units)
        slices = UnitSlices(np.unique(units, return_inverse=True)[1], positions)
        chosen = group_by_patient(self.patients[rows[slices.first]], 1)[0][:, 0]
        places = slices.across(chosen, self.scans_per_patient, randomness.uniform(len(chosen)))
        return places, np.ones(places.shape, bool), {"position": positions[places]}

    def _prepare(self, weights: Weights) -> None:
        """Keeps all scans' tokens if that saves work and they fit in ⅛ of memory. Pieces take up to ¼."""
        network, device = self.model.encoder, self._mesh.devices[0]
        self._fixed = self._mesh.replicate(self.model.fixed)
        self._blocks = min(map(network.depth, weights.params["encoder"])) - 1
        memory = (device.memory_stats() or {}).get("bytes_limit", cpu.memory_bytes())
        size = batch_size(len(self.rows), self.preprocessing.size, self._mesh)
        batch = jax.ShapeDtypeStruct((size, *self.images.shape[1:]), np.uint8)
        scan = _bytes(jax.eval_shape(self._frozen, self._fixed, batch)) // size
        working = WORKING_COPIES * scan * (network.layout.blocks - self._blocks) * self.scans_per_patient
        fitting = max(memory // (4 * (3 * _bytes(weights.params) + working)), 1)
        most = CPU_PIECE if device.platform == "cpu" else LARGEST_PIECE
        self.piece = self.piece or min(most, 2 ** int(math.log2(fitting)))
        if self.turns * self.scans_per_patient * len(set(self.patients[self.rows])) <= len(self.rows):
            return
        if 8 * scan * len(self.rows) > memory:
            logger.info("The frozen blocks' outputs do not fit in memory, so each round computes them again.")
            return
        parts = []
        with progress("Frozen blocks", len(self.rows)) as advance:
            for start in range(0, len(self.rows), size):
                rows = self.rows[start : start + size]
                tokens = self._frozen(self._fixed, self.images[np.resize(rows, size)])
                parts.append(jax.block_until_ready(jax.device_put(tokens, device)))
                advance(len(rows))
        self._kept = jax.tree.map(lambda *tokens: jnp.concatenate(tokens), *parts)

    def _tokens(self, rows: Int[np.ndarray, "patients scans"]) -> Midway:
        if self._kept is None:
            return self._frozen(self._fixed, self.images[rows])
        return _take(self._kept, np.searchsorted(self.rows, rows))

    @cached_property
    def _frozen(self) -> Callable[..., Midway]:
        network = self.model.encoder

        def frozen(fixed: Tree, scans: UInt8[Array, "*batch height width channels"]) -> Any:
            with full_precision(network.dtype):
                images = jax.vmap(self.preprocessing)(jax.lax.collapse(scans, 0, -3))
                midway = network.apply(fixed, images, self._blocks, method="midway")
            return jax.tree.map(lambda x: x.reshape(*scans.shape[:-3], *x.shape[1:]), midway)

        return self._on_each_device(frozen, split=(False, True))

    @cached_property
    def _zeros(self) -> Callable[[Tree], Tree]:
        return self._on_each_device(partial(jax.tree.map, lambda x: jnp.zeros_like(x)[None]), split=(False,))

    @cached_property
    def _add(self) -> Callable[..., Tree]:
        from jax_privacy.clipping import clipped_fun  # slow to import

        network = self.model.encoder  # cuDNN's attention cannot be mapped over patients.
        model = replace(self.model, encoder=network.clone(variants=network.variants - {"fused_attention"}))

        def gradient(tokens: Any, truth: Any, weights: Weights, fixed: Tree) -> Tree:
            targets, columns = truth
            batch = Batch(model.rule, columns, {"targets": targets[:, None]}, (tokens,))
            return model.starting_from(fixed).gradients(weights, batch)[0]

        clipped_sum = clipped_fun(
            gradient,
            batch_argnums=(0, 1),
            keep_batch_dim=False,
            l2_clip_norm=self.clip_norm,
            rescale_to_unit_norm=True,
            # A CPU is faster while one patient's gradient stays in its cache.
            microbatch_size=1 if jax.default_backend() == "cpu" else None,
        )

        def add(total: Tree, tokens: Any, truth: Any, padding: Array, *given: Any) -> Tree:
            added = clipped_sum(tokens, truth, *given, is_padding_example=padding)
            return jax.tree.map(lambda x, y: x + y[None], total, added)

        return self._on_each_device(add, split=(True, True, True, True, False, False), donate_argnums=0)

    def _on_each_device(self, function: Callable[..., Any], split: tuple[bool, ...], **options: Any) -> Any:
        """Compiles a function of each device's share of the arguments that are `split`, and of the others."""
        mesh, shared = self._mesh.split.mesh, self._mesh.split.spec
        specs = tuple(shared if one else jax.P() for one in split)
        each = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=shared, check_vma=False)
        return jax.jit(each, compiler_options=compiler_options(self.model.encoder.variants), **options)


def group_by_patient(
    patients: Int[np.ndarray, " scans"], most: int
) -> tuple[Int[np.ndarray, "patients most"], Bool[np.ndarray, "patients most"]]:
    """Returns the places of up to `most` random scans of each patient, and which of them are not padding.

    The padding is the patient's own scan, so that nothing of one patient can reach another's gradient.
    """
    order = np.lexsort((randomness.uniform(len(patients)), patients))
    _, first, counts = np.unique(patients[order], return_index=True, return_counts=True)
    is_scan = np.arange(most)[None] < counts[:, None]
    return order[first[:, None] + is_scan * np.arange(most)[None]], is_scan


@jax.jit
def _take(tokens: Midway, places: Array) -> Midway:
    return jax.tree.map(lambda x: x[places], tokens)


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
