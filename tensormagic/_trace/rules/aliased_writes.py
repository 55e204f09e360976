"""A write that also changed something else that the user holds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from ... import _torch_internals as internals
from ..._capture.sites import Site
from ..._capture.source import resolve
from ..._live.aliases import AliasIndex, Sharer
from ..._live.scope import user_variables
from ..._live.storage import Region, byte_offsets, region_of, relation
from ..._live.walk import Found, is_array, is_module, is_tensor
from ..._render import words
from ..._render.findings import Finding, Severity
from ..provenance import follow
from ..records import Op, Value
from ..run import Check, LiveCall, Run
from ..statements import Statement
from ..story import finding, site_of

_RUNS_CHECKED = 3  # Of each statement. Later turns of a loop repeat the same writes.
_MOST_COMPARED = 1 << 20
_COMPARISONS = {"sub", "eq", "ne", "equal", "allclose", "isclose", "dist", "mse_loss", "copy_"}


@dataclass
class _Write:
    site: Site
    target: str
    victims: list[str]
    elements: str
    memory: int
    severity: Severity = "note"
    why: str = ""
    fix: str = ""
    cause: Site | None = None


class AliasedWrites(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._writes: dict[int, _Write] = {}  # By line.
        self._searched: tuple[Statement | None, int] | None = None
        self._searches = 0
        self._lost: dict[Site, Value] = {}
        self._arrays: list[tuple[str, Any, Any]] = []

    def watches(self, name: str, writes: bool) -> bool:
        return writes or name in _COMPARISONS

    def after(self, call: LiveCall) -> None:
        run, op = self.run, call.op
        if op.name in _COMPARISONS and self._writes and len(op.inputs) > 1:
            self._notice_self_comparison(op)
        if not call.written or run.table.row.runs > _RUNS_CHECKED or (op.name == "zero_" and op.site.in_optimizer):
            return
        known = self._writes.get(op.site.line)
        if known and (known.severity == "warning" or op.site.in_optimizer):
            return
        target, tensor = op.inputs[0], call.written[0]
        if (
            op.name == "copy_"
            and op.inputs[-1].memory == target.memory
            and op.inputs[-1].meta[:4] == target.meta[:4]
            and not op.site.in_cell
        ):
            return  # Loaded onto itself.
        base = follow(target, lambda child, parent: child.memory == parent.memory)
        if base.op and base.op.index >= run.statement_first_op and base.op.name != "from_numpy" and not base.name:
            if (
                op.name == "setitem"
                and op.site.in_cell
                and base.op.site.in_cell
                and base.op.effect == "copy"
                and base.parents
            ):
                self._lost[op.site] = base
            return  # A temporary of this very statement.
        turn = (run.statement, run.table.row.runs)
        self._searched, self._searches = turn, self._searches + 1 if turn == self._searched else 1
        if self._searches <= 12 and (region := _written_region(call, tensor)):
            index = AliasIndex(user_variables(run.namespace()), run.settings.max_search_objects)
            self._judge(op, region, _writes_every_element(call), index.sharers(tensor))

    def _judge(self, op: Op, region: Region, is_exact: bool, sharers: list[Sharer]) -> None:
        run, target, site = self.run, op.inputs[0], op.site
        through = follow(target, lambda child, parent: not child.name and child.memory == parent.memory)
        is_direct = site.in_cell and not site.module and not site.in_optimizer
        typed = [name for name, _ in run.statement.mutated] if run.statement and is_direct else []
        # Inside a helper or an in-place module, even the variable that was passed in changes unannounced.
        unannounced = not is_direct and not site.in_optimizer and (not site.module or op.argument(-1, "inplace"))
        meant = set() if unannounced else set(typed or filter(None, [through.name]))
        hit = [s for s in sharers if s.region and relation(region, s.region) == "overlaps"]
        victims = [s for s in hit if not _is_spelled(s.found, meant) and not _is_bookkeeping(s, op)]
        write = _Write(
            site, typed[0] if typed else run.name(through), [s.found.name for s in victims], "", target.memory
        )
        repeated = _repeated_in_a_container(hit)
        container = repeated[0].found.lineage()[0].name if repeated else ""
        if expanded := _expanded_source(target, region):
            write.severity, write.cause = "warning", site_of(expanded)
            write.why = f"`{run.name(expanded)}` is expanded, so every repeat of those elements changed too"
            write.fix = "use `.repeat(...)` or `.clone()`, so that each repeat has its own memory"
        elif repeated and (container in typed or self._site_that_filled(container)):
            write.severity, write.cause = "warning", self._site_that_filled(container)
            write.victims = [sharer.found.name for sharer in repeated]
            write.why = f"those entries of `{container}` are all one tensor"
            write.fix = "store a separate tensor in each entry: make each one afresh, or `.detach().clone()` it"
        elif not victims:
            return
        elif site.in_optimizer or target.is_parameter:
            holder = victims[0].found.lineage()[0]
            write.cause = self._site_that_filled(holder.name)
            write.fix = "take a real copy, with `copy.deepcopy(...)` or `.clone()`"
            if issubclass(type(holder.value), dict) and site.in_optimizer and write.cause:
                write.severity, write.why = "warning", f"`{holder.name}` holds the live weights, not a snapshot"
        if victims and victims[0].region and not write.why and is_exact:
            write.elements = _elements(region, victims[0].region)
        self._writes[site.line] = write

    def _site_that_filled(self, name: str) -> Site | None:
        run = self.run
        ran = [s for s in run.statements.values() if run.table.runs_of(s) and s is not run.statement]
        grown = [s for s in ran if name in dict(s.mutated) and any(word in s.source for word in (".append", ".extend"))]
        statement = grown[-1] if grown else run.statement_that_set(name)
        return run.locator.line_site(statement.line) if statement else None

    def _notice_self_comparison(self, op: Op) -> None:
        """Comparing a tensor with its "old" self shows that the old one was meant to be a copy."""
        a, b = op.inputs[:2]
        if a.memory != b.memory or a.shape != b.shape or a.meta.strides != b.meta.strides:
            return
        for write in self._writes.values():
            named = [name for value in (a, b) if (name := self.run.name(value)) in write.victims]
            compared = {self.run.name(a), self.run.name(b)}
            if op.name == "copy_" and self.run.name(b) not in write.victims:
                continue  # Editing a state dict and loading it back is fine.
            if (
                write.memory == a.memory
                and write.severity == "note"
                and named
                and (len(compared) > 1 or a is b)
                and not _are_different_slices(a, b)
            ):
                write.severity, write.why = (
                    "warning",
                    f"`{named[0]}` is no copy, so {op.site.words} uses the same values on both sides",
                )
                write.cause = self._site_that_filled(named[0].partition("[")[0]) or write.cause
                write.fix = "take a real copy, with `.clone()`"

    def statement_started(self, statement: Statement) -> None:
        """torch never sees a write through NumPy, so keep the array's bytes for the length of the statement."""
        if self.run.table.row.runs <= _RUNS_CHECKED:
            namespace = self.run.namespace()
            targets = ((name, resolve(node, namespace)) for name, node in statement.mutated)
            self._arrays = [
                (name, a, a.copy()) for name, a in targets if type(a) is numpy.ndarray and a.size <= _MOST_COMPARED
            ]

    def statement_ended(self, statement: Statement) -> None:
        arrays, self._arrays = self._arrays, []
        run = self.run
        for name, array, before in arrays:
            region = region_of(array)
            if region is None or before.shape != array.shape or before.tobytes() == array.tobytes():
                continue
            sharers = AliasIndex(user_variables(run.namespace()), run.settings.max_search_objects).sharers(array)
            changed = byte_offsets(region, _MOST_COMPARED)
            assert changed is not None
            changed = changed[(before != array) & ((before == before) | (array == array))] + region.buffer.address
            hits = [(s, _describe_hits(changed, s.region)) for s in sharers if s.region and is_tensor(s.found.value)]
            if hits := [(s, elements) for s, elements in hits if elements is not None]:
                site = run.locator.line_site(statement.line)
                memory = internals.memory_id(hits[0][0].found.value)
                self._writes[statement.line] = _Write(
                    site, name, [s.found.name for s, _ in hits], hits[0][1] or "", memory
                )

    def findings(self) -> Iterable[Finding]:
        for site, copy in self._lost.items():
            source = self.run.name(copy.parents[0])
            message = (
                f"`{self.run.name(copy)}` is a copy, so the assignment on {site.words} leaves `{source}` unchanged"
            )
            yield finding(
                "lost_write", "warning", site, message, f"index `{source}` once, as in `{source}[rows, 0] = ...`"
            )
        told = set()
        for write in self._writes.values():
            if (key := (write.memory, tuple(write.victims), write.severity)) in told:
                continue
            told.add(key)
            who = f"`{write.site.module}` on line {write.site.line}" if write.site.module else write.site.words
            others = [name for name in write.victims if name != write.target]
            message = f"{who} writes in place to `{write.target}`"
            message += (
                f", which also changes {words.quoted(others, 3)}"
                if others
                else ", which the caller still holds" * (not write.why)
            )
            message += f" ({write.elements})" * bool(write.elements) + f": {write.why}" * bool(write.why)
            fix = write.fix or (
                "use `inplace=False`, or pass a `.clone()`"
                if write.site.module
                else "if that is not meant, write to a `.clone()`"
            )
            cause = write.cause if write.cause and write.severity == "warning" else write.site
            yield finding(
                "aliased_write",
                write.severity,
                cause,
                message,
                fix,
                [(write.cause, "shares the memory"), (write.site, "in place")],
            )


