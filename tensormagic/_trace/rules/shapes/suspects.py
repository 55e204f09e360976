"""What every shape test gives back, and how it chooses between two suspects."""

from __future__ import annotations

from typing import NamedTuple

from ...._capture import ops
from ...provenance import made_by
from ...records import Op, Value

# Ops whose job is to change a shape. Between two suspects, these are likelier than a layer or a factory.
EDITS = ops.RESHAPES | ops.TRANSPOSES | ops.REDUCTIONS | {"getitem", "cat", "stack", "narrow", "pad", "chunk", "split"}


class Mismatch(NamedTuple):
    problem: str
    fix: str
    origin: Value | None = None  # None blames the failing op itself.
    what: str = "That shape"


def likelier(*origins: Value) -> Value:
    return max(origins, key=lambda v: (v.op is not None, made_by(v, EDITS), v.op.index if v.op else 0))


def first_two(op: Op) -> tuple[Value, Value] | None:
    return (op.inputs[0], op.inputs[1]) if len(op.inputs) >= 2 else None


def clash(a: tuple[int, ...], b: tuple[int, ...]) -> int | None:
    """The last dimension, counted from the right, at which two shapes cannot broadcast."""
    return next((-i for i in range(1, min(len(a), len(b)) + 1) if a[-i] != b[-i] and 1 not in (a[-i], b[-i])), None)
