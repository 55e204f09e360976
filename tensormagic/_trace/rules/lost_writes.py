"""An assignment into a copy, as in `t[rows][:, 0] = 1`, which leaves the tensor as it was."""

from __future__ import annotations

from collections.abc import Iterable

from ..._capture.sites import Site
from ..._render.findings import Finding
from ..records import Value
from ..run import Check, LiveCall, Run
from ..story import finding


class LostWrites(Check):
    watches_every_step = False

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._copies: dict[Site, Value] = {}

    def watches(self, name: str, writes: bool) -> bool:
        return name == "setitem"

    def after(self, call: LiveCall) -> None:
        op = call.op
        copy = self.run.temporary_behind(op.inputs[0]) if op.site.in_cell and op.site.is_assignment else None
        if copy and copy.op and copy.op.site.in_cell and copy.op.effect == "copy" and copy.parents:
            self._copies[op.site] = copy

    def findings(self) -> Iterable[Finding]:
        for site, copy in self._copies.items():
            source = self.run.name(copy.parents[0])
            message = (
                f"`{self.run.name(copy)}` is a copy, so the assignment on {site.words} leaves `{source}` unchanged"
            )
            fix = f"index `{source}` once, as in `{source}[rows, 0] = ...`"
            yield finding("lost_write", "warning", site, message, fix)
