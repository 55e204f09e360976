"""Operands whose sizes must agree: products, joins, and scores with their labels."""

from __future__ import annotations

from ...._capture import ops
from ...._render import words
from ...provenance import (
    made_by,
    origin_of_dimension,
    origin_of_rank,
    origin_of_shape,
    origin_of_size,
)
from ...records import Failure, Value
from ...run import Run
from ...story import receiver, shaped
from .suspects import EDITS, Mismatch, clash, first_two, likelier

_RANKS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}


def matmul(failure: Failure, run: Run) -> Mismatch | None:
    op = failure.op
    if op.name not in ops.MATMULS or not (pair := first_two(op)):
        return None
    a, b = pair
    for value, rank in zip(pair, _RANKS.get(op.name, ()), strict=False):
        if len(value.shape) != rank:
            problem = f"{op.name} needs {words.count(rank, 'dimension')}, but got {shaped(value, run)}"
            return Mismatch(problem, "use `@`, or restore the dimension", origin_of_rank(value))
    if not a.shape or not b.shape:
        return None
    inner = -2 if len(b.shape) > 1 else -1
    problem = f"cannot multiply {shaped(a, run)} by {shaped(b, run)}"
    if a.shape[-1] == b.shape[inner]:
        dim = clash(a.shape[:-2], b.shape[:-2])
        if dim is None:
            return None
        origin = likelier(origin_of_dimension(a, dim - 2), origin_of_dimension(b, dim - 2))
        return Mismatch(f"{problem}: their batch dimensions differ", "give both the same leading dimensions", origin)
    problem += f": the inner sizes are {a.shape[-1]} and {b.shape[inner]}"
    origin = likelier(origin_of_dimension(a, -1), origin_of_dimension(b, inner))
    flipped = b if a.shape[-1] == b.shape[-1] else a if a.shape[-2:][0] == b.shape[inner] else None
    if flipped is None:
        return Mismatch(
            problem, "make the last size on the left equal the second-to-last on the right", origin, "That size"
        )
    # An earlier transpose may be the mistake. Otherwise one is missing right here.
    turned = origin_of_shape(flipped)
    return Mismatch(
        problem, f"transpose one side: `{receiver(flipped, run)}.mT`", turned if made_by(turned, EDITS) else None
    )


def join(failure: Failure, run: Run) -> Mismatch | None:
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
            fix = f"add the missing one to `{run.name(fewer)}` with `unsqueeze`"
            return Mismatch(f"{problem}: the numbers of dimensions differ", fix, origin)
        differing = [d for d, (m, n) in enumerate(zip(usual.shape, other.shape, strict=True)) if m != n]
        if wrong := [dim for dim in differing if dim != along]:
            dim = wrong[0]
            origins = (origin_of_dimension(usual, dim), origin_of_dimension(other, dim))
            origin = origins[1] if shapes.count(usual.shape) > shapes.count(other.shape) else likelier(*origins)
            fix = f"pad or crop dimension {dim} to match"
            if len(differing) == 1:
                fix += f", or use `cat` along dim={dim}"
            return Mismatch(
                f"{problem}: dimension {dim} is {usual.shape[dim]} and {other.shape[dim]}", fix, origin, "That size"
            )
    return None


def class_loss(failure: Failure, run: Run) -> Mismatch | None:
    if failure.op.name not in ops.CLASS_LOSSES or not (pair := first_two(failure.op)):
        return None
    scores, labels = pair
    wanted = scores.shape[:1] + scores.shape[2:] if len(scores.shape) > 1 else ()
    if labels.shape in (wanted, scores.shape):
        return None
    problem = f"for {shaped(scores, run)}, {failure.op.name} needs labels of shape {words.shape(wanted)}, "
    problem += f"but got {shaped(labels, run)}"
    if labels.shape == scores.shape[:-1]:
        return Mismatch(problem, f"classes go in dimension 1: use `{receiver(scores, run)}.movedim(-1, 1)`")
    for dim, size in enumerate(labels.shape):
        if size == 1 and labels.shape[:dim] + labels.shape[dim + 1 :] == wanted:
            fix = f"drop the extra dimension: `{receiver(labels, run)}.squeeze({dim})`"
            return Mismatch(problem, fix, origin_of_dimension(labels, dim))
    if len(labels.shape) != len(wanted):
        suspect = labels if len(labels.shape) > len(wanted) or origin_of_rank(labels).op else scores
        return Mismatch(problem, "give one class index for each sample", origin_of_rank(suspect))
    dim = next(d for d, (m, n) in enumerate(zip(wanted, labels.shape, strict=True)) if m != n)
    origins = origin_of_dimension(scores, dim + (dim > 0), labels.shape[dim]), origin_of_dimension(labels, dim)
    # Flattening tokens into one batch is routine, so look behind it for a slice that only one side got.
    slices = [cut for cut in map(origin_of_size, filter(_is_flattened, origins)) if made_by(cut, {"getitem"})]
    origin = likelier(*(slices if all(map(_is_flattened, origins)) and slices else origins))
    return Mismatch(problem, "keep the batch dimension first, and the same size on both sides", origin, "That size")


def _is_flattened(value: Value) -> bool:
    return made_by(value, ops.RESHAPES) and (len(value.shape) == 1 or value.shape[-1:] == value.parents[0].shape[-1:])
