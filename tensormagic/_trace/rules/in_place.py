"""In-place writes that torch refuses."""

from __future__ import annotations

from ..._capture import ops
from ..._render.findings import Finding
from ..provenance import follow
from ..records import Failure, Value
from ..run import Run
from ..story import explain, shaped


def _target(failure: Failure) -> Value | None:
    op = failure.op
    writes = ops.is_write(op.name) or op.argument(-1, "inplace")
    return op.inputs[0] if writes and op.inputs and failure.error_type is RuntimeError else None


def on_a_leaf(failure: Failure, run: Run) -> Finding | None:
    target = _target(failure)
    if target is None or not failure.op.grad_enabled or target not in failure.leaves:
        return None
    leaf = failure.leaves[target]
    named = follow(target, lambda child, parent: not child.name and parent.memory == child.memory)
    what = f"`{run.name(named)}`" + (f", a view of `{run.name(leaf)}`" if leaf not in (named, target) else "")
    problem = (
        f"{failure.op.site.words} writes in place to {what}, a leaf that requires grad, while autograd is recording"
    )
    fix = "put the write under `with torch.no_grad():`, or write to a `.clone()`"
    return explain("in_place_on_leaf", failure, run, problem, fix)


def on_repeated_elements(failure: Failure, run: Run) -> Finding | None:
    def is_expanded(value: Value) -> bool:
        return any(not stride and size > 1 for stride, size in zip(value.meta.strides or (), value.shape, strict=False))

    if (target := _target(failure)) is None or not is_expanded(target):
        return None
    problem = (
        f"{shaped(target, run)} is expanded, so many of its elements are one place in memory and cannot be written"
    )
    origin = follow(target, lambda child, parent: is_expanded(parent))
    return explain(
        "in_place_on_expanded", failure, run, problem, "use `.repeat(...)`, or `.clone()` it", origin, "That layout"
    )


def on_an_inference_tensor(failure: Failure, run: Run) -> Finding | None:
    op = failure.op
    recording = op.grad_enabled and any(value.meta.requires_grad for value in op.inputs)
    suspects = [value for value in op.inputs if value in failure.inference and (recording or value is _target(failure))]
    if not suspects or "nference" not in failure.error_text:  # Most ops accept them, and torch has no way to ask which.
        return None
    problem = (
        f"`{run.name(suspects[0])}` was made under inference_mode, so it can be neither saved for backward nor changed"
    )
    origin = follow(suspects[0], lambda child, parent: child.memory == parent.memory)
    return explain(
        "inference_tensor", failure, run, problem, "make it under `torch.no_grad()`, or `.clone()` it", origin, "It"
    )