def _writes_every_element(call: LiveCall) -> bool:
    """False where a mask or an index tensor picks the elements."""
    if call.op.name != "setitem":
        return not call.op.name.startswith(("masked_", "index_", "scatter", "put", "fill_diagonal"))
    index = call.args[1] if type(call.args[1]) is tuple else (call.args[1],)
    return all(item is None or item is ... or type(item) in (int, slice) for item in index)


def _written_region(call: LiveCall, tensor: torch.Tensor) -> Region | None:
    if call.op.name == "setitem" and _writes_every_element(call) and region_of(tensor):
        with internals.unobserved():
            return region_of(tensor.detach()[call.args[1]])
    return region_of(tensor)


def _is_spelled(found: Found, names: set[str]) -> bool:
    """Whether the statement itself names this holder, or the container that it is in."""
    return any(step.name in names for step in found.lineage()) or any(n.startswith(found.name + ".") for n in names)


def _is_bookkeeping(sharer: Sharer, op: Op) -> bool:
    """Other ways to reach the same parameter or buffer are not other variables."""
    owners = [step.value for step in sharer.found.lineage()[:-1]]
    if any(issubclass(type(owner), torch.optim.Optimizer) for owner in owners):
        return True
    owned = any(map(is_module, owners)) or op.inputs[0].is_parameter or op.site.in_optimizer
    return sharer.relation == "same tensor" and owned


