"""An index, label or probability outside its range."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import torch

from ... import _torch_internals as internals
from ..._capture import ops
from ..._render import words
from ..._render.findings import Finding
from ..failures import extremes_of
from ..provenance import follow, made_by, origin_of_dimension, origin_of_values
from ..records import Failure, Op, Value
from ..run import Run
from ..story import callee, explain, shaped

_BY_DIM = {"gather", "scatter", "scatter_add", "index_select", "index_add", "index_fill", "index_copy", "select"}
LOOKUPS = _BY_DIM | ops.CLASS_LOSSES | {"embedding", "one_hot", "getitem", "setitem"}


def out_of_range(failure: Failure, run: Run) -> Finding | None:
    op = failure.op
    if op.name in ("binary_cross_entropy", "multinomial", "bernoulli"):
        return _not_a_probability(failure, run)
    for index, table, dim, lowest in _lookups(op):
        size = table.shape[dim] if table else dim
        low, high = failure.ranges.get(index, (0, 0)) if isinstance(index, Value) else (index, index)
        ignored = op.name in ops.CLASS_LOSSES and low == op.argument(-1, "ignore_index", default=-100)
        bad = high if high >= size else low if low < lowest * size and not ignored else None
        if bad is None:
            continue
        holder = f"`{run.name(index)}` holds {bad}" if isinstance(index, Value) else f"the index is {bad}"
        where = f"dimension {dim % len(table.shape)} of {shaped(table, run)}" if table else f"num_classes={size}"
        problem = f"{holder}, but for {callee(failure)}, {where} allows only 0 to {size - 1}"
        fix = f"keep indices below {size} (they start at 0), or make that dimension at least {int(high) + 1}"
        if bad < 0:
            fix = "clamp or mask the negative ones first; only the losses know about an ignore_index such as -100"
        origin = _origin_of_index(index, bad, run) if isinstance(index, Value) else None
        sized = origin_of_dimension(table, dim) if table else None
        if (origin is None or origin.op is None) and sized and sized.op and (sized.op.name != "linear"):
            return explain("index_out_of_range", failure, run, problem, fix, sized, "That size")
        if sized and sized.op and sized.op.name == "linear" and (origin is None or origin.op is None):
            built = origin_of_dimension(sized.parents[1], 0) if len(sized.parents) > 1 else sized
            return explain("index_out_of_range", failure, run, problem, fix, built if built.op else sized, "That size")
        return explain("index_out_of_range", failure, run, problem, fix, origin, "That value")
    return None


def _origin_of_index(index: Value, bad: float, run: Run) -> Value:
    """Where values were joined, follow only a part that may hold the bad one."""
    alive = {value: tensor for tensor, value in run.history.live()}

    @cache  # Each part is asked about once for every sibling.
    def may_hold_it(part: Value) -> bool:
        with internals.unobserved():
            extremes = extremes_of(alive[part]) if part in alive else None
        return extremes is None or bad in extremes

    def carried(child: Value, parent: Value) -> bool:
        if made_by(child, {"cat", "stack"}):
            return [part for part in dict.fromkeys(child.parents[:64]) if may_hold_it(part)] == [parent]
        return made_by(child, ops.MOVES)

    return follow(index, carried)


def _lookups(op: Op) -> Iterator[tuple[Value | int, Value | None, int, int]]:
    """(index, table, dim, -1 if negative indices are allowed). With no table, `dim` is the size itself."""
    name, inputs = op.name.removesuffix("_"), op.inputs
    if name == "embedding" and len(inputs) > 1:
        yield inputs[0], inputs[1], 0, 0
    elif name in ops.CLASS_LOSSES and len(inputs) > 1 and inputs[0].shape:
        yield inputs[1], inputs[0], min(1, len(inputs[0].shape) - 1), 0
    elif name == "one_hot" and type(classes := op.argument(1, "num_classes")) is int and classes > 0:
        yield inputs[0], None, classes, 0
    elif name in _BY_DIM and type(dim := op.argument(1, "dim")) is int and inputs[0].shape:
        yield op.argument(2, "index"), inputs[0], dim, -(name == "select")
    elif name in ("getitem", "setitem"):
        items = [item for item in (op.args[1] if isinstance(op.args[1], tuple) else op.args[1:2]) if item is not None]
        for position, item in enumerate(items):
            dim = position - len(items) if ... in items[:position] else position
            if isinstance(item, Value) and item.meta.dtype is torch.bool:
                return
            if (type(item) is int or isinstance(item, Value)) and -len(inputs[0].shape) <= dim < len(inputs[0].shape):
                yield item, inputs[0], dim, -1


def _not_a_probability(failure: Failure, run: Run) -> Finding | None:
    for value in failure.op.inputs[:2]:
        low, high = failure.ranges.get(value, (0, 0))
        if low < 0 or (high > 1 and failure.op.name != "multinomial"):
            span = f"runs from {words.number(low)} to {words.number(high)}"
            problem = f"{failure.op.name} needs probabilities, but `{run.name(value)}` {span}"
            fix = "apply sigmoid or softmax first, or use the form of the op that takes logits"
            return explain("value_out_of_range", failure, run, problem, fix, origin_of_values(value), "That range")
    return None
