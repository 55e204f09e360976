"""Follows tensors through a run by weak reference, and remembers a bounded history of how each was made."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from typing import Any

import torch

from .. import _torch_internals as internals
from .._capture.ops import ESCAPES, unseen_constructor
from .._capture.sites import Site
from .._live.walk import best_names, is_tensor
from .records import Meta, Op, Value

MOST_OPS = 10_000
PLAIN = frozenset({int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.Size})
_MOST_ITEMS = 64


# A loop makes the same few again and again. Sharing them spares memory, and the garbage collector.
@lru_cache(maxsize=4096)
def _shared_meta(shape: torch.Size, *rest: Any) -> Meta:
    return Meta(tuple(shape), *rest)


def meta_of(tensor: torch.Tensor) -> Meta:
    try:
        strides = None if tensor.is_contiguous() else tensor.stride()
        return _shared_meta(tensor.shape, tensor.dtype, tensor.device, strides, tensor.requires_grad)
    except (RuntimeError, TypeError):  # Sparse tensors have no strides, nested ones no shape, symbolic sizes no hash.
        shape = () if tensor.is_nested else tuple(tensor.size())
        return Meta(shape, tensor.dtype, tensor.device, None, tensor.requires_grad)


def tensors_among(items: Iterable[Any]) -> list[torch.Tensor]:
    tensors = []
    for item in items:
        kind = type(item)
        if kind is torch.Tensor or issubclass(kind, torch.Tensor):
            tensors.append(item)
        elif kind not in PLAIN and issubclass(kind, (list, tuple)) and _may_hold_tensors(item):
            tensors += tensors_among(item)
    return tensors


def _may_hold_tensors(items: Any) -> bool:
    return len(items) <= _MOST_ITEMS or type(items[0]) not in PLAIN


class _Link(weakref.ref[torch.Tensor]):
    __slots__ = ("name", "value")
    name: str | None
    value: Value | None


class History:
    """Call with torch function overrides off."""

    def __init__(self, variables: Mapping[str, Any], budget: int) -> None:
        self.ops: deque[Op] = deque()
        self.count = 0
        self.constructor: tuple[str, Site] | None = None
        self._fresh: dict[int, Op] = {}  # The running statement's results, by memory.
        self._links: dict[int, _Link] = {}
        self._runs: dict[Site, int] = {}
        self._lasting: set[Op] = set()
        self.learn_names(variables, budget)

    def learn_names(self, variables: Mapping[str, Any], budget: int) -> None:
        for found in best_names(variables, budget).values():
            if is_tensor(found.value):
                link = self._link(found.value)
                link.name = link.name or found.name
                if link.value is None and (op := self._maker_of_parameter(found.value)):
                    self.assign(found.value, op)
                if link.value is not None and link.value.name is None:
                    link.value.name = link.name

    def value_of(self, tensor: torch.Tensor) -> Value:
        link = self._links.get(id(tensor))
        value = link.value if link else None
        if value is None:
            op = self._maker_of_parameter(tensor)
            if op is None and link is None and (constructor := self.constructor or self._constructor_after_escape()):
                op = Op(*constructor, self.count, (), result=meta_of(tensor))
            return self.assign(tensor, op)
        if value.meta.requires_grad != tensor.requires_grad:
            # A custom Function or a write to its base gave it a grad_fn after we saw it.
            value.meta = meta_of(tensor)
        return value

    def _constructor_after_escape(self) -> tuple[str, Site] | None:
        """Inside a function, a new tensor that follows `.numpy()` or `.tolist()` was rebuilt from those values."""
        last = self.ops[-1] if self.ops else None
        if last is None or last.name not in ESCAPES or last.site.code.co_name[0] == "<":
            return None
        called = next(filter(None, map(unseen_constructor, last.site.code.co_names)), None)
        return (called, last.site) if called else None

    def _maker_of_parameter(self, tensor: torch.Tensor) -> Op | None:
        """`nn.Parameter(...)` is not an op, but its memory was just made by one."""
        return self._fresh.get(internals.memory_id(tensor)) if type(tensor) is torch.nn.Parameter else None

    def start_statement(self, constructor: tuple[str, Site] | None) -> None:
        """`constructor` is a call in it that makes a tensor unseen."""
        self.constructor = constructor
        self._fresh.clear()

    def known_value(self, tensor: torch.Tensor) -> Value | None:
        link = self._links.get(id(tensor))
        return link.value if link else None

    def name_of(self, tensor: torch.Tensor) -> str | None:
        link = self._links.get(id(tensor))
        return link.name if link else None

    def assign(self, tensor: torch.Tensor, op: Op | None) -> Value:
        link = self._link(tensor)
        is_parameter = type(tensor) is torch.nn.Parameter
        link.value = Value(meta_of(tensor), op, internals.memory_id(tensor), link.name, is_parameter)
        return link.value

    def bind(self, tensor: torch.Tensor, name: str) -> Value:
        """A variable's name replaces a path such as `batches[0]`, but not another variable's name."""
        value = self.value_of(tensor)
        if value.name is None or (not value.name.isidentifier() and not value.is_parameter):
            value.name = self._links[id(tensor)].name = name
        return value

    def live(self) -> list[tuple[torch.Tensor, Value]]:
        links = list(self._links.values())
        return [(tensor, link.value) for link in links if link.value and (tensor := link()) is not None]

    def forget(self, tensor: torch.Tensor) -> None:
        self._links.pop(id(tensor), None)

    def close(self) -> None:
        self._links.clear()

    def frozen(self, argument: Any, index: bool = False) -> Any:
        """An argument as plain data. Lists become tuples, except in an index, where they mean something else."""
        kind = type(argument)
        if kind in PLAIN:
            return argument
        if issubclass(kind, torch.Tensor):
            return self.value_of(argument)
        if issubclass(kind, (list, tuple)) and len(argument) <= _MOST_ITEMS:
            items = list(map(self.frozen, argument))
            return items if kind is list and index else tuple(items)
        if kind is slice:
            return slice(
                *(part if type(part) in PLAIN else None for part in (argument.start, argument.stop, argument.step))
            )
        return kind

    def add(self, op: Op, memory: int) -> None:
        """Old ops forget their operands, which bounds memory. The first few at each site never do."""
        self.count += 1
        if op.effect in ("new", "copy") and len(self._fresh) < MOST_OPS:
            self._fresh[memory] = op
        self.ops.append(op)
        runs = self._runs[op.site] = self._runs.get(op.site, 0) + 1
        if runs <= 2 and len(self._lasting) < MOST_OPS:
            self._lasting.add(op)
        if len(self.ops) > MOST_OPS and (old := self.ops.popleft()) not in self._lasting:
            old.inputs, old.args, old.kwargs = (), (), None

    def runs_at(self, site: Site) -> int:
        return self._runs.get(site, 0)

    def maker_of(self, node_number: int) -> Op | None:
        """The op that made an autograd node, if it is still remembered."""
        return next((op for op in reversed(self.ops) if op.first_node <= node_number), None)

    def _link(self, tensor: torch.Tensor) -> _Link:
        link = self._links.get(id(tensor))
        if link is None:
            # Python swallows an interrupt that lands in a callback, so this one runs no Python code.
            link = self._links[id(tensor)] = _Link(tensor, partial(self._links.pop, id(tensor)))
            link.name = link.value = None
        return link
