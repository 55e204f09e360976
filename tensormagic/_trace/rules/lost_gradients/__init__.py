"""Gradients that never arrive: the graph was cut, the leaf was lost, or the optimizer holds other tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import torch

from .... import _torch_internals as internals
from ...._capture import ops
from ...._capture.sites import Site
from ...._render.findings import Finding
from ...run import Check, LiveCall, Run
from .cut_graphs import cut_graphs
from .evidence import Evidence, IdleStep
from .idle_optimizers import idle_optimizers
from .lost_leaves import lost_leaves

_STEPS_CHECKED = 2
_MOST_LEAVES = 10_000


class LostGradients(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._seen = Evidence()
        self._steps: Counter[Site] = Counter()
        self._cleared_at: Site | None = None

    def watches(self, name: str, writes: bool) -> bool:
        return name in ops.BACKWARDS or name in ("grad", "set_grad")

    def after(self, call: LiveCall) -> None:
        op, seen = call.op, self._seen
        if op.name == "set_grad":
            self._cleared_at = op.site
        elif op.name == "grad":
            if call.result is None and op.site.code.co_filename == op.site.cell.filename and seen.backwards:
                seen.missing_reads.setdefault(op.site, op.inputs[0])
        else:
            seen.backwards.setdefault(op.site, op)
            self._cleared_at = None
            if len(seen.reached) < _MOST_LEAVES:
                for value in map(self.run.history.value_of, call.leaves()):
                    seen.reached[value.memory] = value

    def optimizer_steps(self, optimizer: torch.optim.Optimizer, site: Site, has_closure: bool) -> None:
        seen = self._seen
        if has_closure or not seen.backwards or self._steps[site] >= _STEPS_CHECKED:
            return
        self._steps[site] += 1
        everything = [p for group in optimizer.param_groups for p in group["params"]]
        held = [p for p in everything if p.requires_grad] or everything
        idle = [self.run.history.value_of(p) for p in held if p.grad is None]
        seen.stepped.update(map(internals.memory_id, held))
        if self._steps[site] == 1 and idle:
            seen.idle_steps[site] = IdleStep(idle, len(idle) == len(held), self._cleared_at)
        elif len(idle) < len(held) and site in seen.idle_steps and seen.idle_steps[site].is_all:
            del seen.idle_steps[site]  # Its turn had not come yet.

    def findings(self) -> Iterable[Finding]:
        found = [item for rule in (cut_graphs, lost_leaves, idle_optimizers) for item in rule(self._seen, self.run)]
        return sorted(found, key=lambda item: item.severity == "note")
