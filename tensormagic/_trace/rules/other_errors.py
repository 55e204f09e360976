"""Running out of memory, and the last resort for an error that no rule recognises."""

from __future__ import annotations

import math

import numpy

from ..._capture import ops
from ..._render import words
from ..._render.findings import Finding
from ..records import Failure
from ..run import Run
from ..story import callee, explain, typed


def _operands(failure: Failure, run: Run) -> str:
    operands = words.listing(
        [typed(value, run) for value in dict.fromkeys(sorted(failure.op.inputs, key=lambda v: v.is_parameter))], 5
    )
    return f" on {operands}" if operands else ""


def out_of_memory(failure: Failure, run: Run) -> Finding | None:
    if failure.holders is None:
        return None
    problem = f"{callee(failure)} ran out of memory{_operands(failure, run)}"
    if failure.op.name in ops.ELEMENTWISE_PAIRS and failure.op.inputs:
        shape = numpy.broadcast_shapes(*(value.shape for value in failure.op.inputs))
        if all(value.shape != shape for value in failure.op.inputs):
            size = words.size(math.prod(shape) * failure.op.inputs[0].meta.dtype.itemsize)
            problem += f", which broadcast to {words.shape(shape)}, or {size}"
    if failure.holders:
        problem += f". The largest holders are {words.listing(failure.holders)}"
    fix = "use a smaller batch or `torch.no_grad()`, or delete what `%tensor_memory` lists"
    return explain("out_of_memory", failure, run, problem, fix)


def unrecognised(failure: Failure, run: Run) -> Finding:
    reason = words.clip(failure.error_text.split("\n")[0], 240)
    problem = f"{callee(failure)} failed{_operands(failure, run)}: {reason}"
    return explain(
        "op_failed", failure, run, problem, "check the operands above against the op; the cause was not traced further"
    )
