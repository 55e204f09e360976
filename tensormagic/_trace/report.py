"""The report of a trace: findings first, then a row for each line."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from .._describe import phrases
from .._describe.facts import Facts
from .._describe.phrases import Alias
from .._render import words
from .._render.document import Block, Fold, Inline, Span, Table, dim, line, more_rows, strong
from .._render.findings import Finding, finding_blocks
from .._render.report import DISPLAY_ONLY, Report


@dataclass(frozen=True)
class Binding:
    """A tensor that a line bound or changed. `facts` are from its first run, and `value` from its last.

    `effect` is new, view, copy, in place, or existing (another name for a tensor that was already there).
    """

    name: str
    facts: Facts
    effect: str
    aliases: tuple[Alias, ...]
    shapes: tuple[tuple[int, ...], ...] = ()
    value: float | None = None
    trouble: str = ""


@dataclass(frozen=True)
class Call:
    depth: int
    name: str
    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class OpSummary:
    expression: str
    place: str
    module: str
    name: str
    count: int
    inputs: tuple[str, ...]
    output: str
    effect: str
    varied: bool  # The shapes are those of its first run.


@dataclass(frozen=True)
class Line:
    line: int
    source: str
    runs: int
    op_count: int
    tensors: tuple[Binding, ...]
    changed: tuple[str, ...]
    gradients: tuple[str, ...]
    remarks: tuple[str, ...]
    raised: bool
    calls: tuple[Call, ...]
    ops: tuple[OpSummary, ...]


@dataclass(repr=False)
class TraceReport(Report):
    """Filled in when the trace ends. `unwatched` lists what could not be seen or checked."""

    findings: list[Finding] = field(default_factory=list)
    lines: tuple[Line, ...] = ()
    op_count: int = 0
    error: str | None = None
    unwatched: tuple[str, ...] = ()
    finished: bool = False
    graph: Report | None = None
    max_rows: int = field(default=40, metadata=DISPLAY_ONLY)

    def _records(self) -> Sequence[Any]:
        records = []
        for row in self.lines:
            common = {"line": row.line, "source": row.source.strip(), "runs": row.runs, "ops": row.op_count}
            remarks = {"remarks": "; ".join(_line_remarks(row))}
            records += [common | _binding_record(binding) | remarks for binding in row.tensors] or [common | remarks]
        return records

    def _document(self) -> Sequence[Block]:
        if not self.finished:
            return [line(dim("this trace is still running"))]
        blocks = finding_blocks(self.findings)
        shown = self._lines_worth_showing()
        sources = textwrap.dedent("\n".join(row.source for row in shown)).split("\n")
        rows = [cells for row, source in zip(shown, sources, strict=False) for cells in self._table_rows(row, source)]
        blocks.append(Table("rsrsl", rows))
        blocks += more_rows(len(self.lines) - len(shown), "lines")
        blocks += [_calls_fold(row, self.max_rows) for row in shown if len(row.calls) > 1][:8]
        blocks += [_ops_fold(row, self.max_rows) for row in shown if row.ops]
        blocks += [line(Span("not checked", "note"), region) for region in self.unwatched]
        blocks.append(line(dim(self._outcome())))
        return [*blocks, *(self.graph._document() if self.graph else ())]

    def _outcome(self) -> str:
        watched = words.count(self.op_count, "op") + " watched"
        if self.error:
            return f"{watched}, stopped by {self.error.partition(':')[0]}"
        return watched if self.findings else f"{watched}, no findings"

    def _lines_worth_showing(self) -> list[Line]:
        blamed = {finding.line for finding in self.findings}
        by_interest = sorted(
            self.lines, key=lambda r: (not (r.raised or r.line in blamed), not (r.tensors or r.op_count))
        )
        return sorted(by_interest[: self.max_rows], key=lambda row: row.line)

    def _table_rows(self, row: Line, source: str) -> list[Sequence[Inline]]:
        severity = next((f.severity for f in self.findings if f.line == row.line), None)
        number = Span(str(row.line), severity) if severity else dim(str(row.line))
        entries: list[tuple[Inline, list[Inline]]] = [
            (words.clip(b.name, 32), _binding_phrases(b)) for b in row.tensors
        ]
        remarks: list[Inline] = [*_line_remarks(row)]
        if row.raised and self.error:
            remarks.append(Span("interrupted here" if self.error.startswith("Keyboard") else "raised here", "error"))
        if len(entries) == 1 and len(remarks) == 1:
            entries[0][1].extend(remarks)
        elif remarks or not entries:
            entries.append(("", remarks))
        source = words.clip(source.expandtabs(4), 56)
        lead: list[Inline] = [
            number,
            source if row.runs else dim(source),
            dim(f"x{row.runs:,}") if row.runs > 1 else "",
        ]
        return [[*(lead if i == 0 else ("", "", "")), name, line(*facts)] for i, (name, facts) in enumerate(entries)]


def _binding_record(binding: Binding) -> dict[str, Any]:
    facts = {key: getattr(binding.facts, key) for key in ("shape", "dtype", "device", "contiguous", "grad_fn")}
    return {"name": binding.name, **facts, "effect": binding.effect, "aliases": [a.name for a in binding.aliases]}


def _binding_phrases(binding: Binding) -> list[Inline]:
    facts = binding.facts
    sharing = phrases.sharing_phrase(binding.aliases, most=3) if binding.aliases else ""
    signature, *rest = phrases.fact_phrases(facts, sharing)
    effect = {"copy": f"copy of {words.size(facts.logical_bytes or 0)}", "view": "view", "in place": "in place"}
    shapes = [words.shape(shape) for shape in binding.shapes]
    if len(shapes) > 3:
        shapes.insert(-1, "...")
    return [
        signature,
        f"= {words.number(binding.value, 4)}" if binding.value is not None else "",
        Span(binding.trouble, "warning") if binding.trouble else "",
        strong(effect[binding.effect]) if binding.effect in effect else "",
        *rest,
        f"shape varied: {', '.join(shapes)}" if len(shapes) > 1 else "",
    ]


def _line_remarks(row: Line) -> list[str]:
    remarks = list(row.remarks)
    if row.changed:
        remarks.append(f"changed {words.listing(row.changed, 3)} in place")
    if row.gradients:
        remarks.append(f"gradients for {words.listing(row.gradients, 3)}")
    return remarks


def _calls_fold(row: Line, most: int) -> Fold:
    depth = max(call.depth for call in row.calls)
    while depth and sum(call.depth <= depth for call in row.calls) > 3 * most:
        depth -= 1
    rows: Sequence[Sequence[Inline]] = [
        ("  " * c.depth + c.name, dim(c.type), ", ".join(c.inputs), "-> " + ", ".join(c.outputs) if c.outputs else "")
        for c in row.calls
        if c.depth <= depth
    ][: 3 * most]
    title = f"calls from line {row.line}" + (" (its first run)" if row.runs > 1 else "")
    return Fold(title, [Table("slll", rows), *_more_in_lines(len(row.calls) - len(rows))])


def _ops_fold(row: Line, most: int) -> Fold:
    rows: list[Sequence[Inline]] = []
    for (expression, place, module), group in groupby(row.ops[:most], lambda op: (op.expression, op.place, op.module)):
        first, *rest = map(_op_phrases, group)
        rows.append((expression, first, dim(words.join(" ", module, place))))
        rows += [("", phrases, "") for phrases in rest]
    return Fold(f"ops on line {row.line}", [Table("sll", rows), *_more_in_lines(len(row.ops) - most)], open=True)


def _op_phrases(op: OpSummary) -> Inline:
    flow = words.join(" -> ", f"({', '.join(op.inputs)})", op.output)
    repeats = f"x{op.count:,}, shapes vary" if op.varied else f"x{op.count:,}"
    return line(
        [strong(op.name), flow],
        dim(op.effect) if op.effect in ("view", "copy", "write") else "",
        dim(repeats) if op.count > 1 else "",
    )


def _more_in_lines(hidden: int) -> list[Block]:
    return [line(dim(f"... {hidden} more in .lines"))] if hidden > 0 else []
