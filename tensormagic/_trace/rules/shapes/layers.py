"""An input that does not suit the weights of a layer."""

from __future__ import annotations

import math

from ...._capture import ops
from ...provenance import (
    made_by,
    origin_of_dimension,
    origin_of_rank,
    origin_of_shape,
    would_join_to,
)
from ...records import Failure, Value
from ...run import Run
from ...story import callee, receiver, shaped
from .suspects import EDITS, Mismatch, first_two


def linear(failure: Failure, run: Run) -> Mismatch | None:
    op = failure.op
    x = op.inputs[0]
    if op.name == "linear" and (pair := first_two(op)) and pair[1].shape:
        weight, wanted = pair[1], pair[1].shape[-1]
    elif op.name in ("layer_norm", "rms_norm") and isinstance(normalised := op.argument(1, "normalized_shape"), tuple):
        weight, wanted = op.inputs[-1], normalised[-1]
    else:
        return None
    if not x.shape or x.shape[-1] == wanted:
        return None
    problem = f"{callee(failure)} needs {wanted} features in the last dimension, but {shaped(x, run)} has {x.shape[-1]}"
    origin = origin_of_dimension(x, -1, wanted)
    if would_join_to(origin, -1, wanted):
        fix = "join the features side by side, with `dim=-1`"
    elif len(x.shape) == 1 and x.shape[0] % wanted == 0:
        fix = "the batch was flattened too; keep it with `.flatten(1)`"
    elif math.prod(x.shape) == wanted:
        fix = f"all of it is one sample of {wanted}: keep the batch dimension, as `x[:1]` or `.unsqueeze(0)` does"
    elif math.prod(x.shape[1:]) == wanted:
        fix = f"flatten each sample first: `{receiver(x, run)}.flatten(1)`"
    elif wanted in x.shape:
        fix = f"move dimension {x.shape.index(wanted)} to the end: `.transpose({x.shape.index(wanted)}, -1)`"
    else:
        fix = f"build the layer with {x.shape[-1]} input features, or give it {wanted}"
    return Mismatch(problem, fix, _input_or_weight(origin, weight), "That size")


def _input_or_weight(origin: Value, weight: Value) -> Value:
    """Blame the layer's own line only when the input's size was not the result of any reshaping."""
    built = origin_of_shape(weight)
    return built if built.op is not None and not made_by(origin, EDITS) else origin


def channels(failure: Failure, run: Run) -> Mismatch | None:
    op = failure.op
    if not (pair := first_two(op)) or op.name not in ops.CONVOLUTIONS | {"batch_norm", "group_norm"}:
        return None
    x, weight = pair
    if op.name in ops.CONVOLUTIONS:
        rank, groups = len(weight.shape), op.argument(6, "groups", default=1)
        if len(x.shape) not in (rank - 1, rank):
            problem = f"{callee(failure)} needs {rank} dimensions (batch, channels, ...), but got {shaped(x, run)}"
            return Mismatch(problem, "add or remove the dimension with `unsqueeze` or `squeeze`", origin_of_rank(x))
        wanted, dim = weight.shape[0] if "transpose" in op.name else weight.shape[1] * groups, 1 - rank
    elif len(x.shape) > 1 and weight.shape:
        wanted, dim = weight.shape[0], 1 - len(x.shape)
    else:
        return None
    if x.shape[dim] == wanted:
        if op.name == "batch_norm" and math.prod(x.shape) == wanted:
            problem = f"{callee(failure)} is training, and {shaped(x, run)} has one value per channel"
            return Mismatch(
                problem, "use a larger batch, or call `.eval()`", origin_of_dimension(x, 0), "That batch size"
            )
        return None
    problem = f"{callee(failure)} needs {wanted} channels in dimension {dim + len(x.shape)}, "
    problem += f"but {shaped(x, run)} has {x.shape[dim]}"
    if x.shape[-1] == wanted:
        fix = f"the channels are last; move them forward with `.movedim(-1, {dim})`"
    elif wanted == 1 and len(x.shape) == -dim:
        return Mismatch(problem, "add the channel dimension with `.unsqueeze(1)`", origin_of_rank(x))
    else:
        fix = f"build the layer for {x.shape[dim]} channels, or give it {wanted}"
    origin = origin_of_dimension(x, dim, wanted)
    origin = origin if origin.op or x.shape[-1] != wanted else origin_of_shape(x)
    return Mismatch(problem, fix, origin if x.shape[-1] == wanted else _input_or_weight(origin, weight), "That layout")


def recurrent(failure: Failure, run: Run) -> Mismatch | None:
    op = failure.op
    if not op.name.endswith("_cell") or len(weights := [v for v in op.inputs if v.is_parameter]) < 2:
        return None
    x, state = op.inputs[:2]
    for value, dim, wanted in (
        (x, -1, weights[0].shape[-1]),
        (state, -1, weights[1].shape[-1]),
        (state, 0, x.shape[0]),
    ):
        if value.shape and value.shape[dim] != wanted:
            problem = f"{callee(failure)} needs {wanted} in dimension {dim} of {shaped(value, run)}"
            return Mismatch(
                problem, "match the cell's sizes and the batch", origin_of_dimension(value, dim), "That size"
            )
    return None
