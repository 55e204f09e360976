"""A running total, or a list, that keeps the graph of every step alive."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..._capture import ops
from ..._capture.source import resolve
from ..._live.autograd import grad_fn_of
from ..._live.walk import Walk, is_tensor
from ..._render.findings import Finding, Severity
from ..provenance import made_by
from ..records import Value, ancestors
from ..run import Check, LiveCall, Run
from ..statements import Statement
from ..story import finding, receiver, site_of

_FEWEST_STEPS = 3


class KeptGraphs(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._backward_count = 0
        self._builds_on_gradients = False

    def watches(self, name: str, writes: bool) -> bool:
        return name in ops.BACKWARDS

    def after(self, call: LiveCall) -> None:
        if call.op.argument(-1, "create_graph"):
            self._builds_on_gradients = True
        else:
            self._backward_count += 1

    def findings(self) -> Iterable[Finding]:
        run = self.run
        if run.error is not None and not (run.failure and run.failure.holders is not None):
            return  # The backward that would have used the graph may not have been reached.
        namespace = run.namespace()
        trained = set(ancestors(*(value for op in run.backwards for value in op.inputs[:1]), most=50_000))
        for statement in dict.fromkeys(run.statements.values()):
            if run.table.runs_of(statement) < _FEWEST_STEPS or statement.is_header:
                continue
            for name, node in dict([*statement.targets, *statement.mutated]).items():
                kept = self._kept_by(resolve(node, namespace), statement)
                if kept and not self._is_needed(*kept, trained) and (severity := self._severity(*kept, trained)):
                    yield self._finding(statement, name, kept[1], severity)

    def _finding(self, statement: Statement, holder: str, added: Value, severity: Severity) -> Finding:
        run, site = self.run, self.run.locator.line_site(statement.line)
        if run.name(added).startswith(holder + "["):  # The expression says more than the holder's own index.
            added = replace(added, name=None)
        message = f"`{holder}` collects `{run.name(added)}` with its graph on line {statement.line}, "
        message += f"so the graphs of all {run.table.runs_of(statement):,} steps stay alive"
        fix = f"collect `{receiver(added, run)}.{'detach' if added.shape else 'item'}()`"
        return finding("graph_kept_alive", severity, site, message, fix, [(site, "grows every step")])

    def _kept_by(self, holder: Any, statement: Statement) -> tuple[Value, Value] | None:
        """The holder's newest tensor that has a graph, and what the last step added."""
        history = self.run.history
        if type(holder) in (list, dict):
            found = Walk({"": holder}, 5_000, open_objects=False)
            members = [member.value for member in found if is_tensor(member.value) and grad_fn_of(member.value)]
            # `states[i] = ...` reuses a few slots, where `losses[step] = ...` fills a new one each time.
            fewest = min(self.run.table.runs_of(statement), 1_000) if statement.targets else _FEWEST_STEPS
            value = history.known_value(members[-1]) if len(members) >= fewest else None
            return (value, value) if value else None
        total = history.known_value(holder) if is_tensor(holder) and grad_fn_of(holder) else None
        added = _last_added(total) if total else None
        return (total, added) if total and added else None

    def _is_needed(self, newest: Value, added: Value, trained: set[Value]) -> bool:
        """Whether a backward ran through the collection as a whole, and not just through its last member."""
        if newest is not added:
            return any(site_of(value) is site_of(newest) for value in trained)
        gathered = (v for v in trained if v.op and v.op.name in ("stack", "cat", "add", "add_") and newest in v.parents)
        return newest in trained and (self._backward_count < _FEWEST_STEPS or bool(newest.shape) or any(gathered))

    def _severity(self, newest: Value, added: Value, trained: set[Value]) -> Severity | None:
        computed = [v for v in ancestors(added, most=8) if v.meta.requires_grad and not v.is_leaf]
        if self._backward_count >= _FEWEST_STEPS and not trained.isdisjoint(computed):
            return "warning"  # Each step's backward is over, so nothing can use these graphs.
        if newest is not added and newest.shape and not made_by(newest, {"cat"}):
            return None  # A sum of vectors is more often part of a model than a log.
        if self._builds_on_gradients:
            return "note"
        if self._backward_count < _FEWEST_STEPS and any(
            added.op and op.index > added.op.index for op in self.run.backwards
        ):
            return None
        calls = {
            v.op for v in ancestors(added) if v.op and v.op.site.module and v.meta.requires_grad and not v.is_parameter
        }
        is_recurrent = len({op.site for op in calls}) < 0.6 * len(calls)
        # Steps that each call a model afresh are an evaluation. Steps that feed each other may await one backward.
        return "warning" if calls and not is_recurrent and not added.shape else "note"


def _last_added(total: Value) -> Value | None:
    """What the last step added to a running total, under its nearest name."""
    op = total.op
    if op is None or op.name not in ("add", "add_", "cat", "lerp") or len(op.inputs) < 2:
        return None
    for position, before in enumerate(op.inputs):
        # The total before this step was made by this same op, and perhaps scaled since.
        scaled = before.parents if made_by(before, {"mul", "div"}) else ()
        is_total = any(v.op and v.op.site is op.site for v in (before, *scaled))
        added = op.inputs[position - 1]
        # x = x + f(x) is a computation, not a log.
        if is_total and added.meta.requires_grad and before not in ancestors(added):
            computed = (v for v in ancestors(added, most=4) if v.op and v.meta.requires_grad and not v.is_parameter)
            return next((v for v in computed if v.name), added)
    return None
