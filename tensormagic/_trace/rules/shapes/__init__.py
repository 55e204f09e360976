"""Shapes that do not fit. Each test looks at the operands, never at the wording of torch's error."""

from __future__ import annotations

from collections.abc import Callable

from ...._render.findings import Finding
from ...records import Failure
from ...run import Run
from ...story import explain
from . import arguments, elementwise, layers, pairs
from .suspects import Mismatch

_TESTS: tuple[Callable[[Failure, Run], Mismatch | None], ...] = (
    arguments.dim_argument,
    layers.linear,
    layers.channels,
    pairs.matmul,
    pairs.join,
    arguments.reshape,
    pairs.class_loss,
    elementwise.broadcast,
    elementwise.mask_or_assignment,
    layers.recurrent,
)


def mismatch(failure: Failure, run: Run) -> Finding | None:
    if failure.op.inputs:
        for test in _TESTS:
            if found := test(failure, run):
                if found.origin and (op := found.origin.op) and op.name == "squeeze" and op.argument(1, "dim") is None:
                    found = found._replace(fix="`squeeze()` drops every dimension of size 1; give it the one to drop")
                return explain("shape_mismatch", failure, run, *found)
    return None
