"""Many probes in one compiled loop, each with its own rows, schedule and early stopping.

Nothing passes between probes, so each ends as it would alone. What they share is the loop, and one matrix
product that validates them all. A probe has a head for each penalty, and the heads share its batches.
Several devices each take some of the probes. With `Bags`, a row is a unit, and a head also learns how to
attend to its slices.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from octjax.inference.labels import Probe
from octjax.inference.pooling import Mask, Positions, attend, initial_attention, rescaled
from octjax.runtime.compiler import full_precision
from octjax.runtime.devices import DataMesh
from octjax.targets.base import Loss, Target, summed_loss
from octjax.training.config.evaluation_spec import Settings
from octjax.training.optimizer import schedule
from octjax.training.tasks.selection import Best

STEPS_PER_CALL = 200  # Between calls, Ctrl-C gets its turn.
CPU_ROWS = 128  # of a batch at a time, so that they stay in the cache and a probe of few labels costs little
CPU_UNITS = 16
ATTENTION_RATE, POSITION_PENALTY = 0.1, 0.01
"""The share of the learning rate at which attention moves, and the L2 penalty on its terms of position."""
_ADAM = optax.scale_by_adam()


@dataclass(frozen=True, eq=False)
class Problem:
    """What one probe is to learn."""

    targets: Float[np.ndarray, "views scans columns"]
    """NaN is unknown. One view may serve for all."""
    target: Target
    train: Int[np.ndarray, " rows"]
    """In the order in which batches are cut from them."""
    validation: Int[np.ndarray, " rows"]
    lean: int = 1
    """With −1, any attention starts from the opposite of `initial_attention`."""


class Bags(NamedTuple):
    """The scans of each unit, padded to one number. A problem's rows and targets are then those of units."""

    rows: Int[np.ndarray, "units slices"]
    positions: Positions
    mask: Mask


@dataclass(frozen=True, eq=False)
class Attending(Probe):
    """A probe of single slices, with the attention that it was fitted with."""

    attention: Float[np.ndarray, "terms outputs"] | None = None


class _Layer(NamedTuple):
    weights: Float[Array, "probes *heads outputs features"]
    bias: Float[Array, "probes *heads outputs"]
    attention: Float[Array, "probes *heads terms outputs"] | None = None


class _Plan(NamedTuple):
    """What each probe learns from. It never changes."""

    task: Int[Array, " probes"]
    rows: Int[Array, "probes longest"]
    size: Int[Array, " probes"]
    steps_per_epoch: Int[Array, " probes"]
    steps: Int[Array, " probes"]
    span: Float[Array, "probes 2"]
    validates: Bool[Array, "probes validation"]


class _Data(NamedTuple):
    features: Float[Array, "views scans features"]
    targets: Float[Array, "tasks views scans outputs"]
    validation: Int[Array, " validation"]
    bags: Bags | None


class _State(NamedTuple):
    step: Array
    layer: _Layer
    optimizer: optax.OptState
    best_layer: _Layer
    best: Best
    last_step: Int[Array, " probes"]  # lowered when a probe stops early


