"""A state dict that was kept as a snapshot, while an optimizer went on changing the weights under it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ... import _torch_internals as internals
from ..._capture.sites import Site
from ..._live.walk import Found, is_module, tensors_in
from ..._render.findings import Finding
from ..run import Check, Run
from ..statements import Statement
from ..story import finding


@dataclass
class _Stepper:
    memory: set[int]
    steps: int = 0
    last_turn: int = 0


class LiveSnapshots(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._steppers: dict[Site, _Stepper] = {}

    def optimizer_steps(self, optimizer: torch.optim.Optimizer, site: Site, has_closure: bool) -> None:
        if site not in self._steppers:
            held = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
            self._steppers[site] = _Stepper(set(map(internals.memory_id, held)) - {0})
        self._steppers[site].steps += 1
        self._steppers[site].last_turn = self.run.table.turn

    def findings(self) -> Iterable[Finding]:
        run = self.run
        for name, holder in run.namespace().items() if self._steppers else ():
            if not issubclass(type(holder), dict) or (taken := run.statement_that_set(name)) is None:
                continue
            members = [m for m in tensors_in(holder, name, run.settings.max_search_objects)[0] if _is_detached(m)]
            for site, stepper in self._steppers.items():
                live = next((m for m in members if internals.memory_id(m.value) in stepper.memory), None)
                if live and self._was_meant_to_keep(name, taken, stepper):
                    cause = run.locator.line_site(taken.line)
                    message = f"`{name}` holds the live weights, not a snapshot: "
                    message += f"the optimizer on {site.words} went on to change `{live.name}`"
                    fix = "take a real copy, with `copy.deepcopy(...)` or `.clone()`"
                    steps = [(cause, "shares the memory"), (site, "in place")]
                    yield finding("aliased_write", "warning", cause, message, fix, steps)

    def _was_meant_to_keep(self, name: str, taken: Statement, stepper: _Stepper) -> bool:
        """A dict that is saved at once, or read at every step as an average does, may well be live."""
        table = self.run.table
        readers = [s for s in self.run.statements.values() if name in s.reads and table.runs_of(s)]
        read_later = any(
            table.last_turn_of(s) > stepper.last_turn and table.runs_of(s) < stepper.steps for s in readers
        )
        return table.last_turn_of(taken) < stepper.last_turn and (read_later or not readers)


def _is_detached(member: Found) -> bool:
    """A dict of the parameters themselves, or of modules, is meant to be live."""
    return not member.value.requires_grad and not any(is_module(step.value) for step in member.lineage())
