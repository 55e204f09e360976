"""Read what the error rules will need from a failed op, while its operands are still alive."""

from __future__ import annotations

import sys
import traceback
from types import FrameType

import torch

from .. import _torch_internals as internals
from .._capture.sites import Site, is_plumbing
from .._capture.source import named_operands, node_at
from .._describe.stats import elements_to_read, stats_of
from .._describe.values import values_of
from .._live.autograd import grad_fn_of
from .._live.holders import Census
from .._live.scope import frame_namespace
from .._render import words
from .history import tensors_among
from .records import Failure, Needs, Op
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
            if not out_of_memory and (extremes := extremes_of(tensor)):
                failure.ranges[value] = extremes
    if out_of_memory:
        storages = Census(run.namespace(), run.settings.max_search_objects).storages
        largest = [held for held in storages if held.holders[0].kind != "unnamed"][:4]
        failure.holders = tuple(f"`{held.holders[0].name}` ({words.size(held.buffer.nbytes)})" for held in largest)
    return failure


def read_refusal(error: BaseException, run: Run) -> Failure | None:
    """An error that one of torch's own modules raised while checking its input."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    calls = [i for i, frame in enumerate(frames) if frame.f_code is internals.MODULE_CALL_CODE]
    if (
        not isinstance(error, Exception)
        or not calls
        or not all(is_plumbing(f.f_code.co_filename) for f in frames[calls[-1] :])
    ):
        return None
    frame = frames[calls[-1]]
    tensors = tensors_among([frame.f_locals["args"], list(frame.f_locals["kwargs"].values())])
    if (site := run.locator.locate(frame)) is None or not tensors:
        return None
    module = frame.f_locals["self"]
    op = Op(type(module).__name__, site, run.history.count, tuple(map(run.history.value_of, tensors)))
    return Failure(op, id(error), type(error), str(error).strip(), needs=_needs_of(module, op.inputs[0].shape))


def _needs_of(module: torch.nn.Module, shape: tuple[int, ...]) -> Needs:
    if isinstance(module, torch.nn.RNNBase):
        batch = (shape[0 if module.batch_first else 1],) if len(shape) == 3 else ()
        layers = module.num_layers * (1 + module.bidirectional)
        states = tuple((layers, *batch, size) for size in (module.proj_size or module.hidden_size, module.hidden_size))
        return Needs((2, 3), next(module.parameters()).dtype, module.input_size, states)
    if isinstance(module, torch.nn.RNNCellBase):
        return Needs((1, 2))
    ranks: dict[type, tuple[int, ...]] = {
        torch.nn.BatchNorm1d: (2, 3),
        torch.nn.BatchNorm2d: (4,),
        torch.nn.BatchNorm3d: (5,),
    }
    return Needs(ranks.get(type(module), ()))


def _typed_operands(site: Site) -> list[tuple[str, object]]:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not site.code:
        frame = frame.f_back
    node = node_at(site.text, site.code, site.offset, site.file_line)
    if frame is None or node is None:
        return []
    return list(named_operands(site.text, node, frame_namespace(frame)))


def extremes_of(tensor: torch.Tensor) -> tuple[float, float] | None:
    try:
        values = values_of(tensor)
        stats = stats_of(values) if 0 < elements_to_read(values) <= _MOST_READ else None
    except RuntimeError:  # After a device-side assert, an accelerator answers nothing.
        return None
    return None if stats is None or stats.min is None or stats.max is None else (stats.min, stats.max)
