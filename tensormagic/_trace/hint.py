"""The few lines under the traceback of an ordinary cell, read from its frames."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from .. import _torch_internals as internals
from .._capture.sites import OUR_FOLDER, is_plumbing
from .._capture.source import file_label, file_text, named_operands, node_at
from .._describe import phrases
from .._describe.facts import Facts, facts_of
from .._live.scope import frame_namespace
from .._live.walk import is_module, is_tensor
from .._render import words
from .._render.document import Block, Callout, Table, dim, line, spaced
from .._render.report import Report

_MOST_OPERANDS = 6


@dataclass(frozen=True, repr=False)
class Hint(Report):
    place: str
    operands: dict[str, Facts]

    def _records(self) -> Sequence[Any]:
        return [{"name": name, **vars(facts)} for name, facts in self.operands.items()]

    def _document(self) -> Sequence[Block]:
        rows = [(words.clip(name), spaced(phrases.fact_phrases(facts))) for name, facts in self.operands.items()]
        pointer = line(dim("run the cell under %%tensor to find the line that caused this"))
        return [Callout("dim", dim(f"tensors at {self.place}"), [Table("sl", rows), pointer])]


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
    named = dict(named_operands(text, node, frame_namespace(frame)))
    tensors = {name: value for name, value in named.items() if is_tensor(value)}
    for name, module in named.items():
        if is_module(module) and is_tensor(weight := internals.module_members(module)[0].get("weight")):
            tensors[f"{name}.weight"] = weight
    if callers[-1] is not entries[-1]:  # It failed inside torch's Python code, where the real operands have names.
        deepest = entries[-1]
        inner_text = file_text(files[-1])
        inner = node_at(inner_text, deepest.tb_frame.f_code, deepest.tb_lasti, deepest.tb_lineno)
        known = set(map(id, tensors.values()))
        for name, value in named_operands(inner_text, inner, frame_namespace(deepest.tb_frame)) if inner else ():
            if is_tensor(value) and id(value) not in known and not name.endswith("bias"):
                owner = frame_namespace(deepest.tb_frame).get("self")
                tensors[
                    f"{type(owner).__name__ if is_module(owner) else deepest.tb_frame.f_code.co_name}: {name.removeprefix('self.')}"
                ] = value
    if not tensors:
        return None
    with internals.unobserved():
        operands = {name: facts_of(tensor) for name, tensor in list(tensors.items())[:_MOST_OPERANDS]}
    return Hint(f"{file_label(filename, namespace)} line {callers[-1].tb_lineno}", operands)
