"""Tells a listener as each statement of the cell starts and ends, using Python's tracing hook."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch

from .. import _torch_internals as internals
from .._capture.recorder import hide_our_frames
from .._capture.sites import is_plumbing
from .._capture.source import Cell
from .statements import Statement, statements_by_line

# Keeps tracing on without giving torch.compile a Python frame of ours to compile.
_IDLE_TRACER = functools.partial(sys.audit, "tensormagic.idle")


_FUSED = (torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer, torch.nn.MultiheadAttention)
_FUSED_FORWARDS = [kind.forward.__code__ for kind in _FUSED]


class Listener(Protocol):
    wants_calls: bool
    has_seen_enough: bool  # Of this line's optimizer, whose ops are the same at every step.

    def statement_started(self, statement: Statement) -> None: ...
    def statement_ended(self, statement: Statement, completed: bool) -> None: ...
    def call_started(self, frame: FrameType) -> bool: ...
    def call_ended(self, result: Any) -> None: ...
    def step_aside(self, region: str) -> None: ...
    def step_back(self) -> None: ...


def _region_to_leave_alone(frame: FrameType) -> str | None:
    """Under a function mode, torch would recompile the first of these, and take another path through the second."""
    if internals.is_compiled_entry(frame.f_code):
        return "compiled region"
    if frame.f_code in _FUSED_FORWARDS and not (module := frame.f_locals["self"]).training:
        with internals.without_torch_function():
            if not (torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())):
                return f"inside {type(module).__name__}, which may use a fused kernel for inference"
    return None


class LineTracer:
    def __init__(self, cell: Cell, is_root: Callable[[FrameType], bool], listener: Listener) -> None:
        self.statements = statements_by_line(cell)
        self.on_call: Callable[..., Any] = self._on_call  # One object, so that it can be recognised.
        self._cell = cell
        self._is_root = is_root
        self._listener = listener
        self._running: Statement | None = None
        self._raised = False
        self._active = False
        self._files: dict[str, str] = {}

    def start(self, frame: FrameType) -> None:
        self._previous = sys.gettrace(), frame.f_trace
        self._frame: FrameType | None = frame
        self._active = True
        frame.f_trace = self._on_cell_event
        sys.settrace(self.on_call)

    def stop(self) -> bool:
        """Return False if something else, such as a debugger, took tracing over on the way."""
        intact = sys.gettrace() in (self.on_call, _IDLE_TRACER)
        self._active = False
        if intact or sys.gettrace() is None:
            sys.settrace(self._previous[0])
        if self._frame is not None and self._frame.f_trace == self._on_cell_event:
            self._frame.f_trace = self._previous[1]
        self._frame = None
        return intact

    def end_statement(self) -> None:
        statement, self._running = self._running, None
        if statement is not None:
            self._listener.statement_ended(statement, not self._raised)
        self._raised = False

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        kind = self._files.get(code.co_filename)
        if kind is None:
            kind = self._files[code.co_filename] = self._kind_of(code.co_filename)
        if not kind or not self._active:
            return None
        if kind == "cell" and self._is_root(frame):
            return self._on_cell_event
        if kind == "optimizer":
            region = "" if self._listener.has_seen_enough and internals.is_optimizer_routine(frame) else None
        else:
            region = _region_to_leave_alone(frame) if kind == "torch" else None
        if region is not None:
            self._listener.step_aside(region)
            sys.settrace(_IDLE_TRACER)
            frame.f_trace_lines = False
            return self._on_region_event
        if self._listener.wants_calls and self._listener.call_started(frame):
            frame.f_trace_lines = False
            return self._on_call_event
        return None

    def _kind_of(self, filename: str) -> str:
        if filename == self._cell.filename:
            return "cell"
        if not is_plumbing(filename) or filename == internals.MODULE_CALL_CODE.co_filename:
            return "code"
        if filename.endswith("optimizer.py"):
            return "optimizer"
        return "torch" if filename.endswith(("eval_frame.py", "transformer.py", "activation.py")) else ""

    def _on_cell_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        if not self._active:
            return None
        if event == "line":
            statement = self.statements.get(frame.f_lineno)
            if statement is not self._running or (statement and statement.is_one_line_loop):
                self.end_statement()
                self._running = statement
                if statement is not None:
                    self._listener.statement_started(statement)
        elif event == "exception" and not issubclass(arg[0], (StopIteration, StopAsyncIteration)):
            self._raised = True
            hide_our_frames(arg[2])
        elif event == "return" and self._raised and frame is not self._frame:
            sys.settrace(_IDLE_TRACER)  # The cell is over, and tracing would slow the traceback's formatting.
        return self._on_cell_event

    def _on_call_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "return" and self._active:
            self._listener.call_ended(arg)
        return self._on_call_event

    def _on_region_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "return" and self._active:
            sys.settrace(self.on_call)
            self._listener.step_back()
        return self._on_region_event
