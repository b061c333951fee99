"""Translates a traced JAX function into ONNX, for the few primitives that octjax's models use.

All that follows from constants alone is computed here, and never reaches the graph. jax2onnx is not used, as
it has failed on newer JAX, and has silently dropped a pool's padding.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from octjax.errors import InputError

OPSET, IR_VERSION = 18, 8
Value = str | np.ndarray
"""The name of a tensor in the graph, or a constant."""

_ALIKE = {
    **{
        name: name.title() for name in ("add", "sub", "mul", "div", "max", "min", "neg", "abs", "pow", "sqrt")
    },
    **{
        name: name.title() for name in ("exp", "log", "tanh", "erf", "sin", "cos", "and", "or", "not", "sign")
    },
    **{
        "logistic": "Sigmoid",
        "floor": "Floor",
        "round": "Round",
        "eq": "Equal",
        "lt": "Less",
        "gt": "Greater",
    },
    **{"le": "LessOrEqual", "ge": "GreaterOrEqual"},
}
_UNCHANGED = ("stop_gradient", "copy", "sharding_constraint", "optimization_barrier", "name")
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}


@dataclass
class Graph:
    """Collects nodes. The graphs of loops share their parent's constants and its count of names."""

    nodes: list[NodeProto] = field(default_factory=list)
    constants: dict[int, tuple[np.ndarray, TensorProto]] = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=count)

    def fresh(self) -> str:
        return f"x{next(self.numbers)}"

    def name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        if id(value) not in self.constants:
            self.constants[id(value)] = value, numpy_helper.from_array(np.asarray(value), self.fresh())
        return self.constants[id(value)][1].name

    def many(self, operator: str, inputs: Sequence[Value], outputs: int, **attributes: Any) -> list[str]:
        names = [self.fresh() for _ in range(outputs)]
        self.nodes.append(helper.make_node(operator, list(map(self.name, inputs)), names, **attributes))
        return names

    def __call__(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        return self.many(operator, inputs, 1, **attributes)[0]

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self("Reshape", x, integers(shape)) if isinstance(x, str) else x.reshape(shape)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        return self("Transpose", x, perm=list(order)) if isinstance(x, str) else x.transpose(order)

    def cast(self, x: Value, dtype: Any) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def finish(self, inputs: Sequence[ValueInfoProto], outputs: Sequence[tuple[Value, Any]]) -> GraphProto:
        """Takes each output with its description."""
        self.nodes += [helper.make_node("Identity", [self.name(x)], [about.name]) for x, about in outputs]
        return helper.make_graph(self.nodes, self.fresh(), inputs, [about for _, about in outputs])

    def call(self, traced: ClosedJaxpr, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(traced, "jaxpr", traced)
        constants = map(np.asarray, getattr(traced, "consts", ()))
        known: dict[Any, Value] = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True)
        )

        def read(x: Any) -> Value:
            form: Any = x.aval
            return np.asarray(x.val, form.dtype) if isinstance(x, Literal) else known[x]

        for step in jaxpr.eqns:
            found = self._step(step, list(map(read, step.invars)))
            known |= zip(step.outvars, found if step.primitive.multiple_results else [found], strict=True)
        return list(map(read, jaxpr.outvars))

    def loop(
        self,
        body: Any,
        fixed: Sequence[Value],
        carried: int,
        inputs: Sequence[Value],
        reverse: bool = False,
    ) -> list[str]:
        """Does what `jax.lax.scan` does, for any number of rows."""
        inner, results = replace(self, nodes=[]), len(body.out_avals)
        given = [describe(self.fresh(), x.dtype, x.shape) for x in body.in_avals[len(fixed) :]]
        found = inner.call(body, [*fixed, *(x.name for x in given)])
        described = [describe(self.fresh(), x.dtype, x.shape) for x in body.out_avals]
        graph, rows = inner.finish(given, list(zip(found, described, strict=True))), len(inputs) - carried
        ways = {"scan_input_directions": [int(reverse)] * rows}
        ways["scan_output_directions"] = [int(reverse)] * (results - carried)
        return self.many("Scan", inputs, results, body=graph, num_scan_inputs=rows, **ways)

    def _step(self, step: Any, inputs: list[Value]) -> Any:
        name, options = step.primitive.name, step.params
        if name in _CALLS:
            return self.call(options.get("jaxpr") or options["call_jaxpr"], inputs)
        if name in _UNCHANGED:
            return inputs if step.primitive.multiple_results else inputs[0]
        if not step.primitive.multiple_results and 0 in _shape(step):  # In ONNX, a 0 may mean a copy.
            return np.zeros(_shape(step), step.outvars[0].aval.dtype)
        if not any(isinstance(x, str) for x in inputs):
            return jax.tree.map(np.asarray, step.primitive.bind(*inputs, **options))
        if name in _ALIKE:
            return self(_ALIKE[name], *inputs)
        if name in _REDUCTIONS:
            return self(
                _REDUCTIONS[name], inputs[0], integers(options["axes"]), keepdims=0, noop_with_empty_axes=1
            )
        if name not in _RULES:
            raise InputError(f"The model uses JAX's {name}, which cannot be written in ONNX.", "no-onnx")
        return _RULES[name](self, step, *inputs, **options)


