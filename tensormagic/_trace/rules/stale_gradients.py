"""Gradients that are applied, not cleared, added to and applied again."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ... import _torch_internals as internals
from ..._capture.sites import Site
from ..._render import words
from ..._render.findings import Finding
from ..run import Check, LiveCall, Run
from ..story import finding


@dataclass(slots=True)
class _Leaf:
    tensor: weakref.ref[torch.Tensor]
    applied: Site | None = None  # The update that used the present gradient.
    grad_version: int = 0
    piled_on: tuple[Site, Site] | None = None  # That update, and the backward that added to its gradient.


class StaleGradients(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._leaves: dict[int, _Leaf] = {}  # By memory, so that a write through `.data` counts.
        self._repeats: dict[tuple[Site, Site], dict[str, None]] = {}

    def watches(self, name: str, writes: bool) -> bool:
        return writes or name == "set_data"

    def watches_before(self, name: str, writes: bool) -> bool:
        return name == "backward"

    def before(self, call: LiveCall) -> None:
        if len(self._leaves) > 10_000:
            self._leaves = {key: leaf for key, leaf in self._leaves.items() if leaf.tensor() is not None}
        for tensor in call.leaves():
            memory, grad = internals.memory_id(tensor), tensor.grad
            leaf = self._leaves.get(memory)
            if leaf is None or leaf.tensor() is not tensor or grad is None:
                self._leaves[memory] = _Leaf(weakref.ref(tensor))
            elif leaf.applied or leaf.piled_on:
                with internals.unobserved():
                    untouched = not leaf.applied or internals.version(grad) == leaf.grad_version
                    left_over = untouched and not grad.is_sparse and bool(grad.any())
                if not left_over:
                    leaf.piled_on = None
                elif leaf.applied:
                    leaf.piled_on = leaf.applied, call.op.site
                leaf.applied = None

    def after(self, call: LiveCall) -> None:
        op = call.op
        # An update has another operand, the gradient. Clamping weights does not.
        if not self._leaves or not (op.site.in_optimizer or len(op.inputs) > 1):
            return
        for position, written in enumerate(call.outputs):
            leaf = self._leaves.get(op.inputs[position].memory)
            tensor = leaf.tensor() if leaf else None
            if leaf is None or tensor is None or (grad := tensor.grad) is None:
                continue
            if leaf.piled_on:
                self._repeats.setdefault(leaf.piled_on, {})[self.run.name(self.run.history.value_of(tensor))] = None
            leaf.applied, leaf.grad_version, leaf.piled_on = op.site, internals.version(grad), None
            self._leaves[internals.memory_id(written)] = leaf  # `.data = ...` moves it to new memory.

    def close(self) -> None:
        self._leaves.clear()

    def findings(self) -> Iterable[Finding]:
        merged: dict[int, tuple[Site, Site, dict[str, None]]] = {}
        for (update, backward), names in self._repeats.items():
            merged.setdefault(backward.line, (update, backward, {}))[2].update(names)
        for update, backward, names in merged.values():
            message = (
                f"the gradients of {words.quoted(names, 3)} are not cleared after line {update.line} applies them, "
                f"so the backward on {backward.words} adds to them and they are applied again"
            )
            fix = "call `zero_grad()` in every step" if update.in_optimizer else "set `.grad = None` after every update"
            steps = [(backward, "adds to the old gradients"), (update, "applies them again")]
            yield finding("stale_gradients", "warning", backward, message, fix, steps)
