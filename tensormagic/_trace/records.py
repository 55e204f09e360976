"""What is kept of a run: values, and the ops between them. None of it refers to a live tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._capture.sites import Site
from .._describe.facts import dtype_name
from .._render import words


class Meta(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] | None  # None when contiguous.
    requires_grad: bool

    @property
    def signature(self) -> str:
        return dtype_name(self.dtype) + words.shape(self.shape)

    @property
    def annotation(self) -> str:
        layout = f"non-contiguous, strides {self.strides}" if self.strides else ""
        device = str(self.device) if self.device.type != "cpu" else ""
        return words.join("  ", self.signature, device, layout, "requires_grad" if self.requires_grad else "")


@dataclass(slots=True, eq=False)
class Value:
    """A tensor between two writes. `op` is None if it was made before the cell."""

    meta: Meta
    op: Op | None
    memory: int  # Shared by the views of one storage.
    name: str | None = None
    is_parameter: bool = False
    used: bool = False  # Whether a later op read it.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.meta.shape

    @property
    def parents(self) -> tuple[Value, ...]:
        return self.op.inputs if self.op else ()

    @property
    def is_leaf(self) -> bool:
        """Whether it requires grad in its own right, as far as the cell shows."""
        is_computed = any(parent.meta.requires_grad for parent in self.parents)
        return self.meta.requires_grad and (self.is_parameter or not is_computed)


@dataclass(slots=True, eq=False)
class Op:
    """One call. In `args` and `kwargs`, tensors are Values and other large objects are just their type."""

    name: str
    site: Site
    index: int
    inputs: tuple[Value, ...]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    grad_enabled: bool = True
    first_node: int = 0  # The number of the first autograd node that it could have made.
    effect: str = "new"  # new, view, copy, write, relabel, or none.
    result: Meta | None = None

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        for name in names:
            if self.kwargs and name in self.kwargs:
                return self.kwargs[name]
        return self.args[position] if 0 <= position < len(self.args) else default


class Needs(NamedTuple):
    """What a module checks about its input."""

    ranks: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    features: int | None = None
    states: tuple[tuple[int, ...], ...] = ()


@dataclass
class Failure:
    """An op that raised, with what was read from its operands at that moment."""

    op: Op
    error_id: int
    error_type: type[BaseException]
    error_text: str
    names: dict[Value, str] = field(default_factory=dict)  # As typed in the failing expression.
    ranges: dict[Value, tuple[float, float]] = field(default_factory=dict)
    leaves: dict[Value, Value] = field(default_factory=dict)  # The leaf that an operand is, or is a view of.
    inference: set[Value] = field(default_factory=set)
    needs: Needs | None = None  # Set when a module refused its input, and no op failed.
    holders: tuple[str, ...] | None = None  # The largest, if it ran out of memory.


def ancestors(*values: Value, most: int = 2_000, stop: Callable[[Value], bool] | None = None) -> Iterator[Value]:
    """The values and everything they were computed from, nearest first, but nothing behind a `stop`."""
    queue = list(dict.fromkeys(values))
    seen = set(queue)
    for value in queue:
        yield value
        for parent in () if stop and stop(value) else value.parents:
            if parent not in seen and len(seen) < most:
                seen.add(parent)
                queue.append(parent)
