"""Read what the error rules will need from a failed op, while its operands are still alive."""

from __future__ import annotations

import sys
from types import FrameType

import torch

from .. import _torch_internals as internals
from .._capture.sites import Site
from .._capture.source import named_operands, node_at
from .._describe.stats import elements_to_read, stats_of
from .._describe.values import values_of
from .._live.autograd import grad_fn_of
from .._live.holders import Census
from .._live.scope import frame_namespace
from .._render import words
from .records import Failure
from .run import LiveCall, Run

_MOST_READ = 1 << 24


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator has no exception type of its own, so here the wording is all there is.
    text = str(error)
    return (
        isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "allocate memory" in text or "out of memory" in text
    )


def read_failure(call: LiveCall, error: Exception, run: Run) -> Failure:
    op = call.op
    failure = Failure(op, id(error), type(error), str(error).strip())
    typed = {id(value): name for name, value in reversed(_typed_operands(op.site))}
    out_of_memory = is_out_of_memory(error)
    with internals.unobserved():
        for tensor, value in list(zip(call.tensors, op.inputs, strict=True))[:16]:
            if id(tensor) in typed:
                failure.names[value] = typed[id(tensor)]
            if tensor.is_inference():
                failure.inference.add(value)
            base = internals.view_base(tensor)
            base = tensor if base is None or not base.requires_grad else base
            if base.requires_grad and grad_fn_of(base) is None:
                failure.leaves[value] = run.history.value_of(base)
            if not out_of_memory and (extremes := _extremes(tensor)):
                failure.ranges[value] = extremes
    if out_of_memory:
        storages = Census(run.namespace(), run.settings.max_search_objects).storages
        largest = [held for held in storages if held.holders[0].kind != "unnamed"][:4]
        failure.holders = tuple(f"`{held.holders[0].name}` ({words.size(held.buffer.nbytes)})" for held in largest)
    return failure


def _typed_operands(site: Site) -> list[tuple[str, object]]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not site.code:
        frame = frame.f_back
    node = node_at(site.text, site.code, site.offset, site.file_line)
    if frame is None or node is None:
        return []
    return list(named_operands(site.text, node, frame_namespace(frame)))


def _extremes(tensor: torch.Tensor) -> tuple[float, float] | None:
    try:
        values = values_of(tensor)
        stats = stats_of(values) if 0 < elements_to_read(values) <= _MOST_READ else None
    except RuntimeError:  # After a device-side assert, an accelerator answers nothing.
        return None
    return None if stats is None or stats.min is None or stats.max is None else (stats.min, stats.max)
