"""A `dim`, an order or a new shape that does not suit the tensor."""

from __future__ import annotations

import math

from ...._capture import ops
from ...._render import words
from ...provenance import (
    origin_of_rank,
    origin_of_size,
)
from ...records import Failure, Value
from ...run import Run
from ...story import shaped
from .suspects import Mismatch

_ALONG_ONE_DIM = ops.REDUCTIONS | ops.family("""
    softmax log_softmax cumsum cumprod sort argsort squeeze unbind unsqueeze cat stack gather select index_select flip
""")
# Where each op takes its positional `dim` arguments.
_DIM_POSITIONS = {
    **dict.fromkeys(_ALONG_ONE_DIM, (1,)),
    **dict.fromkeys(("norm", "linalg_norm", "normalize", "topk", "chunk", "split", "cosine_similarity"), (2,)),
    **dict.fromkeys(("transpose", "flatten", "movedim", "swapaxes"), (1, 2)),
}


def dim_argument(failure: Failure, run: Run) -> Mismatch | None:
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


def reshape(failure: Failure, run: Run) -> Mismatch | None:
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
    origin = origin_of_size(x)
    resized = origin.op is not None and origin.op.inputs
    return Mismatch(
        problem, "work the sizes out from the tensor, as `.flatten(1)` does", origin if resized else None, "That size"
    )
