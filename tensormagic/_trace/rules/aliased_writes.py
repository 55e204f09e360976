"""A write that also changed something else that the user holds."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from ... import _torch_internals as internals
from ..._capture.sites import Site
from ..._capture.source import resolve
from ..._live.aliases import AliasIndex, Sharer
from ..._live.scope import user_variables
from ..._live.storage import Region, region_of, relation
from ..._live.walk import is_array, is_module
from ..._render import words
from ..._render.findings import Finding, Severity
from ..changed_elements import elements_under
from ..provenance import follow
from ..records import Op, Value
from ..run import Check, LiveCall, Run
from ..statements import Statement
from ..story import finding, site_of

RUNS_CHECKED = 3  # Of each statement. Later turns of a loop repeat the same writes.
_MOST_SEARCHES = 12  # In one run of a statement.
_FIRST_RUN = ", in its first run"
_COMPARISONS = {"sub", "eq", "ne", "equal", "allclose", "isclose", "dist", "mse_loss", "copy_"}


@dataclass
class Write:
    """`why` says what makes it a warning; `cause` is then the place that set the sharing up."""

    site: Site
    target: str
    victims: list[str]
    elements: str
    memory: int
    severity: Severity = "note"
    why: str = ""
    fix: str = ""
    cause: Site | None = None
    is_routine: bool = False  # Every state dict is live, which is not worth a note.

    def warn(self, why: str, fix: str, cause: Site | None) -> None:
        self.severity, self.why, self.fix, self.cause = "warning", why, fix, cause

    def finding(self) -> Finding:
        site = self.site
        who = f"`{site.module}` on line {site.line}" if site.module else site.words
        message = f"{who} writes in place to `{self.target}`"
        if others := [name for name in self.victims if name != self.target]:
            message += f", which also changes {words.quoted(others, 3)}"
        elif not self.why:
            message += ", which the caller still holds"
        if self.elements:
            message += f" ({self.elements})"
        if self.why:
            message += f": {self.why}"
        usual_fix = (
            "use `inplace=False`, or pass a `.clone()`"
            if site.module
            else "if that is not meant, write to a `.clone()`"
        )
        cause = self.cause if self.cause and self.severity == "warning" else site
        steps = [(self.cause, "shares the memory"), (site, "in place")]
        return finding("aliased_write", self.severity, cause, message, self.fix or usual_fix, steps)


class AliasedWrites(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._writes: dict[int, Write] = {}  # By line.
        self._searched: tuple[Statement | None, int] | None = None
        self._searches = 0

    def watches(self, name: str, writes: bool) -> bool:
        return writes or name in _COMPARISONS

    def after(self, call: LiveCall) -> None:
        run, op = self.run, call.op
        if op.name in _COMPARISONS and self._writes and len(op.inputs) > 1:
            self._notice_self_comparison(op)
        if not call.written or run.table.row.runs > RUNS_CHECKED or (op.name == "zero_" and op.site.in_optimizer):
            return
        known = self._writes.get(op.site.line)
        if known and (known.severity == "warning" or op.site.in_optimizer):
            return
        target, tensor = op.inputs[0], call.written[0]
        source = op.inputs[-1]
        is_same_view = source.memory == target.memory and source.meta[:4] == target.meta[:4]
        if (op.name == "copy_" and is_same_view and not op.site.in_cell) or run.temporary_behind(target):
            return
        turn = (run.statement, run.table.row.runs)
        self._searched, self._searches = turn, self._searches + 1 if turn == self._searched else 1
        if self._searches <= _MOST_SEARCHES and (region := _written_region(call, tensor)):
            index = AliasIndex(user_variables(run.namespace()), run.settings.max_search_objects)
            self._judge(op, region, _writes_every_element(call), index.sharers(tensor))

    def _judge(self, op: Op, region: Region, is_exact: bool, sharers: list[Sharer]) -> None:
        run, target, site = self.run, op.inputs[0], op.site
        through = follow(target, lambda child, parent: not child.name and child.memory == parent.memory)
        is_direct = site.in_cell and not site.module and not site.in_optimizer
        typed = self._typed_targets() if is_direct else []
        # Inside a helper or an in-place module, even the variable that was passed in changes unannounced.
        unannounced = not is_direct and not site.in_optimizer and (not site.module or op.argument(-1, "inplace"))
        meant = set() if unannounced else set(typed or filter(None, [through.name]))
        hit = [s for s in sharers if s.region and relation(region, s.region) == "overlaps"]
        victims = [s for s in hit if not _is_spelled(s, meant) and not _is_bookkeeping(s, op)]
        target_name = typed[0] if typed else run.name(through)
        write = Write(site, target_name, [s.found.name for s in victims], "", target.memory)
        repeated = _repeated_in_a_container(hit)
        container = repeated[0].found.lineage()[0].name if repeated else ""
        if expanded := _expanded_source(target, region):
            why = f"`{run.name(expanded)}` is expanded, so every repeat of those elements changed too"
            fix = "use `.repeat(...)` or `.clone()`, so that each repeat has its own memory"
            write.warn(why, fix, site_of(expanded))
        elif repeated and (container in typed or self._was_meant_to_differ(container, target_name, site)):
            write.victims = [sharer.found.name for sharer in repeated]
            fix = "store a separate tensor in each entry: make each one afresh, or `.detach().clone()` it"
            write.warn(f"those entries of `{container}` are all one tensor", fix, self._site_that_filled(container))
        elif not victims:
            return
        elif site.in_optimizer or target.is_parameter:
            holder = victims[0].found.lineage()[0]
            write.cause = self._site_that_filled(holder.name)
            write.fix = "take a real copy, with `copy.deepcopy(...)` or `.clone()`"
            write.is_routine = site.in_optimizer and issubclass(type(holder.value), dict)
        if victims and victims[0].region and not write.why and is_exact:
            write.elements = elements_under(region, victims[0].region)
        if write.severity == "warning" or run.table.row.runs == 1 or site.line not in self._writes:
            self._writes[site.line] = write
        elif (first := self._writes[site.line]).elements != write.elements and first.elements:
            first.elements = first.elements.removesuffix(_FIRST_RUN) + _FIRST_RUN

    def _typed_targets(self) -> list[str]:
        """What the running statement says that it changes. In `nn.init.zeros_(w)` that is not `nn.init`."""
        mutated, namespace = self.run.statement.mutated if self.run.statement else [], self.run.namespace()
        return [name for name, node in mutated if type(resolve(node, namespace)) is not ModuleType]

    def _was_meant_to_differ(self, container: str, written: str, site: Site) -> bool:
        """A log of one tensor is a mistake. `[pad] * 3` written through `pad`, or a list of tied weights, is not."""
        if self._statement_that_grew(container):
            return True
        built = self.run.statement_that_set(container)
        return built is not None and written not in built.reads and not site.in_optimizer

    def _statement_that_grew(self, name: str) -> Statement | None:
        run = self.run
        ran = (s for s in reversed(list(run.statements.values())) if run.table.runs_of(s) and s is not run.statement)
        return next((s for s in ran if name in dict(s.mutated) and re.search(r"\.(append|extend)\(", s.source)), None)

    def _site_that_filled(self, name: str) -> Site | None:
        statement = self._statement_that_grew(name) or self.run.statement_that_set(name)
        return self.run.locator.line_site(statement.line) if statement else None

    def _notice_self_comparison(self, op: Op) -> None:
        """Comparing a tensor with its "old" self shows that the old one was meant to be a copy."""
        a, b = op.inputs[:2]
        if a.memory != b.memory or a.shape != b.shape or a.meta.strides != b.meta.strides:
            return
        names = self.run.name(a), self.run.name(b)
        if (names[0] == names[1] and a is not b) or _are_different_slices(a, b):
            return
        for write in self._writes.values():
            stale = next((name for name in names if name in write.victims), None)
            if op.name == "copy_" and (names[1] not in write.victims or names[0] in write.victims):
                continue  # Editing a state dict and loading it back is fine.
            if stale and write.memory == a.memory and write.severity == "note":
                why = f"`{stale}` is no copy, so {op.site.words} uses the same values on both sides"
                cause = self._site_that_filled(stale.partition("[")[0]) or write.cause
                write.warn(why, "take a real copy, with `.clone()`", cause)

    def findings(self) -> Iterable[Finding]:
        distinct: dict[object, Write] = {}
        for write in self._writes.values():
            if write.severity == "warning" or not write.is_routine:
                distinct.setdefault((write.memory, tuple(write.victims), write.severity), write)
        return [write.finding() for write in distinct.values()]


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


def _is_spelled(sharer: Sharer, names: set[str]) -> bool:
    """Whether the statement itself names this holder, or the container that it is in."""
    found = sharer.found
    prefixes = [found.name + "."]
    if sharer.relation == "same tensor" and found.parent:
        prefixes.append(found.parent.name + "[")  # `d[key]` for `d["a"]`
    return any(step.name in names for step in found.lineage()) or any(n.startswith(tuple(prefixes)) for n in names)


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
        value, parent = sharer.found.value, sharer.found.parent
        if parent is None or type(parent.value) not in (list, dict) or is_array(value):
            continue
        is_tied_weight = type(value) is torch.nn.Parameter and type(parent.value) is dict
        if not is_tied_weight and not any(is_module(step.value) for step in parent.lineage()):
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