def train_probes(
    features: Float[Array, "views scans features"],
    problems: Sequence[Problem],
    settings: Settings,
    batch_size: int,
    mesh: DataMesh | None = None,
    bags: Bags | None = None,
) -> list[Probe]:
    """Fits problems whose targets have one shape and one loss, by default on one device."""
    mesh = mesh or DataMesh(jax.local_devices()[:1])
    # Neighbours cost alike, so they are dealt out in turn. Spare places hold copies, which never start.
    count, devices = len(problems), len(mesh.devices)
    dealt = np.arange(count + -count % devices).reshape(-1, devices).T.ravel()
    problems = [problems[number % count] for number in dealt.tolist()]
    loss, continuous = problems[0].target.loss, problems[0].target.continuous
    tasks = {id(problem.targets): problem.targets for problem in problems}
    validation = np.unique(np.concatenate([problem.validation for problem in problems]))
    validated, validation = len(validation), np.resize(validation, _rounded_up(len(validation)))
    size = np.array([len(problem.train) for problem in problems])
    per_epoch = -(-size // batch_size)
    spans = [_span(problem) if continuous else (0.0, 1.0) for problem in problems]
    fields = (
        np.array([list(tasks).index(id(problem.targets)) for problem in problems]),
        np.stack([np.resize(problem.train, _rounded_up(size.max())) for problem in problems]),
        size,
        per_epoch,
        np.full_like(size, settings.steps) if settings.steps else per_epoch * settings.epochs,
        np.array(spans, np.float32),
        np.stack([np.isin(validation, one.validation) for one in problems])
        & (np.arange(len(validation)) < validated),
    )
    plan = _Plan(*jax.device_put(fields, mesh.split))
    data = _Data(*jax.device_put((features, np.stack(list(tasks.values())), validation, bags), mesh.whole))

    weight = settings.positive_weight
    bias = np.stack([one.target.initial_bias(one.targets[0, one.train], weight) for one in problems])
    attention = bags and np.stack(
        [one.lean * initial_attention(bias.shape[1], one.target) for one in problems]
    )
    best = _Layer(np.zeros((*bias.shape, features.shape[2]), np.float32), bias, attention)  # type: ignore
    layer = jax.tree.map(lambda array: np.repeat(array[:, None], len(settings.penalties), axis=1), best)
    zero, zeros = np.int32(0), jax.tree.map(np.zeros_like, layer)
    unbeaten = Best(np.full(len(size), -np.inf, np.float32), np.zeros_like(size))
    optimizer = optax.ScaleByAdamState(zero, zeros, zeros)
    state = _State(zero, layer, optimizer, best, unbeaten, np.where(dealt < count, plan.steps, 0))  # type: ignore
    state = jax.device_put(state, jax.tree.map(lambda x: mesh.split if x.ndim else mesh.whole, state))
    while (step := int(state.step)) < (last := int(np.asarray(state.last_step).max())):
        pause = np.int32(min(step + STEPS_PER_CALL, last))
        with full_precision():
            state = _run(state, plan, data, pause, settings, loss, continuous, batch_size, mesh.split.mesh)
    (weights, bias, learnt), steps = jax.device_get((state.best_layer, state.last_step))

    def probe(n: int) -> Probe:
        span = spans[n] if continuous else None
        fields = weights[n].T.astype(float), bias[n].astype(float), span, int(steps[n])
        if learnt is None:
            return Probe(*fields)
        return Attending(*fields, rescaled(learnt[n], (span and (span[1] - span[0]) / 2) or 1.0))

    return [probe(n) for n in np.argsort(dealt)[:count]]


def _rounded_up(rows: int) -> int:
    """Adds under an eighth, so that folds and cohorts of about one size share a compilation."""
    step = 2 ** max(int(rows).bit_length() - 4, 0)
    return -(-rows // step) * step


def _span(problem: Problem) -> tuple[float, float]:
    targets = problem.targets[0, problem.train]
    return float(np.nanmin(targets)), float(np.nanmax(targets))


@partial(jax.jit, static_argnames=("settings", "loss", "continuous", "batch_size", "mesh"))
def _run(
    state: _State,
    plan: _Plan,
    data: _Data,
    pause: Array,
    settings: Settings,
    loss: Loss,
    continuous: bool,
    batch_size: int,
    mesh: jax.sharding.Mesh,
) -> _State:
    """Takes all probes to the step `pause`. Each device has a loop of its own, so none waits for another."""
    split, whole = jax.P(mesh.axis_names), jax.P()
    of_state = jax.tree.map(lambda x: split if x.ndim else whole, state)
    loop = partial(_loop, settings=settings, loss=loss, continuous=continuous, batch_size=batch_size)
    specs = of_state, split, whole, whole
    return jax.shard_map(loop, mesh=mesh, in_specs=specs, out_specs=of_state, check_vma=False)(
        state, plan, data, pause
    )


def _loop(
    state: _State,
    plan: _Plan,
    data: _Data,
    pause: Array,
    settings: Settings,
    loss: Loss,
    continuous: bool,
    batch_size: int,
) -> _State:
    on_cpu = jax.default_backend() == "cpu"
    at_once = min(CPU_UNITS if data.bags else CPU_ROWS, batch_size) if on_cpu else batch_size

    def read(view: Array | int, rows: Array) -> tuple[Array, Bags | None]:
        """Returns the features of these scans or, one after another, of these units' slices."""
        if not (bags := jax.tree.map(lambda x: x[rows], data.bags)):
            return data.features[view, rows], None
        return data.features[jnp.reshape(view, (-1, 1)), bags.rows].reshape(bags.rows.size, -1), bags

    validation_features, validation_bags = read(0, data.validation)
    validation_targets = data.targets[:, 0, data.validation]

    def losses(
        logits: Array, targets: Array, counted: Array, span: Array, attention: Any, bags: Bags | None
    ) -> tuple[Array, Array]:
        """Returns each head's summed loss and number of terms, from logits shaped heads × outputs × scans."""
        targets = jnp.where(counted[:, None], targets, jnp.nan)
        if continuous:  # measurements are learnt through a tanh, stretched over their range
            logits = jnp.tanh(logits)
            targets = (2 * targets - span.sum()) / jnp.maximum(span[1] - span[0], 1e-30)
        if bags:
            logits = jax.vmap(_attended, (0, 0, None))(logits, attention, bags)
        return jax.vmap(lambda head: summed_loss(loss, head.T, targets, settings.positive_weight))(logits)

    def gradient(step: Array, probe: tuple[_Layer, _Plan, Array]) -> _Layer:
        """Returns the gradient of each head's mean loss, plus its penalty × ‖weights‖² / 2."""
        layer, one, last_step = probe
        filled = jnp.minimum(one.size, batch_size)

        def add_part(part: Array | int, sums: tuple[_Layer, Array]) -> tuple[_Layer, Array]:
            slot = part * at_once + jnp.arange(at_once)
            position = (step * filled + slot) % one.size
            augmented, rows = len(data.features) - 1, one.rows[position]
            view = 1 + (position + step // one.steps_per_epoch) % augmented if augmented else 0
            (x, bags), y = read(view, rows), data.targets[one.task, view % data.targets.shape[1], rows]

            def total(layer: _Layer) -> tuple[Array, Array]:
                logits = jnp.einsum("hkd,bd->hkb", layer.weights, x) + layer.bias[..., None]
                by_head, terms = losses(logits, y, slot < filled, one.span, layer.attention, bags)
                return by_head.sum(), terms[0]

            return optax.tree.add(sums, jax.grad(total, has_aux=True)(layer))

        nothing = optax.tree.zeros_like(layer), jnp.zeros((), int)
        parts = jnp.where(step < last_step, -(-filled // at_once), 0)
        summed, terms = jax.lax.fori_loop(0, parts, add_part, nothing) if on_cpu else add_part(0, nothing)
        weights, bias, attention = jax.tree.map(lambda array: array / jnp.maximum(terms, 1), summed)
        if layer.attention is not None:
            attention += POSITION_PENALTY * layer.attention.at[:, 0].set(0)
        return _Layer(weights + jnp.array(settings.penalties)[:, None, None] * layer.weights, bias, attention)

    def validate(state: _State, due: Array) -> _State:
        logits = jnp.einsum("phkd,vd->phkv", state.layer.weights, validation_features)
        logits, targets = logits + state.layer.bias[..., None], validation_targets[plan.task]
        of_probes = logits, targets, plan.validates, plan.span, state.layer.attention
        summed, terms = jax.vmap(partial(losses, bags=validation_bags))(*of_probes)
        by_head = summed / jnp.maximum(terms, 1)
        score = -by_head.min(axis=1)
        gained = due & state.best.beaten_by(score, state.step, later_wins_ties=False)
        winner = jax.tree.map(lambda array: array[jnp.arange(len(due)), by_head.argmin(axis=1)], state.layer)
        best = optax.tree.where(gained, Best(score, state.step), state.best)
        stops = due & best.out_of_patience(state.step, settings.patience)
        return state._replace(
            best_layer=jax.vmap(optax.tree.where)(gained, winner, state.best_layer),
            best=best,
            last_step=jnp.where(stops, state.step, state.last_step),
        )

    def advance(state: _State) -> _State:
        # One probe at a time keeps its batch in a CPU's cache; an accelerator wants them all at once.
        probes, together = (state.layer, plan, state.last_step), None if on_cpu else len(plan.size)
        gradients = jax.lax.map(partial(gradient, state.step), probes, batch_size=together)
        direction, optimizer = _ADAM.update(gradients, state.optimizer)
        rate = settings.learning_rate * schedule(state.step, plan.steps, settings.warmup, settings.cosine)
        (weights, bias, attention), rate = state.layer, rate[:, None, None]
        scale = weights.shape[-1] ** -0.5 if settings.standardise else 1.0
        layer = _Layer(
            weights - scale * rate[..., None] * (direction.weights + settings.weight_decay * weights),
            bias - rate * (direction.bias + settings.weight_decay * bias),
            None if attention is None else attention - ATTENTION_RATE * rate[..., None] * direction.attention,
        )
        state = state._replace(step=state.step + 1, layer=layer, optimizer=optimizer)
        due = _due(state.step, plan, settings) & (state.step <= state.last_step)
        return jax.lax.cond(due.any(), validate, lambda state, due: state, state, due)

    return jax.lax.while_loop(lambda now: now.step < pause, advance, state)


def _attended(
    logits: Float[Array, "outputs scans"], attention: Array, bags: Bags
) -> Float[Array, "outputs units"]:
    scores: Any = logits.T.reshape(*bags.mask.shape, -1)
    return jnp.sum(attend(attention, scores, bags.positions, bags.mask) * scores, axis=1).T


def _due(step: Array, plan: _Plan, settings: Settings) -> Bool[Array, " probes"]:
    every = jnp.asarray(settings.validate_every or plan.steps)
    for start, epochs in settings.validate_epochs:
        every = jnp.where(step >= start, epochs * plan.steps_per_epoch, every)
    return (step % every == 0) | (step == plan.steps)
