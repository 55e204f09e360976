"""A backward that cannot start: the loss is not a scalar, or has no graph."""

from __future__ import annotations

import math

from ..._capture import ops
from ..._render.findings import Finding
from ..cuts import describe_cut, find_cut
from ..provenance import made_by, origin_of_shape
from ..records import Failure, Value, ancestors
from ..run import Run
from ..story import explain, finding, made, receiver, shaped


def origin_of_many_elements(value: Value) -> Value:
    """A reduction that did not go all the way; failing that, the line that should have had one."""
    origin = origin_of_shape(value)
    return _nearest_loss(value) or (origin if made_by(origin, ops.REDUCTIONS) else value)


def _nearest_loss(value: Value) -> Value | None:
    losses = ops.PAIRED_LOSSES | ops.CLASS_LOSSES
    return next((v for v in ancestors(value, most=50) if made_by(v, losses) and v.shape), None)


def not_scalar(failure: Failure, run: Run) -> Finding | None:
    op = failure.op
    if op.name not in ops.BACKWARDS or op.argument(-1, "gradient", "grad_tensors", "grad_outputs") is not None:
        return None
    if math.prod((loss := op.inputs[0]).shape) == 1:
        return None
    problem = f"backward needs a scalar, but {shaped(loss, run)} has {math.prod(loss.shape):,} elements"
    fix = f"reduce it, as in `{receiver(loss, run)}.mean().backward()`, or pass a `gradient`"
    return explain("non_scalar_backward", failure, run, problem, fix, origin_of_many_elements(loss), "That shape")


def not_differentiable(failure: Failure, run: Run) -> Finding | None:
    op = failure.op
    if op.name not in ops.BACKWARDS or not op.inputs or (loss := op.inputs[0]).meta.requires_grad:
        return None
    problem = f"`{run.name(loss)}` has no grad_fn"
    if cut := find_cut(loss, run.history):
        how, fix = describe_cut(cut, run)
        steps = [(cut.op.site, "the graph is cut here"), made(loss), (op.site, "raised here")]
        return finding("no_grad_fn", "error", cut.op.site, f"{problem}: {how}", fix, steps)
    starts = [v for v in ancestors(loss) if v.name and v.meta.dtype.is_floating_point and not v.parents]
    # The tensor that was meant to learn: a parameter, or one whose gradient the cell asks for.
    meant = [v for v in starts if v.is_parameter or f"{v.name}.grad" in run.locator.cell.text]
    start = next(iter(meant or [v for v in starts if v.op] or starts), None)
    if start is None:
        return explain(
            "no_grad_fn",
            failure,
            run,
            f"{problem}: it was computed outside autograd",
            "compute it from tensors that require grad",
        )
    problem += f": nothing that it depends on, such as `{start.name}`, requires grad"
    return explain(
        "no_grad_fn",
        failure,
        run,
        problem,
        f"call `{start.name}.requires_grad_()` before the forward pass",
        start,
        "It",
    )
