"""Shapes that do not fit. Each test looks at the operands, never at the wording of torch's error."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..._capture import ops
from ..._render import words
from ..._render.findings import Finding
from .. import provenance
from ..provenance import made_by, origin_of_dimension, origin_of_rank, origin_of_shape
from ..records import Failure, Op, Value
from ..run import Run
from ..story import callee, explain, shaped

# Ops whose job is to change a shape. Between two suspects, these are likelier than a layer or a factory.
_EDITS = ops.RESHAPES | ops.TRANSPOSES | ops.REDUCTIONS | {"getitem", "cat", "stack", "narrow", "pad", "chunk", "split"}
_REDUCES_OR_SCANS = ops.REDUCTIONS | {
    "softmax",
    "log_softmax",
    "cumsum",
    "cumprod",
    "sort",
    "argsort",
    "squeeze",
    "unbind",
}
_DIM_POSITIONS = {
    **dict.fromkeys(
        _REDUCES_OR_SCANS | {"unsqueeze", "cat", "stack", "gather", "select", "index_select", "flip"}, (1,)
    ),
    **dict.fromkeys(("norm", "linalg_norm", "normalize", "topk", "chunk", "split", "cosine_similarity"), (2,)),
    **dict.fromkeys(("transpose", "flatten", "movedim", "swapaxes"), (1, 2)),
}


class Mismatch(NamedTuple):
    problem: str
    fix: str
    origin: Value | None = None
    what: str = "That shape"


def mismatch(failure: Failure, run: Run) -> Finding | None:
    if failure.op.inputs:
        for test in _TESTS:
            if found := test(failure, run):
                return explain("shape_mismatch", failure, run, *found)
    return None


def _likelier(*origins: Value) -> Value:
    return max(origins, key=lambda v: (v.op is not None, made_by(v, _EDITS), v.op.index if v.op else 0))


def _pair(op: Op) -> tuple[Value, Value] | None:
    return (op.inputs[0], op.inputs[1]) if len(op.inputs) >= 2 else None


def _dim_argument(failure: Failure, run: Run) -> Mismatch | None:
    op = failure.op
    x, rank = op.inputs[0], len(op.inputs[0].shape)
    if op.name == "permute":
        order = op.argument(1, "dims") if isinstance(op.argument(1, "dims"), tuple) else op.args[1:]
        problem = f"permute was given {len(order)} dimensions, but {shaped(x, run)} has {rank}"
        return Mismatch(problem, "list each dimension once", origin_of_rank(x)) if len(order) != rank else None
    if op.name == "t" and rank > 2:
        return Mismatch(f"t() needs a matrix, but got {shaped(x, run)}", "use `.mT` or `.transpose(a, b)`")
    if op.name in ("getitem", "setitem") and isinstance(index := op.args[1], (tuple, int, slice)):
        used = sum(item is not None and item is not ... for item in index) if isinstance(index, tuple) else 1
        if used > rank:
            problem = f"{words.count(used, 'index', 'indices')} for {shaped(x, run)}, "
            problem += f"which has {words.count(rank, 'dimension')}"
            return Mismatch(problem, "keep the missing dimension, or use fewer indices", origin_of_rank(x))
    room = max(1, rank + (op.name in ("unsqueeze", "stack")))
    given = [op.argument(position) for position in _DIM_POSITIONS.get(op.name, ())]
    given += [op.argument(-1, name) for name in ("dim", "axis", "dim0", "dim1", "start_dim", "end_dim")]
    for dim in (dim for item in given for dim in (item if isinstance(item, tuple) else (item,))):
        if type(dim) is int and not -room <= dim < room:
            problem = f"{op.name} was given dim={dim}, but {shaped(x, run)} has {words.count(rank, 'dimension')}"
            fix = f"keep the missing dimension (index with a slice, or pass keepdim=True), or use a dim below {room}"
            return Mismatch(problem, fix, origin_of_rank(x))
    return None


def _linear(failure: Failure, run: Run) -> Mismatch | None:
    op = failure.op
    x = op.inputs[0]
    if op.name == "linear" and (pair := _pair(op)) and pair[1].shape:
        weight, wanted = pair[1], pair[1].shape[-1]
    elif op.name in ("layer_norm", "rms_norm") and isinstance(normalised := op.argument(1, "normalized_shape"), tuple):
        weight, wanted = op.inputs[-1], normalised[-1]
    else:
        return None
    if not x.shape or x.shape[-1] == wanted:
        return None
    problem = f"{callee(failure)} needs {wanted} features in the last dimension, but {shaped(x, run)} has {x.shape[-1]}"
    if math.prod(x.shape) == wanted:
        fix = f"all of it is one sample of {wanted}: keep the batch dimension, as `x[:1]` or `.unsqueeze(0)` does"
    elif math.prod(x.shape[1:]) == wanted:
        fix = f"flatten each sample first: `{run.name(x)}.flatten(1)`"
    elif wanted in x.shape:
        fix = f"move dimension {x.shape.index(wanted)} to the end: `.transpose({x.shape.index(wanted)}, -1)`"
    else:
        fix = f"build the layer with {x.shape[-1]} input features, or give it {wanted}"
    return Mismatch(problem, fix, _input_or_weight(origin_of_dimension(x, -1), weight), "That size")


def _input_or_weight(origin: Value, weight: Value) -> Value:
    """Blame the layer's own line only when the input's size was not the result of any reshaping."""
    built = origin_of_shape(weight)
    return built if built.op is not None and not made_by(origin, _EDITS) else origin


def _channels(failure: Failure, run: Run) -> Mismatch | None:
    op = failure.op
    if not (pair := _pair(op)) or op.name not in ops.CONVOLUTIONS | {"batch_norm", "group_norm"}:
        return None
    x, weight = pair
    if op.name in ops.CONVOLUTIONS:
        rank, groups = len(weight.shape), op.argument(6, "groups", default=1)
        if len(x.shape) not in (rank - 1, rank):
            problem = f"{callee(failure)} needs {rank} dimensions (batch, channels, ...), but got {shaped(x, run)}"
            return Mismatch(problem, "add or remove the dimension with `unsqueeze` or `squeeze`", origin_of_rank(x))
        wanted, dim = weight.shape[0] if "transpose" in op.name else weight.shape[1] * groups, 1 - rank
    elif len(x.shape) > 1 and weight.shape:
        wanted, dim = weight.shape[0], 1 - len(x.shape)
    else:
        return None
    if x.shape[dim] == wanted:
        if op.name == "batch_norm" and math.prod(x.shape) == wanted:
            problem = f"{callee(failure)} is training, and {shaped(x, run)} has one value per channel"
            return Mismatch(
                problem, "use a larger batch, or call `.eval()`", origin_of_dimension(x, 0), "That batch size"
            )
        return None
    problem = f"{callee(failure)} needs {wanted} channels in dimension {dim + len(x.shape)}, "
    problem += f"but {shaped(x, run)} has {x.shape[dim]}"
    if x.shape[-1] == wanted:
        fix = f"the channels are last; move them forward with `.movedim(-1, {dim})`"
    elif wanted == 1 and len(x.shape) == -dim:
        return Mismatch(problem, "add the channel dimension with `.unsqueeze(1)`", origin_of_rank(x))
    else:
        fix = f"build the layer for {x.shape[dim]} channels, or give it {wanted}"
    origin = origin_of_dimension(x, dim)
    origin = origin if origin.op or x.shape[-1] != wanted else origin_of_shape(x)
    return Mismatch(problem, fix, origin if x.shape[-1] == wanted else _input_or_weight(origin, weight), "That layout")


def _matmul(failure: Failure, run: Run) -> Mismatch | None:
    op = failure.op
    if op.name not in ops.MATMULS or not (pair := _pair(op)):
        return None
    a, b = pair
    for value, rank in zip(
        pair, {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}.get(op.name, ()), strict=False
    ):
        if len(value.shape) != rank:
            problem = f"{op.name} needs {words.count(rank, 'dimension')}, but got {shaped(value, run)}"
            return Mismatch(problem, "use `@`, or restore the dimension", origin_of_rank(value))
    if not a.shape or not b.shape:
        return None
    inner = -2 if len(b.shape) > 1 else -1
    problem = f"cannot multiply {shaped(a, run)} by {shaped(b, run)}"
    if a.shape[-1] == b.shape[inner]:
        dim = _clash(a.shape[:-2], b.shape[:-2])
        if dim is None:
            return None
        origin = _likelier(origin_of_dimension(a, dim - 2), origin_of_dimension(b, dim - 2))
        return Mismatch(f"{problem}: their batch dimensions differ", "give both the same leading dimensions", origin)
    problem += f": the inner sizes are {a.shape[-1]} and {b.shape[inner]}"
    origin = _likelier(origin_of_dimension(a, -1), origin_of_dimension(b, inner))
    flipped = b if a.shape[-1] == b.shape[-1] else a if a.shape[-2:][0] == b.shape[inner] else None
    if flipped is None:
        return Mismatch(
            problem, "make the last size on the left equal the second-to-last on the right", origin, "That size"
        )
    # An earlier transpose may be the mistake. Otherwise one is missing right here.
    turned = origin_of_shape(flipped)
    return Mismatch(
        problem, f"transpose one side: `{run.name(flipped)}.mT`", turned if made_by(turned, _EDITS) else None
    )


def _join(failure: Failure, run: Run) -> Mismatch | None:
    op = failure.op
    if op.name not in ("cat", "stack"):
        return None
    shapes = [value.shape for value in op.inputs]
    usual = op.inputs[shapes.index(max(shapes[:64], key=shapes.count))]
    along = op.argument(1, "dim", "axis", default=0) % max(1, len(usual.shape)) if op.name == "cat" else None
    if op.name == "cat" and not usual.shape:
        return Mismatch(f"cat cannot join scalars such as `{run.name(usual)}`", "use `torch.stack`")
    for other in op.inputs:
        problem = f"{op.name} cannot join {shaped(usual, run)} and {shaped(other, run)}"
        if len(other.shape) != len(usual.shape):
            fewer, more = sorted((usual, other), key=lambda value: len(value.shape))
            origin = origin_of_rank(fewer) if origin_of_rank(fewer).op else origin_of_rank(more)
            return Mismatch(
                f"{problem}: the numbers of dimensions differ",
                f"add the missing one to `{run.name(fewer)}` with `unsqueeze`",
                origin,
            )
        differing = [d for d, (m, n) in enumerate(zip(usual.shape, other.shape, strict=True)) if m != n]
        if wrong := [dim for dim in differing if dim != along]:
            dim = wrong[0]
            origins = (origin_of_dimension(usual, dim), origin_of_dimension(other, dim))
            origin = origins[1] if shapes.count(usual.shape) > shapes.count(other.shape) else _likelier(*origins)
            fix = f"pad or crop dimension {dim} to match" + f", or use `cat` along dim={dim}" * (len(differing) == 1)
            return Mismatch(
                f"{problem}: dimension {dim} is {usual.shape[dim]} and {other.shape[dim]}", fix, origin, "That size"
            )
    return None


def _reshape(failure: Failure, run: Run) -> Mismatch | None:
    op = failure.op
    x = op.inputs[0]
    if op.name not in ("view", "reshape", "view_as", "reshape_as"):
        return None
    given = op.argument(1, "shape", "size", "other")
    sizes = given.shape if isinstance(given, Value) else tuple(given) if isinstance(given, tuple) else op.args[1:]
    if not all(type(size) is int for size in sizes):
        return None
    have, fixed = math.prod(x.shape), abs(math.prod(sizes))
    if fixed == have or (-1 in sizes and fixed and have % fixed == 0):
        return None
    problem = f"{shaped(x, run)} has {have:,} elements, which cannot fill the shape {words.shape(sizes)}"
    origin = provenance.origin_of_size(x)
    resized = origin.op is not None and origin.op.inputs
    return Mismatch(
        problem, "work the sizes out from the tensor, as `.flatten(1)` does", origin if resized else None, "That size"
    )


def _class_loss(failure: Failure, run: Run) -> Mismatch | None:
    if failure.op.name not in ops.CLASS_LOSSES or not (pair := _pair(failure.op)):
        return None
    scores, labels = pair
    wanted = scores.shape[:1] + scores.shape[2:] if len(scores.shape) > 1 else ()
    if labels.shape in (wanted, scores.shape):
        return None
    problem = f"for {shaped(scores, run)}, {failure.op.name} needs labels of shape {words.shape(wanted)}, "
    problem += f"but got {shaped(labels, run)}"
    if labels.shape == scores.shape[:-1]:
        return Mismatch(problem, f"classes go in dimension 1: use `{run.name(scores)}.movedim(-1, 1)`")
    if len(labels.shape) != len(wanted):
        suspect = labels if len(labels.shape) > len(wanted) or origin_of_rank(labels).op else scores
        return Mismatch(problem, "give one class index for each sample", origin_of_rank(suspect))
    dim = next(d for d, (m, n) in enumerate(zip(wanted, labels.shape, strict=True)) if m != n)
    origin = _likelier(origin_of_dimension(scores, dim + (dim > 0)), origin_of_dimension(labels, dim))
    return Mismatch(
        problem, "keep the batch size the same on both sides; `view(-1, ...)` can change it", origin, "That size"
    )


def _clash(a: tuple[int, ...], b: tuple[int, ...]) -> int | None:
    """The last dimension, counted from the right, at which two shapes cannot broadcast."""
    return next((-i for i in range(1, min(len(a), len(b)) + 1) if a[-i] != b[-i] and 1 not in (a[-i], b[-i])), None)


def _broadcast(failure: Failure, run: Run) -> Mismatch | None:
    op = failure.op
    name = op.name.removesuffix("_")
    if name not in ops.ELEMENTWISE_PAIRS | ops.PAIRED_LOSSES | {"copy"}:
        return None
    for a, b in ((a, b) for i, a in enumerate(op.inputs) for b in op.inputs[i + 1 :]):
        small, large = sorted((a, b), key=lambda value: len(value.shape))
        problem = f"{name} cannot combine {shaped(a, run)} with {shaped(b, run)}"
        if (dim := _clash(a.shape, b.shape)) is not None:
            problem += f": lined up from the right, {a.shape[dim]} meets {b.shape[dim]}"
            if (dropped := provenance.dropped_dimension(origin_of_shape(small))) is not None:
                restored = (*small.shape[:dropped], 1, *small.shape[dropped:])
                if _clash(restored, large.shape) is None:
                    return Mismatch(problem, "pass `keepdim=True` to that reduction", origin_of_shape(small))
            if len(small.shape) < len(large.shape):
                for start in range(len(large.shape) - len(small.shape)):
                    if large.shape[start : start + len(small.shape)] == small.shape:
                        index = ", ".join(["..."] + ["None"] * (len(large.shape) - len(small.shape) - start))
                        origin = _likelier(origin_of_shape(small), origin_of_dimension(large, dim))
                        return Mismatch(
                            problem,
                            f"line it up with `{run.name(small)}[{index}]`",
                            origin if made_by(origin, _EDITS) else origin_of_shape(small),
                        )
            origin = _likelier(origin_of_dimension(a, dim), origin_of_dimension(b, dim))
            return Mismatch(problem, "make those sizes equal, or make one of them 1", origin, "That size")
        grows = (
            name != op.name
            and a is op.inputs[0]
            and (len(b.shape) > len(a.shape) or any(m < n for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False)))
        )
        if grows or (name.startswith("binary_cross") and a.shape != b.shape and b is op.inputs[1]):
            origin = _likelier(origin_of_shape(large), origin_of_shape(small)) if grows else origin_of_shape(large)
            need = "in place, the result must keep the left shape" if grows else "the shapes must be equal"
            return Mismatch(
                f"{problem}: {need}",
                "`squeeze` or `unsqueeze` one side",
                origin if origin.op else origin_of_shape(small),
            )
    return None


def _mask_or_assignment(failure: Failure, run: Run) -> Mismatch | None:
    op = failure.op
    x, index = op.inputs[0], op.argument(1)
    if op.name not in ("getitem", "setitem"):
        return None
    if isinstance(index, Value) and index.meta.dtype is torch.bool:
        if index.shape != x.shape[: len(index.shape)]:
            problem = f"the mask {shaped(index, run)} does not match {shaped(x, run)}"
            return Mismatch(
                problem,
                "a mask must match the leading dimensions",
                _likelier(origin_of_shape(index), origin_of_shape(x)),
            )
    elif op.name == "setitem" and failure.error_type is RuntimeError and isinstance(source := op.args[2], Value):
        slot = _sliced_shape(x.shape, index if isinstance(index, tuple) else (index,))
        if slot is not None and (_clash(slot, source.shape) or math.prod(source.shape) > math.prod(slot)):
            problem = f"cannot put {shaped(source, run)} into a part of `{run.name(x)}` with shape {words.shape(slot)}"
            return Mismatch(
                problem,
                "make the slice and the value the same shape",
                _likelier(origin_of_shape(source), origin_of_shape(x)),
            )
    return None


def _sliced_shape(shape: tuple[int, ...], index: tuple[object, ...]) -> tuple[int, ...] | None:
    if not all(type(item) in (int, slice) for item in index):
        return None
    kept = [
        len(range(*item.indices(size))) for item, size in zip(index, shape, strict=False) if isinstance(item, slice)
    ]
    return (*kept, *shape[len(index) :])


def _recurrent(failure: Failure, run: Run) -> Mismatch | None:
    op = failure.op
    if not op.name.endswith("_cell") or len(weights := [v for v in op.inputs if v.is_parameter]) < 2:
        return None
    x, state = op.inputs[:2]
    for value, dim, wanted in (
        (x, -1, weights[0].shape[-1]),
        (state, -1, weights[1].shape[-1]),
        (state, 0, x.shape[0]),
    ):
        if value.shape and value.shape[dim] != wanted:
            problem = f"{callee(failure)} needs {wanted} in dimension {dim} of {shaped(value, run)}"
            return Mismatch(
                problem, "match the cell's sizes and the batch", origin_of_dimension(value, dim), "That size"
            )
    return None


_TESTS: tuple[Callable[[Failure, Run], Mismatch | None], ...] = (
    _dim_argument,
    _linear,
    _channels,
    _matmul,
    _join,
    _reshape,
    _class_loss,
    _broadcast,
    _mask_or_assignment,
    _recurrent,
)
