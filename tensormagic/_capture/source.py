"""Source text: the block of code being watched, and the expression behind a bytecode position."""

from __future__ import annotations

import ast
import linecache
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import Any

import torch

from .._live.walk import attributes, is_module, is_tensor
from .._torch_internals import module_members


@dataclass(frozen=True)
class Cell:
    """The lines that the user asked about: a notebook cell, a `with` block or a function."""

    filename: str
    text: str  # The whole file, so that line numbers need no offset.
    first: int = 1
    last: int = 1 << 30
    typed: str = ""  # As the user typed it, where magics were rewritten to Python.

    def line(self, number: int) -> str:
        lines = self.text.split("\n")
        if len(typed := self.typed.rstrip("\n").split("\n")) == len(self.text.rstrip("\n").split("\n")) > 1:
            lines = typed
        return lines[number - 1] if 0 < number <= len(lines) else ""

    def lines_in(self, error: BaseException) -> list[int]:
        """Its lines in a traceback, outermost first."""
        steps = traceback.walk_tb(error.__traceback__)
        return [n for frame, n in steps if frame.f_code.co_filename == self.filename and self.first <= n <= self.last]


def file_text(filename: str) -> str:
    return "".join(linecache.getlines(filename))


def file_label(filename: str, namespace: Mapping[str, Any]) -> str:
    """'In[3]' for a notebook cell, and the base name for a file."""
    inputs = namespace.get("_ih")
    if (type(inputs) is list and not os.path.exists(filename)) or "ipykernel_" in filename:
        if match := re.match(r"<(?:ipython-input|cell)-(\d+)", filename):
            return f"In[{match[1]}]"
        text = file_text(filename).strip()
        for number, source in reversed(list(enumerate(inputs or ()))):
            if source.strip() == text:
                return f"In[{number}]"
        return "a cell"
    return os.path.basename(filename)


@lru_cache(maxsize=16)
def parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _span(code: CodeType, offset: int) -> tuple[int, int, int, int] | None:
    """First line, last line, first column and last column. Python 3.10 does not record them."""
    positions = getattr(code, "co_positions", None)
    span = next(islice(positions(), offset // 2, None), None) if positions else None
    return None if span is None or None in span else span


def node_at(text: str, code: CodeType, offset: int, line: int) -> ast.AST | None:
    """The expression that an instruction belongs to; failing that, the simple statement on its line."""
    span = _span(code, offset)
    statement: ast.AST | None = None
    stack: list[Any] = [parse(text)]
    exact = None
    while stack:
        node = stack.pop()
        if hasattr(node, "end_lineno"):
            if not node.lineno <= line <= node.end_lineno:
                continue
            # A method call that spans lines starts, for Python, at the method's name. Its end is still exact.
            if span and (node.end_lineno, node.end_col_offset) == (span[1], span[3]):
                starts_here = (node.lineno, node.col_offset) == (span[0], span[2])
                if starts_here or (isinstance(node, ast.Call) and node.lineno < span[0]):
                    exact = node
            if isinstance(node, ast.stmt) and not hasattr(node, "body"):
                statement = node
        stack.extend(ast.iter_child_nodes(node))
    if exact is None and isinstance(statement, (ast.Assign, ast.Expr, ast.Return)):
        return statement.value
    return exact or statement


def source_of(text: str, node: ast.AST) -> str:
    """A node's text as it was typed, on one line."""
    first, last, start, end = (getattr(node, key) for key in ("lineno", "end_lineno", "col_offset", "end_col_offset"))
    if first != last:
        return ast.unparse(node).split("\n")[0]
    line: str = text.split("\n")[first - 1]
    return line.encode()[start:end].decode()


def resolve(node: ast.AST, namespace: Mapping[str, Any]) -> Any:
    """The object behind `a.b[0]`, if it can be had without running any code. Otherwise None."""
    if isinstance(node, ast.Name):
        return namespace.get(node.id)
    if isinstance(node, ast.Attribute) and (owner := resolve(node.value, namespace)) is not None:
        if type(owner) is torch.Tensor:
            return vars(owner).get(node.attr)
        for members in (*(module_members(owner) if is_module(owner) else ()), attributes(owner)):
            if node.attr in members:
                return members[node.attr]
    if isinstance(node, ast.Subscript):
        owner = resolve(node.value, namespace)
        key = node.slice.value if isinstance(node.slice, ast.Constant) else resolve(node.slice, namespace)
        if type(key) in (int, str) and issubclass(type(owner), dict):
            return dict.get(owner, key)
        if type(key) in (int, str) and is_module(owner):  # Sequential, ModuleList, ModuleDict and their like.
            members = {name: member for group in module_members(owner) for name, member in group.items()}
            if type(key) is int and -len(members) <= key < len(members):
                return list(members.values())[key]
            return members.get(str(key))
        if type(key) is int and type(owner) in (list, tuple) and -len(owner) <= key < len(owner):
            return owner[key]
    return None


def named_operands(text: str, node: ast.AST, namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The tensors and modules that an expression names, left to right, with the names as typed."""
    value = resolve(node, namespace)
    if is_tensor(value) or is_module(value):
        yield source_of(text, node), value
    else:
        for child in ast.iter_child_nodes(node):
            yield from named_operands(text, child, namespace)
