"""A module that refused its input in its own Python code, before any op ran."""

from __future__ import annotations

from ..._render import words
from ..._render.findings import Finding
from ..provenance import origin_of_dimension, origin_of_dtype, origin_of_rank, origin_of_shape
from ..records import Failure
from ..run import Run
from ..story import explain, receiver, shaped, typed


def refused_input(failure: Failure, run: Run) -> Finding | None:
    needs, inputs = failure.needs, failure.op.inputs
    if needs is None or not inputs:
        return None
    x, module = inputs[0], f"`{failure.op.site.module}`"
    if needs.ranks and len(x.shape) not in needs.ranks:
        problem = f"{module} needs {' or '.join(map(str, needs.ranks))} dimensions, but got {shaped(x, run)}"
        return explain(
            "shape_mismatch", failure, run, problem, "add or remove a dimension", origin_of_rank(x), "That shape"
        )
    if needs.dtype and x.meta.dtype != needs.dtype:
        problem = f"{module} has {needs.dtype} weights, but got {typed(x, run)}"
        fix = f"convert it with `{receiver(x, run)}.to({needs.dtype})`"
        return explain("dtype_mismatch", failure, run, problem, fix, origin_of_dtype(x), "That dtype")
    if needs.features and x.shape[-1] != needs.features:
        problem = f"{module} needs {needs.features} features in the last dimension, but got {shaped(x, run)}"
        fix = "put the features last, or build the layer for this size"
        return explain("shape_mismatch", failure, run, problem, fix, origin_of_dimension(x, -1), "That size")
    for state, wanted in zip(inputs[1:], needs.states, strict=False):
        if state.shape != wanted:
            problem = f"for {shaped(x, run)}, {module} needs a state of shape {words.shape(wanted)}, "
            fix = "a state is (layers x directions, batch, hidden size), even with batch_first=True"
            problem += f"but got {shaped(state, run)}"
            return explain("shape_mismatch", failure, run, problem, fix, origin_of_shape(state), "That shape")
    return None
