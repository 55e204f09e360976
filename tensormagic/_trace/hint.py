"""The few lines under the traceback of an ordinary cell, read from its frames."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from .. import _torch_internals as internals
from .._capture.sites import OUR_FOLDER, is_plumbing
from .._capture.source import file_label, file_text, named_operands, node_at, resolve
from .._describe import phrases
from .._describe.facts import Facts, facts_of
from .._live.scope import frame_namespace
from .._live.walk import is_module, is_tensor
from .._render import words
from .._render.document import Block, Callout, Table, dim, line
from .._render.report import Report

_MOST_OPERANDS = 6


@dataclass(frozen=True, repr=False)
class Hint(Report):
    place: str
    operands: dict[str, Facts]

    def _records(self) -> Sequence[Any]:
        return [{"name": name, **vars(facts)} for name, facts in self.operands.items()]

    def _document(self) -> Sequence[Block]:
        rows = [(words.clip(name), line(*phrases.fact_phrases(facts))) for name, facts in self.operands.items()]
        pointer = line(dim("run the cell under %%tensor to find the line that caused this"))
        return [Callout("dim", dim(f"tensors at {self.place}"), [Table("sl", rows), pointer])]


@internals.interrupt_safe
def hint_for(error: BaseException, namespace: Mapping[str, Any]) -> Hint | None:
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    files = [entry.tb_frame.f_code.co_filename for entry in entries]
    callers = [entry for entry, file in zip(entries, files, strict=True) if not is_plumbing(file)]
    if not callers or any(file.startswith(OUR_FOLDER) for file in files):
        return None
    frame, filename = callers[-1].tb_frame, callers[-1].tb_frame.f_code.co_filename
    text = file_text(filename)
    node = node_at(text, frame.f_code, callers[-1].tb_lasti, callers[-1].tb_lineno)
    if node is None or isinstance(node, ast.Raise):
        return None
    variables = frame_namespace(frame)
    # Python raises these too, so they count only from inside torch, or with a tensor as a direct operand.
    parts = [getattr(part, "value", part) for part in ast.iter_child_nodes(node)]
    is_direct = any(
        isinstance(part, ast.AST) and is_tensor(resolve(part, variables))
        for part in (*parts, *ast.iter_child_nodes(node))
    )
    if not (isinstance(error, RuntimeError) or is_direct or callers[-1] is not entries[-1]):
        return None
    named = dict(named_operands(text, node, variables))
    tensors = {name: value for name, value in named.items() if is_tensor(value)}
    for name, module in named.items():
        if is_module(module) and is_tensor(weight := internals.module_members(module)[0].get("weight")):
            tensors[f"{name}.weight"] = weight
    if callers[-1] is not entries[-1]:
        known = set(map(id, tensors.values()))
        tensors |= {name: value for name, value in _operands_inside_torch(entries[-1]) if id(value) not in known}
    if not tensors:
        return None
    with internals.unobserved():
        operands = {name: facts_of(tensor) for name, tensor in list(tensors.items())[:_MOST_OPERANDS]}
    return Hint(f"{file_label(filename, namespace)} line {callers[-1].tb_lineno}", operands)


def _operands_inside_torch(entry: TracebackType) -> list[tuple[str, Any]]:
    """In torch's own Python code, an operand that the user wrote as an expression has a name."""
    code, namespace = entry.tb_frame.f_code, frame_namespace(entry.tb_frame)
    text = file_text(code.co_filename)
    node = node_at(text, code, entry.tb_lasti, entry.tb_lineno)
    owner = type(namespace["self"]).__name__ if is_module(namespace.get("self")) else code.co_name
    return [
        (f"{name.removeprefix('self.')} of {owner}", value)
        for name, value in (named_operands(text, node, namespace) if node else ())
        if is_tensor(value) and not name.endswith("bias")
    ]
