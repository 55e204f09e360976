"""The recorder sees each torch call as the user wrote it, names it and places it. Subclasses decide what to keep."""

from __future__ import annotations

import sys
import warnings
from bisect import bisect_right
from collections.abc import Callable, Container, Sequence
from types import TracebackType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function

from .. import _torch_internals as internals
from .ops import name_of
from .sites import OUR_FOLDER, Locator, Site

_MOST_PLACED = 100_000


class Placement(NamedTuple):
    """The call that made the autograd nodes numbered from `first` up to `end`."""

    first: int
    end: int
    name: str
    site: Site


class Constant(NamedTuple):
    """An operand that needs no gradient."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    value: float | None  # Of a scalar that has not changed since.


class Placements:
    """Which call made each autograd node. Only the latest calls are kept."""

    def __init__(self) -> None:
        self._calls: list[Placement] = []

    def add(self, first: int, name: str, site: Site) -> None:
        if (end := internals.next_node_number()) > first:
            self._calls.append(Placement(first, end, name, site))
            if len(self._calls) > _MOST_PLACED:
                del self._calls[: _MOST_PLACED // 2]

    def of(self, number: int) -> Placement | None:
        at = bisect_right(self._calls, number, key=lambda call: call.first)
        return self._calls[at - 1] if at and number < self._calls[at - 1].end else None


class Recorder(TorchFunctionMode):
    def __init__(self, locator: Locator) -> None:
        super().__init__()
        self.locator = locator
        self.placements = Placements()
        self.is_placing = True
        self.ignored: Container[str] = ()  # Ops to let through unseen.
        self.tracer: Callable[..., Any] | None = None  # A line tracer to pause while we work.
        self._running: Site | None = None

    def start(self) -> None:
        self._show_warning, warnings.showwarning = warnings.showwarning, self._relocate_warning
        self.resume()

    def resume(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]

    def pause(self) -> None:
        internals.remove_function_mode(self)

    def stop(self) -> None:
        self.pause()
        if warnings.showwarning == self._relocate_warning:
            warnings.showwarning = self._show_warning

    def run(self, func: Callable[..., Any], name: str, site: Site, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make the call and return its result."""
        return func(*args, **kwargs)

    def constant_operands(self) -> dict[int, list[Constant]]:
        """The operands that need no gradient, by a placement's first node."""
        return {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Before Python 3.12, a tracer halves the speed of every frame and is cheap to switch off.
        pause = _PAUSING_PAYS and self.tracer is not None and sys.gettrace() is self.tracer
        if pause:
            sys.settrace(None)
        try:
            name = name_of(func)
            site = name and name not in self.ignored and self.locator.locate(sys._getframe(1))
            if not name or not site:
                return func(*args, **(kwargs or {}))
            self._running = site
            if not self.is_placing:
                return self.run(func, name, site, args, kwargs or {})
            first = internals.next_node_number()
            result = self.run(func, name, site, args, kwargs or {})
            self.placements.add(first, name, site)
            return result
        finally:
            if pause and sys.gettrace() is None:
                sys.settrace(self.tracer)

    def _relocate_warning(
        self, message: Any, category: Any, filename: str, lineno: int, *rest: Any, **named: Any
    ) -> None:
        """torch credits a warning to its caller, which is now us. Give it back to the user's line."""
        if filename.startswith(OUR_FOLDER) and self._running:
            filename, lineno = self._running.code.co_filename, self._running.file_line
        self._show_warning(message, category, filename, lineno, *rest, **named)


_PAUSING_PAYS = sys.version_info < (3, 12)


def hide_our_frames(traceback: TracebackType | None) -> None:
    """Relink a traceback, below its first entry, to read as it would have without a recorder."""
    kept: list[TracebackType] = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if kept and code is handle_torch_function.__code__:
            callee = traceback.tb_next
            if callee and callee.tb_frame.f_code.co_filename.startswith(OUR_FOLDER) and len(kept) > 1:
                kept.pop()  # A function written in Python is entered twice: once to reach the mode, once from it.
        elif not kept or not code.co_filename.startswith(OUR_FOLDER):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry, following in zip(kept, [*kept[1:], None], strict=False):
        entry.tb_next = following
