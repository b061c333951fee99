"""The private step of a ViT: the sum of some patients' gradients, each clipped (Abadi et al., 2016).

A patient's gradient is the ordinary step's, on that patient's scans alone. It takes them as the finished
model will, without random views, so each scan passes the frozen blocks only once in a run.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from threading import Lock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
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
from octjax.training.learner import Learner
from octjax.training.objectives.base import Batch, Weights

logger = logging.getLogger(__name__)
Tree = dict[str, Any]

CPU_PIECE, LARGEST_PIECE = 8, 256  # patients in one call of the compiled function
WORKING_COPIES = 64  # of a scan's tokens, for each block that trains


@dataclass(eq=False)
class Clipping:
    """Gives clipped sums over any of the patients of `rows`, which are rows of `images`."""

    model: Learner
    preprocessing: Preprocessing
    images: UInt8[np.ndarray, "all height width channels"]
    patients: Int[np.ndarray, " all"]
    rows: Int[np.ndarray, " scans"]
    clip_norm: float
    scans_per_patient: int
    piece: int | None = None
    """The patients in one call of the compiled function. By default, it follows from the memory."""
    _kept: Midway | None = None
    _placed: dict[jax.Device, Tree] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)  # Simulated sites call it at once.

    def __post_init__(self) -> None:
        self.rows = np.sort(self.rows)
        most = np.bincount(self.patients[self.rows]).max(initial=1)
        self.scans_per_patient = min(self.scans_per_patient, int(most))  # More would only be padding.

    def __call__(self, weights: Weights, rows: np.ndarray, targets: Float[np.ndarray, "rows n"]) -> Tree:
        """Returns the sum over the patients of `rows`, computed on the device of the weights.

        Each adds their mean gradient divided by `clip_norm`, and scaled down to a norm of 1 if it is longer.
        """
        device = jax.tree.leaves(weights)[0].device
        total = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=device), weights.params)
        with self._lock:
            if device not in self._placed:
                self._prepare(device, weights)
        fixed, size = self._placed[device], self.piece or 1
        places, is_scan = group_by_patient(self.patients[rows], self.scans_per_patient)
        targets = np.where(is_scan[..., None], targets[places], np.nan).astype(np.float32)
        # The sample's size varies, and the pieces' does not, so no patient is dropped and nothing recompiles.
        for start in range(0, len(places), size):
            numbers = np.arange(start, start + size)
            piece = np.minimum(numbers, len(places) - 1)
            tokens = self._tokens(rows[places[piece]], device)
            jax.block_until_ready(total)  # or the pieces' tokens would pile up
            total = self._add(total, weights, fixed, tokens, targets[piece], numbers != piece)
        return total

    def _prepare(self, device: jax.Device, weights: Weights) -> None:
        """At the first call, keeps all scans' tokens if they fit in ⅛ of the memory. Pieces take up to ¼."""
        self._placed[device] = fixed = jax.device_put(self.model.fixed, device)
        if len(self._placed) > 1:
            return
        network = self.model.encoder
        self._blocks = min(map(network.depth, weights.params["encoder"])) - 1
        memory = (device.memory_stats() or {}).get("bytes_limit", cpu.memory_bytes())
        scan = _bytes(jax.eval_shape(self._frozen, fixed, self.images[:1]))
        working = WORKING_COPIES * scan * (network.layout.blocks - self._blocks) * self.scans_per_patient
        fitting = max(memory // (4 * (3 * _bytes(weights.params) + working)), 1)
        most = CPU_PIECE if device.platform == "cpu" else LARGEST_PIECE
        self.piece = self.piece or min(most, 2 ** int(math.log2(fitting)))
        if 8 * scan * len(self.rows) > memory:
            logger.info("The frozen blocks' outputs do not fit in memory, so each round computes them again.")
            return
        size, parts = batch_size(len(self.rows), self.preprocessing.size, DataMesh([device])), []
        with progress("Frozen blocks", len(self.rows)) as advance:
            for start in range(0, len(self.rows), size):
                rows = self.rows[start : start + size]
                parts.append(jax.block_until_ready(self._frozen(fixed, self.images[np.resize(rows, size)])))
                advance(len(rows))
        self._kept = jax.tree.map(lambda *tokens: jnp.concatenate(tokens), *parts) if parts else None

    def _tokens(self, rows: Int[np.ndarray, "patients scans"], device: jax.Device) -> Midway:
        if self._kept is None:
            return self._frozen(self._placed[device], self.images[rows])
        return jax.device_put(_take(self._kept, np.searchsorted(self.rows, rows)), device)

    @cached_property
    def _frozen(self) -> Callable[[Tree, np.ndarray], Midway]:
        network = self.model.encoder

        def frozen(fixed: Tree, scans: UInt8[Array, "*batch height width channels"]) -> Any:
            with full_precision(network.dtype):
                images = jax.vmap(self.preprocessing)(jax.lax.collapse(scans, 0, -3))
                midway = network.apply(fixed, images, self._blocks, method="midway")
            return jax.tree.map(lambda x: x.reshape(*scans.shape[:-3], *x.shape[1:]), midway)

        return jax.jit(frozen, compiler_options=compiler_options(network.variants))

    @cached_property
    def _add(self) -> Callable[..., Tree]:
        from jax_privacy.clipping import clipped_fun  # slow to import

        def gradient(weights: Weights, fixed: Tree, tokens: Any, targets: Array) -> Tree:
            batch = Batch(self.model.rule, {}, {"targets": targets[:, None]}, (tokens,))
            return self.model.starting_from(fixed).gradients(weights, batch)[0]

        clipped_sum = clipped_fun(
            gradient,
            batch_argnums=(2, 3),
            keep_batch_dim=False,
            l2_clip_norm=self.clip_norm,
            rescale_to_unit_norm=True,
            # A CPU is several times as fast while one patient's gradient stays in its cache.
            microbatch_size=1 if jax.default_backend() == "cpu" else None,
        )

        def add(total: Tree, weights: Weights, fixed: Tree, tokens: Any, targets: Array, pad: Array) -> Tree:
            return optax.tree.add(total, clipped_sum(weights, fixed, tokens, targets, is_padding_example=pad))

        return jax.jit(add, donate_argnums=0, compiler_options=compiler_options(self.model.encoder.variants))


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
