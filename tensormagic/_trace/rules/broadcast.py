"""A broadcast that pairs every element with every other, where one-to-one was meant."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy
import torch

from ... import _torch_internals as internals
from ..._capture import ops
from ..._capture.sites import Site
from ..._render import words
from ..._render.findings import Finding, Severity
from ..provenance import dropped_dimension, follow, made_by, origin_of_shape
from ..records import Op, Value, ancestors
from ..run import Check, LiveCall, Run
from ..story import finding, made, made_in_order, receiver, shaped

_WATCHED = (ops.ELEMENTWISE_PAIRS | ops.PAIRED_LOSSES) - {"cosine_similarity", "pairwise_distance"}
# The user spelled out the extra dimension with one of these.
_EXPLICIT = {"unsqueeze", "unsqueeze_", "getitem", "view", "reshape", "expand"} | ops.TRANSPOSES
_MATRIX_OPS = ops.MATMULS | {"diag", "diagonal", "fill_diagonal_", "triu", "tril", "softmax", "topk"}
_FOLLOWED_OPS = 300


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _crossed(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """The same sizes, shifted against each other by a 1, as (N, 1) and (N,) are."""
    return (
        len(a) > len(b) and _without_ones(a) == _without_ones(b) and a[-len(b) :] != b and math.prod(b) > 1 and a[0] > 1
    )


class AccidentalBroadcast(Check):
    watches_every_step = False

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._crossings: dict[Site, tuple[Op, Value, Value]] = {}
        self._found: dict[Site, Finding] = {}

    def watches(self, name: str, writes: bool) -> bool:
        return name.removesuffix("_") in _WATCHED

    def after(self, call: LiveCall) -> None:
        op = call.op
        if len(op.inputs) < 2 or op.inputs[-1].shape == op.inputs[-2].shape == op.inputs[0].shape:
            return
        for a in op.inputs[:3]:
            for b in op.inputs[:3]:
                if _crossed(a.shape, b.shape):
                    self._crossings[op.site] = op, a, b
        self._check_dropped_dimension(call)

    def findings(self) -> Iterable[Finding]:
        yield from self._found.values()
        for op, column, vector in self._crossings.values():
            if severity := self._severity(op, column, vector):
                run = self.run
                grown = numpy.broadcast_shapes(column.shape, vector.shape)
                result = f" while computing `{name}`" if (name := run.bound_on(op.site.line)) else ""
                unit = "element" if len(vector.shape) == 1 else "sample"
                message = (
                    f"{op.site.words} broadcasts {shaped(column, run)} against {shaped(vector, run)} to "
                    f"{words.shape(grown)}{result}, which pairs every {unit} with every other"
                )
                extra = max(dim for dim, size in enumerate(column.shape) if size == 1)
                fix = f"match the shapes with `{receiver(column, run)}.squeeze({extra})` "
                fix += f"or `{receiver(vector, run)}.unsqueeze({extra})`; "
                fix += "if all pairs are meant, say so with `[:, None]`"
                steps = [
                    *made_in_order(origin_of_shape(column), vector),
                    (op.site, f"broadcast to {words.shape(grown)}"),
                ]
                yield finding("accidental_broadcast", severity, op.site, message, fix, steps)

    def _severity(self, op: Op, column: Value, vector: Value) -> Severity | None:
        if op.name in ops.PAIRED_LOSSES:
            return "warning"
        if _source(column) is _source(vector):  # x[:, None] - x
            return None
        if op.name in ("lt", "le", "gt", "ge", "eq") and any(made_by(_source(v), {"arange"}) for v in (column, vector)):
            return None  # A length mask, or a one-hot.
        fate = self._fate(op, column)
        if fate in ("matrix", "target"):
            return "warning" if fate == "target" else None
        origin = origin_of_shape(column)
        spelled_out = made_by(origin, _EXPLICIT) and not _is_column_slice(origin)
        if spelled_out and origin.op and origin.op.site.source_line == op.site.source_line:
            return None
        if spelled_out or origin.op is None or not origin.op.inputs:
            if fate == "scalar" and (not spelled_out or op.name in ("sub", "eq", "ne") or self._is_the_loss(op)):
                return "warning"
            return None if spelled_out else "note"
        return "warning"

    def _is_the_loss(self, op: Op) -> bool:
        """The mean of an outer product is just the product of two means, so nobody trains on one."""
        totals = (v for backward in self.run.backwards for v in ancestors(*backward.inputs[:1], most=20))
        terms = (total.parents[0] for total in totals if made_by(total, {"sum", "mean"}) and not total.shape)
        return any(term.op is op and not term.name for term in terms)

    def _fate(self, start: Op, column: Value) -> str:
        """What became of the result: used as a "matrix", reduced straight to a "scalar", or "" for neither.

        It was a "target" if, on its way to a scalar, it was measured against a model's column of predictions.
        """
        assert start.result is not None
        size, derived, is_target, fate = math.prod(start.result.shape), {start}, False, ""
        crossed = {crossing for crossing, _, _ in self._crossings.values()}
        for op in self.run.history.ops:
            if not start.index < op.index < start.index + _FOLLOWED_OPS:
                continue
            full = [v for v in op.inputs if math.prod(v.shape) == size]
            if not any(v.op in derived for v in full):
                continue
            # An operand that is N x N in its own right shows that a matrix was expected.
            masked = any(v.op not in derived and not any(a.op in crossed for a in ancestors(v, most=30)) for v in full)
            left = math.prod(op.result.shape) if op.result else 0
            by_row = op.name in ops.REDUCTIONS - {"sum", "mean"} and 1 < left < size
            if masked or by_row or op.name in _MATRIX_OPS:
                return "matrix"
            if op.name == "sub" or op.name in ops.PAIRED_LOSSES:
                predictions = [v for v in op.inputs if v.shape == column.shape and v.meta.requires_grad]
                is_target |= any(not made_by(origin_of_shape(v), {"getitem"}) for v in predictions)
            if left == 1:
                fate = "target" if is_target and not start.result.requires_grad else "scalar"
            elif left:
                fate = ""  # As in `k / k.sum()`, the scalar was not the end of it.
                derived.add(op)
        return fate

    def _check_dropped_dimension(self, call: LiveCall) -> None:
        """`p / p.sum(dim=1)` raises no error when p is square, but divides along the wrong dimension."""
        op = call.op
        whole, part = op.inputs[:2]
        normalises = op.name.removesuffix("_") in ("div", "sub")
        if not normalises or len(part.shape) != len(whole.shape) - 1 or op.site in self._found:
            return
        reduced = origin_of_shape(part)
        dim = dropped_dimension(reduced)
        if not dim or max(whole.shape[:dim]) == 1 or not any(v is whole for v in ancestors(reduced, most=6)):
            return
        with internals.unobserved():
            matrix = call.tensors[0]
            if op.effect != "write" and len(whole.shape) == 2 and torch.equal(matrix, matrix.T):
                return  # Rows and columns are interchangeable.
        message = (
            f"{shaped(part, self.run)} lost dimension {dim} to a reduction, so {op.site.words} lines it up with "
            f"the wrong dimensions of {shaped(whole, self.run)}; only equal sizes kept that from raising"
        )
        steps = [made(reduced), (op.site, "lined up from the right")]
        cause = reduced.op.site if reduced.op else op.site
        self._found[op.site] = finding("accidental_broadcast", "warning", cause, message, "pass `keepdim=True`", steps)


def _source(value: Value) -> Value:
    return follow(
        value, lambda child, parent: made_by(child, ops.MOVES) and math.prod(child.shape) == math.prod(parent.shape)
    )


def _is_column_slice(value: Value) -> bool:
    """`table[:, -1:]` keeps a dimension without meaning to add one."""
    return made_by(value, {"getitem"}) and bool(value.parents) and len(value.parents[0].shape) == len(value.shape)
