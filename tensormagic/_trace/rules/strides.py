"""`view` on memory that is not laid out for it."""

from __future__ import annotations

from ..._render.findings import Finding
from ..provenance import origin_of_strides
from ..records import Failure
from ..run import Run
from ..story import explain, shaped


def view_of_scattered_memory(failure: Failure, run: Run) -> Finding | None:
    op = failure.op
    if op.name not in ("view", "view_as") or (x := op.inputs[0]).meta.strides is None:
        return None
    problem = f"view cannot regroup {shaped(x, run)}, which is non-contiguous with strides {x.meta.strides}"
    fix = "use `.reshape(...)`, which copies when it must, or call `.contiguous()` first"
    return explain("non_contiguous_view", failure, run, problem, fix, origin_of_strides(x), "That layout")
