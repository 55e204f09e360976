"""The statements of a cell, as the rows of the line table."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from .._capture.ops import unseen_constructor
from .._capture.source import Cell, parse, source_of

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_OWN_SCOPE = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(eq=False)
class Statement:
    """Everything that starts on one line. A compound statement is just its header."""

    line: int
    source: str
    targets: list[tuple[str, ast.expr]] = field(default_factory=list)  # What it binds, as typed.
    mutated: list[tuple[str, ast.expr]] = field(default_factory=list)  # `a` in `a[i] = x`, `a += x` and `a.f(x)`.
    constructor: str | None = None  # A call that makes a tensor unseen by the recorder.
    is_header: bool = False
    is_one_line_loop: bool = False
    reads: set[str] = field(default_factory=set)  # The variables that it mentions.


def statements_by_line(cell: Cell) -> dict[int, Statement]:
    """Maps every line of a statement to that statement."""
    by_line: dict[int, Statement] = {}
    for node in _statements(parse(cell.text), cell):
        body = getattr(node, "body", None)
        is_compound = body is not None or isinstance(node, ast.Match)
        parts = [] if isinstance(node, _DEFINITIONS) else list(_own_nodes(node))
        last = max((getattr(part, "end_lineno", 0) for part in parts[is_compound:]), default=0)
        statement = by_line.get(node.lineno)
        if statement is None:
            statement = Statement(node.lineno, cell.line(node.lineno).rstrip(), is_header=is_compound)
            if last > node.lineno:
                statement.source += " ..."
        statement.is_one_line_loop |= isinstance(node, _LOOPS) and node.body[0].lineno == node.lineno
        _read(statement, parts, cell.text)
        by_line.update(dict.fromkeys(range(node.lineno, max(node.lineno, last) + 1), statement))
    return by_line


def _statements(parent: ast.AST, cell: Cell) -> Iterator[ast.stmt]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt) and cell.first <= node.lineno <= cell.last:
            yield node
            if isinstance(node, _DEFINITIONS):
                continue
        if isinstance(node, (ast.stmt, ast.ExceptHandler, ast.match_case)):
            yield from _statements(node, cell)


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (ast.stmt, ast.ExceptHandler, ast.match_case)):
            yield from _own_nodes(child)


def _read(statement: Statement, parts: list[ast.AST], text: str) -> None:
    statement.reads |= {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)}
    inner = {id(child) for part in parts if isinstance(part, _OWN_SCOPE) for child in ast.walk(part)}
    for part in parts:
        if isinstance(part, ast.Call):
            called = getattr(part.func, "attr", None) or getattr(part.func, "id", "")
            statement.constructor = unseen_constructor(called) or statement.constructor
        if id(part) in inner:
            continue
        if isinstance(part, (ast.Name, ast.Attribute, ast.Subscript)) and isinstance(part.ctx, ast.Store):
            statement.targets.append((source_of(text, part), part))
            if isinstance(part, ast.Subscript):
                statement.mutated.append((source_of(text, part.value), part.value))
        elif isinstance(part, ast.AugAssign):
            statement.mutated.append((source_of(text, part.target), part.target))
        elif isinstance(part, ast.Expr) and isinstance(call := part.value, ast.Call):
            written = [keyword.value for keyword in call.keywords if keyword.arg == "out"]
            while isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Call):
                call = call.func.value  # `t` in `t.sub_(1).div_(2)`
            written += [call.func.value] if isinstance(call.func, ast.Attribute) else []
            statement.mutated += [(source_of(text, target), target) for target in written]