def _repeated_in_a_container(sharers: list[Sharer]) -> list[Sharer]:
    groups: dict[tuple[int, Any], list[Sharer]] = {}
    for sharer in sharers:
        parent = sharer.found.parent
        if (
            parent
            and type(parent.value) in (list, dict)
            and not any(is_module(step.value) for step in parent.lineage())
        ):
            is_weight = type(sharer.found.value) is torch.nn.Parameter and type(parent.value) is dict
            if not is_weight and not is_array(sharer.found.value):
                groups.setdefault((id(parent.value), sharer.region), []).append(sharer)
    return next((group for group in groups.values() if len(group) > 1), [])


def _expanded_source(target: Value, written: Region) -> Value | None:
    """An expanded tensor of which only some repeats were addressed."""

    def repeats(shape: Iterable[int], strides: Iterable[int] | None) -> int:
        return sum(size - 1 for size, stride in zip(shape, strides or (), strict=False) if not stride)

    value: Value | None = target
    source = None
    while value is not None:
        if repeats(value.shape, value.meta.strides) > repeats(written.shape, written.strides):
            source = value
        value = next((parent for parent in value.parents[:1] if parent.memory == value.memory), None)
    return source


def _are_different_slices(a: Value, b: Value) -> bool:
    return any(
        value.op and value.op.name in ("getitem", "chunk", "split", "unbind") and not value.name for value in (a, b)
    )


def _elements(written: Region, victim: Region) -> str:
    offsets = byte_offsets(written, _MOST_COMPARED)
    return "" if offsets is None else _describe_hits(offsets + written.buffer.address, victim) or ""


def _describe_hits(addresses: Any, victim: Region) -> str | None:
    """Which of the victim's elements lie at these addresses; None if none do, and '' if it is too large to say."""
    offsets = byte_offsets(victim, _MOST_COMPARED)
    if offsets is None:
        return ""
    hit = numpy.isin(offsets + victim.buffer.address, addresses)
    if not hit.any():
        return None
    if hit.all():
        return "all of it"
    spans = [(int(axis.min()), int(axis.max()) + 1) for axis in hit.nonzero()]
    index = [
        ":" if end - start == size else str(start) if end == start + 1 else f"{start}:{end}"
        for (start, end), size in zip(spans, hit.shape, strict=True)
    ]
    exact = hit[tuple(slice(*span) for span in spans)].all()
    return f"{int(hit.sum()):,} of {hit.size:,} elements, {'at' if exact else 'within'} {words.shape(index)}"