def describe(name: str, dtype: Any, shape: Sequence[int | str]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def integers(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


def _shape(step: Any, number: int | None = None) -> tuple[int, ...]:
    """Returns the shape of a step's result, or of one of its inputs."""
    return (step.outvars[0] if number is None else step.invars[number]).aval.shape


def _number(step: Any, value: float) -> np.ndarray:
    return np.array(value, step.invars[0].aval.dtype)


def _broadcast(g: Graph, step: Any, x: Value, *, broadcast_dimensions: Sequence[int], **_: Any) -> Value:
    lengths = dict(zip(broadcast_dimensions, _shape(step, 0), strict=True))
    x = g.reshape(x, shape := tuple(lengths.get(axis, 1) for axis in range(len(_shape(step)))))
    return x if shape == _shape(step) else g("Expand", x, integers(_shape(step)))


def _product(g: Graph, step: Any, x: Value, y: Value, *, dimension_numbers: Any, **_: Any) -> Value:
    def as_matrices(value: Value, number: int) -> Value:
        shape, (summed, batch) = _shape(step, number), (axes[number] for axes in dimension_numbers)
        free = [axis for axis in range(len(shape)) if axis not in (*summed, *batch)]
        groups = [batch] * bool(batch) + ([summed, free] if number else [free, summed])
        value = g.transpose(value, [axis for group in groups for axis in group])
        return g.reshape(value, [math.prod(shape[axis] for axis in group) for group in groups])

    return g.reshape(g("MatMul", as_matrices(x, 0), as_matrices(y, 1)), _shape(step))


def _convolution(g: Graph, step: Any, x: Value, kernel: Value, **options: Any) -> Value:
    layouts = options["dimension_numbers"]
    how = {"strides": options["window_strides"], "dilations": options["rhs_dilation"]}
    how |= {"group": options["feature_group_count"], "pads": np.ravel(options["padding"], "F").tolist()}
    found = g("Conv", g.transpose(x, layouts.lhs_spec), g.transpose(kernel, layouts.rhs_spec), **how)
    return g.transpose(found, np.argsort(layouts.out_spec).tolist())


def _pool(
    g: Graph, step: Any, x: Value, *, window_dimensions: Any, window_strides: Any, padding: Any, **_: Any
) -> Value:
    """Takes batch × height × width × channels."""
    how = {"kernel_shape": window_dimensions[1:3], "strides": window_strides[1:3]}
    how["pads"], x = np.ravel(padding[1:3], "F").tolist(), g.transpose(x, (0, 3, 1, 2))
    if step.primitive.name == "reduce_window_max":
        return g.transpose(g("MaxPool", x, **how), (0, 2, 3, 1))
    means = g.transpose(g("AveragePool", x, count_include_pad=1, **how), (0, 2, 3, 1))
    return g("Mul", means, _number(step, math.prod(window_dimensions)))


def _slice(g: Graph, step: Any, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any) -> Value:
    axes = range(len(start_indices))
    return g("Slice", x, *map(integers, (start_indices, limit_indices, axes, strides or [1] * len(axes))))


def _reverse(g: Graph, step: Any, x: Value, *, dimensions: Sequence[int]) -> Value:
    last, first = (np.full(len(dimensions), place) for place in (-1, np.iinfo(np.int64).min))
    return g("Slice", x, last, first, integers(dimensions), last)


def _moved(g: Graph, step: Any, x: Value, *places: Value, **options: Any) -> Value:
    """For a step that only picks entries at fixed places, finds those by running it on their numbers."""
    if any(isinstance(one, str) for one in places):
        raise InputError(f"The model's {step.primitive.name} cannot be written in ONNX.", "no-onnx")
    numbers = np.arange(math.prod(shape := _shape(step, 0)), dtype=np.int32).reshape(shape)
    options |= {"fill_value": -1} if "fill_value" in options else {}
    return g("Gather", g.reshape(x, [-1]), np.asarray(step.primitive.bind(numbers, *places, **options)))


def _select(g: Graph, step: Any, which: Value, no: Value, yes: Value) -> Value:
    """onnxruntime's `Where` takes few types."""
    if (dtype := step.outvars[0].aval.dtype) == np.float32:
        return g("Where", which, yes, no)
    return g.cast(g("Where", which, g.cast(yes, np.int64), g.cast(no, np.int64)), dtype)


def _scan(g: Graph, step: Any, *inputs: Value, jaxpr: Any, reverse: bool, length: int, **_: Any) -> Any:
    whole = [x.aval.shape == y.shape for x, y in zip(step.invars, jaxpr.in_avals, strict=True)]
    carried = sum(x.aval.shape == y.shape for x, y in zip(step.outvars, jaxpr.out_avals, strict=True))
    fixed = sum(whole) - carried
    return g.loop(jaxpr, inputs[:fixed], carried, inputs[fixed:], reverse)


def _split(g: Graph, step: Any, x: Value, *, axis: int, sizes: Sequence[int] = ()) -> list[Value]:
    parts = g.many("Split", [x, integers(sizes or [1] * len(step.outvars))], len(step.outvars), axis=axis)
    return [g.reshape(part, one.aval.shape) for part, one in zip(parts, step.outvars, strict=True)]


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("reshape", "squeeze"), lambda g, step, x, **_: g.reshape(x, _shape(step))),
    **dict.fromkeys(("reduce_window_max", "reduce_window_sum"), _pool),
    **dict.fromkeys(("gather", "dynamic_slice"), _moved),
    **dict.fromkeys(("split", "unstack"), _split),
    **{"broadcast_in_dim": _broadcast, "dot_general": _product, "conv_general_dilated": _convolution},
    **{"slice": _slice, "rev": _reverse, "select_n": _select, "scan": _scan},
    "convert_element_type": lambda g, step, x, **_: g.cast(x, step.outvars[0].aval.dtype),
    "transpose": lambda g, step, x, permutation: g.transpose(x, permutation),
    "concatenate": lambda g, step, *parts, dimension: g("Concat", *parts, axis=dimension),
    "stack": lambda g, step, *parts, axis: g(
        "Concat", *(g("Unsqueeze", x, integers([axis])) for x in parts), axis=axis
    ),
    "tile": lambda g, step, x, reps: g("Tile", x, integers(reps)),
    "pad": lambda g, step, x, value, padding_config: g(
        "Pad", x, integers(padding_config)[:, :2].ravel("F"), value
    ),
    "argmax": lambda g, step, x, axes, index_dtype: g.cast(
        g("ArgMax", x, axis=axes[0], keepdims=0), index_dtype
    ),
    "cumsum": lambda g, step, x, axis, reverse: g("CumSum", x, integers(axis), reverse=int(reverse)),
    "integer_pow": lambda g, step, x, y: g("Mul", x, x) if y == 2 else g("Pow", x, _number(step, y)),
    "square": lambda g, step, x: g("Mul", x, x),
    "rsqrt": lambda g, step, x, **_: g("Reciprocal", g("Sqrt", x)),
    "expm1": lambda g, step, x, **_: g("Sub", g("Exp", x), _number(step, 1)),
    "log1p": lambda g, step, x, **_: g("Log", g("Add", x, _number(step, 1))),
    "ne": lambda g, step, x, y: g("Not", g("Equal", x, y)),
    "is_finite": lambda g, step, x: g("Less", g("Abs", x), _number(step, np.inf)),
}
