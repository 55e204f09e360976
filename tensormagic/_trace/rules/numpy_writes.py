"""A write through NumPy that changed a tensor. torch never sees one, so the array is compared before and after."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy

from ... import _torch_internals as internals
from ..._capture.source import resolve
from ..._live.aliases import AliasIndex
from ..._live.scope import user_variables
from ..._live.storage import byte_offsets, region_of
from ..._live.walk import is_tensor
from ..._render.findings import Finding
from ..changed_elements import MOST_ELEMENTS, elements_at
from ..run import Check, Run
from ..statements import Statement
from .aliased_writes import RUNS_CHECKED, Write


class NumpyWrites(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._arrays: list[tuple[str, Any, Any]] = []  # Name, array and a copy, for the length of one statement.
        self._writes: dict[int, Write] = {}  # By line.

    def statement_started(self, statement: Statement) -> None:
        if self.run.table.row.runs <= RUNS_CHECKED:
            namespace = self.run.namespace()
            targets = ((name, resolve(node, namespace)) for name, node in statement.mutated)
            self._arrays = [
                (name, a, a.copy()) for name, a in targets if type(a) is numpy.ndarray and a.size <= MOST_ELEMENTS
            ]

    def statement_ended(self, statement: Statement) -> None:
        arrays, self._arrays = self._arrays, []
        for name, array, before in arrays:
            if before.shape == array.shape and before.tobytes() != array.tobytes():
                self._note_victims(statement.line, name, array, before)

    def _note_victims(self, line: int, name: str, array: Any, before: Any) -> None:
        run, region = self.run, region_of(array)
        if region is None or (offsets := byte_offsets(region, MOST_ELEMENTS)) is None:
            return
        still_nan = (before != before) & (array != array)
        changed = offsets[(before != array) & ~still_nan] + region.buffer.address
        victims = [
            (sharer.found, elements)
            for sharer in AliasIndex(user_variables(run.namespace()), run.settings.max_search_objects).sharers(array)
            if sharer.region and is_tensor(sharer.found.value)
            if (elements := elements_at(changed, sharer.region)) is not None
        ]
        if victims:
            first, elements = victims[0]
            names = [found.name for found, _ in victims]
            self._writes[line] = Write(
                run.locator.line_site(line), name, names, elements, internals.memory_id(first.value)
            )

    def findings(self) -> Iterable[Finding]:
        return [write.finding() for write in self._writes.values()]
