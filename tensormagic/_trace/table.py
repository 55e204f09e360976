"""Builds the line table while the cell runs. A loop folds into its rows as it goes, so memory stays flat."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch

from .. import _torch_internals as internals
from .._capture.sites import Locator, Site
from .._capture.source import resolve
from .._describe.facts import facts_of
from .._describe.phrases import Alias
from .._live.aliases import AliasIndex
from .._live.scope import user_variables
from .._live.storage import fits_storage, is_plain
from .._live.walk import is_module, is_tensor, tensors_in
from .._render import words
from .effects import remarks_on
from .history import History, meta_of
from .records import Meta, Op
from .report import Binding, Call, Line, OpSummary
from .statements import Statement

_MOST_BINDINGS, _MOST_SHAPES, _MOST_CALLS, _MOST_OP_KINDS = 8, 4, 400, 2_000


@dataclass
class _Bound:
    first: Binding
    shapes: list[tuple[int, ...]]  # The first few that differ, then the latest.
    value: float | None = None
    trouble: str = ""


@dataclass(slots=True)
class _OpKind:
    inputs: list[Meta]
    result: Meta | None
    effect: str
    count: int = 1
    varied: bool = False

    def summary(self, site: Site, name: str) -> OpSummary:
        inputs, output = tuple(meta.signature for meta in self.inputs), self.result.signature if self.result else ""
        place = "" if site.in_cell else site.place
        return OpSummary(
            site.expression, place, site.module, name, self.count, inputs, output, self.effect, self.varied
        )


@dataclass
class _Row:
    runs: int = 0
    turn: int = 0  # How many statements had started when it last did.
    ops: int = 0
    bound: dict[str, _Bound] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)
    written: dict[str, None] = field(default_factory=dict)
    gradients: dict[str, None] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    op_kinds: dict[tuple[Site, str], _OpKind] = field(default_factory=dict)


class TableBuilder:
    """Call with torch function overrides off."""

    def __init__(
        self, history: History, locator: Locator, namespace: Callable[[], Mapping[str, Any]], budget: int
    ) -> None:
        self._history = history
        self._locator = locator
        self._namespace = namespace
        self._budget = budget
        self._rows: dict[Statement, _Row] = {}
        self._open_calls: list[tuple[_Row, int, int]] = []
        self._first_op = 0
        self.turn = 0
        self._aliases: AliasIndex | None = None
        self.row = self._no_row = _Row()  # Ops outside any statement go to a row that is never shown.
        self.trouble_in: Callable[[torch.Tensor], str] = lambda tensor: ""

    def runs_of(self, statement: Statement) -> int:
        return self._rows[statement].runs if statement in self._rows else 0

    def last_turn_of(self, statement: Statement) -> int:
        return self._rows[statement].turn if statement in self._rows else 0

    def start(self, statement: Statement) -> None:
        self.row = self._rows.get(statement) or self._rows.setdefault(statement, _Row())
        self.row.runs += 1
        self.turn = self.row.turn = self.turn + 1
        self._first_op = self._history.count

    def add_op(self, op: Op, written: Sequence[torch.Tensor]) -> None:
        row = self.row
        row.ops += 1
        for tensor in written:
            if len(row.written) < 2_000 and (name := self._history.name_of(tensor)):
                row.written[name] = None
        if (kind := row.op_kinds.get((op.site, op.name))) is not None:
            kind.count += 1
            kind.varied |= kind.result != op.result
        elif len(row.op_kinds) < _MOST_OP_KINDS:
            row.op_kinds[op.site, op.name] = _OpKind([value.meta for value in op.inputs[:4]], op.result, op.effect)
            row.remarks.update(remarks_on(op))

    def add_gradients(self, leaves: Callable[[], list[torch.Tensor]]) -> None:
        if self.row.runs <= 2:
            if not all(map(self._history.name_of, leaves())):
                self._history.learn_names(user_variables(self._namespace()), self._budget)
            for leaf in reversed(leaves()):
                if leaf.grad is not None and len(self.row.gradients) < 2_000:
                    self.row.gradients[self._history.name_of(leaf) or f"an unnamed {meta_of(leaf).signature}"] = None

    def end(self) -> None:
        self.row, self._aliases = self._no_row, None  # The index holds the user's tensors.

    def bind_results(self, statement: Statement) -> None:
        row = self.row
        namespace = self._namespace()
        for name, node in statement.targets:
            value = resolve(node, namespace)
            if is_tensor(value):
                self._history.bind(value, name)
                self._bind(row, name, value)
            elif row.runs <= 2 and type(value) not in (int, float, str, type(None)):
                self._bind_members(row, name, value)
        if 0 < len(row.written) <= 2 and not (statement.targets and row.bound):
            for name in row.written:
                if is_tensor(value := namespace.get(name)):
                    self._bind(row, name, value)

    def _bind_members(self, row: _Row, name: str, value: Any) -> None:
        members, _ = tensors_in(value, name, self._budget)
        if members:
            self._history.learn_names({name: value}, self._budget)
        if is_module(value):
            row.remarks[name] = (
                f"{name}: {type(value).__name__} with {words.count(len({id(m.value) for m in members}), 'tensor')}"
            )
        elif not isinstance(value, torch.optim.Optimizer):
            for member in members[:4]:
                self._bind(row, member.name, member.value)
            if len(members) > 4:
                row.remarks[name] = f"{name} holds {len(members) - 4:,} more"

    def _bind(self, row: _Row, name: str, tensor: torch.Tensor) -> None:
        bound = row.bound.get(name)
        if bound is None:
            if len(row.bound) >= _MOST_BINDINGS:
                return
            self._aliases = self._aliases or AliasIndex(user_variables(self._namespace()), self._budget)
            sharers = [Alias(sharer.found.name, sharer.relation) for sharer in self._aliases.sharers(tensor)]
            aliases = tuple(alias for alias in sharers if alias.name != name)[:8]
            first = Binding(name, facts_of(tensor), self._effect(row, name, tensor), aliases)
            bound = row.bound[name] = _Bound(first, [])
        value = self._history.value_of(tensor)
        if (shape := value.meta.shape) not in bound.shapes:
            bound.shapes[_MOST_SHAPES - 1 :] = [shape]
        bound.trouble = self.trouble_in(tensor) or bound.trouble
        if not shape and value.meta.dtype.is_floating_point and tensor.is_cpu and is_plain(tensor):
            just_made = value.op is not None and value.op.index >= self._first_op
            if (just_made or fits_storage(tensor)) and not internals.dispatch_mode_active():
                bound.value = tensor.item()

    def _effect(self, row: _Row, name: str, tensor: torch.Tensor) -> str:
        op = self._history.value_of(tensor).op
        if op is None or op.index < self._first_op:
            return "in place" if name in row.written else "existing"
        if op.name == "from_numpy":
            return "view"
        if op.effect == "write":  # To a temporary, as in `torch.ones(3).mul_(2)`, or to something that was there.
            return "in place" if op.inputs[0].name else "new"
        return "new" if op.effect == "relabel" else op.effect

    def call_started(self, frame: FrameType) -> bool:
        row, code = self.row, frame.f_code
        if len(row.calls) >= _MOST_CALLS:
            return False
        if code is internals.MODULE_CALL_CODE:
            local = frame.f_locals
            module = local["self"]
            name, kind = self._locator.path_of(module), type(module).__name__
            inputs = _signatures([local["args"], local["kwargs"]])
        elif code.co_name not in ("forward", "__init__") and code.co_name[0] != "<" and _is_users(frame):
            # Reading a function's arguments would keep them alive until it returns, so only its result is shown.
            name, kind, inputs = code.co_name + "()", "", ()
        else:
            return False
        self._open_calls.append((row, len(row.calls), self._history.count))
        row.calls.append(Call(len(self._open_calls) - 1, name, kind, inputs, ()))
        return True

    def call_ended(self, result: Any) -> None:
        row, position, ops_before = self._open_calls.pop()
        if self._history.count == ops_before:
            del row.calls[position:]
        else:
            row.calls[position] = replace(row.calls[position], outputs=_signatures(result))

    def lines(
        self, statements: Mapping[int, Statement], raised_in: Statement | None, with_ops: bool
    ) -> tuple[Line, ...]:
        lines = []
        for statement in sorted(set(statements.values()), key=lambda statement: statement.line):
            row = self._rows.get(statement, _Row())
            bindings = tuple(
                replace(b.first, shapes=tuple(b.shapes), value=b.value, trouble=b.trouble) for b in row.bound.values()
            )
            summaries = [kind.summary(*key) for key, kind in row.op_kinds.items()] if with_ops else []
            runs = min(row.runs, 1) if statement.is_header else row.runs
            changed = tuple(name for name in row.written if name not in row.bound)
            lines.append(
                Line(
                    line=statement.line,
                    source=statement.source,
                    runs=runs,
                    op_count=row.ops,
                    tensors=bindings,
                    changed=changed,
                    gradients=tuple(row.gradients),
                    remarks=tuple(row.remarks.values()),
                    raised=statement is raised_in,
                    calls=tuple(row.calls),
                    ops=tuple(summaries),
                )
            )
        return tuple(lines)


def _is_users(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    return "site-packages" not in filename and "dist-packages" not in filename and not filename.startswith("<frozen")


def _signatures(value: Any) -> tuple[str, ...]:
    return tuple(
        meta_of(found.value).signature
        for found in tensors_in(value, "", 50)[0][:3]
        if not any(is_module(s.value) for s in found.lineage())
    )
