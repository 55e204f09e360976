"""Where an op was called from: the cell's line, the exact source span, and the module that was running."""

from __future__ import annotations

import dis
import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy
import torch

from .. import _torch_internals as internals
from .._live.modules import module_paths, submodules
from .._live.scope import user_variables
from .._render.findings import Finding, Severity, Step
from .._render.words import clip, join
from .source import Cell, file_label, file_text, node_at, source_of

_TORCH = os.path.dirname(torch.__file__) + os.sep
OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = (_TORCH, OUR_FOLDER, os.path.dirname(numpy.__file__) + os.sep)
_CODE, _SKIPPED, _OPTIMIZER, _OURS = range(4)
_MOST_SEARCHES = 50


def is_plumbing(filename: str) -> bool:
    """Whether a file is torch's, NumPy's or ours, and so never the place to point at."""
    return filename.startswith(_PLUMBING)


@dataclass(eq=False)
class Site:
    """One place that calls ops. There is one object for each, so sites compare by identity."""

    line: int  # In the cell: the op's own line, or the line that called deeper.
    module: str  # Such as model.h.0.attn, or empty.
    in_optimizer: bool
    cell: Cell = field(repr=False)
    label: str  # The file, such as In[3] or model.py.
    code: CodeType = field(repr=False)
    offset: int
    file_line: int

    @property
    def in_cell(self) -> bool:
        return self.code.co_filename == self.cell.filename and self.file_line == self.line

    @property
    def is_assignment(self) -> bool:
        """Whether the user wrote `x[...] = ...` here, and did not just call something that does."""
        return self.offset >= 0 and dis.opname[self.code.co_code[self.offset]] == "STORE_SUBSCR"

    @property
    def text(self) -> str:
        return self.cell.text if self.code.co_filename == self.cell.filename else file_text(self.code.co_filename)

    @property
    def source_line(self) -> str:
        return Cell("", self.text).line(self.file_line).strip()

    @property
    def expression(self) -> str:
        """The call or operator as the user typed it."""
        node = node_at(self.text, self.code, self.offset, self.file_line) if self.offset >= 0 else None
        return clip(source_of(self.text, node) if node else self.source_line)

    @property
    def place(self) -> str:
        separator = ":" if self.label.endswith(".py") else " line "
        return f"{self.label}{separator}{self.file_line}"

    @property
    def location(self) -> str:
        return f"{self.place}: {self.source_line}" if self.source_line else self.place

    @property
    def words(self) -> str:
        """'line 3', or 'line 3 (in model.fc, model.py:88)'."""
        if self.in_cell:
            return f"line {self.line}"
        return f"line {self.line} (in {join(', ', self.module, self.place)})"

    def step(self, remark: str) -> Step:
        return Step(str(self.line) if self.in_cell else self.place, self.source_line, remark)


def finding_at(
    site: Site | None, kind: str, severity: Severity, message: str, fix: str, steps: tuple[Step, ...] = ()
) -> Finding:
    line, location = (site.line, site.location) if site else (None, None)
    return Finding(kind, severity, message, fix, line, location, steps)


class Locator:
    """Turns a stack into a Site by reading frames. There are no hooks, so an exception leaves nothing stale."""

    def __init__(
        self,
        cell: Cell,
        is_root: Callable[[FrameType], bool],
        namespace: Callable[[], Mapping[str, Any]],
        budget: int,
    ) -> None:
        self.cell = cell
        self._is_root = is_root
        self._namespace = namespace
        self._budget = budget
        self._kinds: dict[str, int] = {}
        self._labels: dict[str, str] = {}
        self._sites: dict[tuple[Any, ...], Site] = {}
        self._paths: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._searches_left = _MOST_SEARCHES

    def locate(self, frame: FrameType | None) -> Site | None:
        """None for an op that did not come from the cell."""
        kinds, cell = self._kinds, self.cell
        caller = callee = module_frame = None
        line, in_optimizer = 0, False
        while frame is not None:
            code = frame.f_code
            filename = code.co_filename
            kind = kinds.get(filename)
            if kind is None:
                kind = kinds[filename] = _kind_of(filename)
            if kind == _CODE:
                caller = caller or frame
                if filename == cell.filename:
                    if not line and cell.first <= frame.f_lineno <= cell.last:
                        line = frame.f_lineno
                    if self._is_root(frame):
                        break
            elif kind == _OURS:
                if self._is_root(frame):  # A function that we call for the user, which may be all torch's own code.
                    caller = caller or callee
                    break
            elif kind == _OPTIMIZER:
                in_optimizer = True
            elif module_frame is None and code is internals.MODULE_CALL_CODE:
                module_frame = frame
            callee, frame = frame, frame.f_back
        if frame is None or caller is None:
            return None
        path = self.path_of(module_frame.f_locals["self"]) if module_frame else ""
        key = (id(caller.f_code), caller.f_lasti, line, path, in_optimizer)
        if (site := self._sites.get(key)) is None:
            code, own_line = caller.f_code, caller.f_lineno
            label = self.label(code.co_filename)
            site = Site(line or own_line, path, in_optimizer, cell, label, code, caller.f_lasti, own_line)
            self._sites[key] = site
        return site

    def line_site(self, line: int) -> Site:
        """A site for a whole line of the cell, for things that happen outside any op."""
        if (line,) not in self._sites:
            code = compile("", self.cell.filename, "exec")
            self._sites[line,] = Site(line, "", False, self.cell, self.label(self.cell.filename), code, -1, line)
        return self._sites[line,]

    def lines_seen(self) -> set[int]:
        return {site.line for site in self._sites.values()}

    def label(self, filename: str) -> str:
        if filename not in self._labels:
            self._labels[filename] = file_label(filename, self._namespace())
        return self._labels[filename]

    def path_of(self, module: torch.nn.Module) -> str:
        known = self._paths.get(id(module))
        if known is None or known[0]() is not module:
            if self._searches_left:  # A loop that builds a module at every step must not search at every step.
                self._searches_left -= 1
                for path, held in module_paths(user_variables(self._namespace()), self._budget).items():
                    self._paths[id(held)] = (weakref.ref(held), path)
            known = self._paths.get(id(module))
            if known is None or known[0]() is not module:
                self._name_after_class(module)
                known = self._paths[id(module)]
        return known[1]

    def forget_modules(self) -> None:
        """For a new run, on new copies."""
        self._paths.clear()
        self._searches_left = _MOST_SEARCHES

    def _name_after_class(self, module: torch.nn.Module) -> None:
        for path, member in submodules(module, type(module).__name__):
            if (known := self._paths.get(id(member))) is None or known[0]() is not member:
                self._paths[id(member)] = (weakref.ref(member), path)


def _kind_of(filename: str) -> int:
    if filename.startswith(os.path.join(_TORCH, "optim", "")):
        return _OPTIMIZER
    if filename.startswith(OUR_FOLDER):
        return _OURS
    return _SKIPPED if is_plumbing(filename) else _CODE
