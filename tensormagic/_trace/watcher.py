"""The trace's recorder: it turns each call into an Op, and shows it to the checks that asked for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _torch_internals as internals
from .._capture import ops
from .._capture.recorder import Constant, Recorder
from .._capture.sites import Site
from .._describe.values import scalar_of
from .effects import effect_of
from .failures import read_failure
from .history import PLAIN, tensors_among
from .records import Op, Value
from .run import Check, LiveCall, Run

# A loop's bookkeeping (its optimizer's ops, and reading or clearing `.grad`) is the same at every step.
STEPS_IN_FULL = 10
GRAD_ACCESS = ("grad", "set_grad")

Hooks = tuple[list[Callable[[LiveCall], None]], list[Callable[[LiveCall], None]]]


class Watcher(Recorder):
    def __init__(self, run: Run, checks: Sequence[Check]) -> None:
        super().__init__(run.locator)
        self._run = run
        self._checks = checks
        self._hooks: dict[tuple[str, bool, bool], Hooks] = {}

    def run(self, func: Callable[..., Any], name: str, site: Site, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._run.broken or (site.in_optimizer and name == "grad"):
            return func(*args, **kwargs)
        if internals.inside_transform():
            self._run.skip("torch.func transform", site.line)
            return func(*args, **kwargs)
        call = self._run.guarded(self._before, func, name, site, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if call is not None:
                self._run.guarded(self._failed, call, error)
            raise
        if call is not None:
            self._run.guarded(self._after, call, result)
        return result

    def constant_operands(self) -> dict[int, list[Constant]]:
        history = self._run.history
        scalars = {value: scalar_of(tensor) for tensor, value in history.live() if value.name and not value.shape}
        return {
            op.first_node: [
                Constant(v.name, v.shape, v.meta.dtype, scalars.get(v))
                for v in op.inputs
                if v.name and not v.meta.requires_grad
            ]
            for op in history.ops
            if op.result and op.result.requires_grad
        }

    def _hooks_for(self, name: str, writes: bool, late: bool) -> Hooks:
        checks = [check for check in self._checks if check.watches_every_step or not late]
        hooks = self._hooks[name, writes, late] = (
            [check.before for check in checks if check.watches_before(name, writes)],
            [check.after for check in checks if check.watches(name, writes)],
        )
        return hooks

    def _before(
        self, func: Callable[..., Any], name: str, site: Site, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> LiveCall:
        history = self._run.history
        tensors: list[torch.Tensor] = []
        values: list[Value] = []
        frozen: list[Any] = []
        for argument in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(argument, torch.Tensor):
                tensors.append(argument)
                values.append(value := history.value_of(argument))
                frozen.append(value)
            elif type(argument) in PLAIN:
                frozen.append(argument)
            else:
                tensors += (inside := tensors_among((argument,)))
                values += map(history.value_of, inside)
                frozen.append(history.frozen(argument, name in ("getitem", "setitem")))
        keywords = dict(zip(kwargs, frozen[len(args) :], strict=True)) if kwargs else None
        positional = tuple(frozen[: len(args)] if kwargs else frozen)
        grad_enabled, first_node = torch.is_grad_enabled(), internals.next_node_number()
        op = Op(name, site, history.count, tuple(values), positional, keywords, grad_enabled, first_node)
        call = LiveCall(op, func, args, kwargs, tensors, _write_targets(name, args, kwargs, tensors))
        is_late = self._run.table.row.runs > STEPS_IN_FULL and history.runs_at(site) > STEPS_IN_FULL
        kind = (name, bool(call.written), is_late)
        before, call.after = self._hooks.get(kind) or self._hooks_for(*kind)
        for hook in before:
            hook(call)
        return call

    def _after(self, call: LiveCall, result: Any) -> None:
        op, history = call.op, self._run.history
        call.result = result
        if call.written or op.name in ops.RELABELS:
            op.effect = "write" if call.written else "relabel"
            call.outputs = call.written or call.tensors[:1]
        else:
            # `x.contiguous()` may return x itself, and `.grad` returns one tensor many times.
            if type(result) is torch.Tensor:
                call.outputs = () if history.known_value(result) else (result,)
            else:
                call.outputs = [t for t in tensors_among((result,)) if history.known_value(t) is None]
            op.effect = "none"
        memory = 0
        for position, tensor in enumerate(call.outputs):
            value = history.assign(tensor, op)
            if position == 0:
                op.result, memory = value.meta, value.memory
                op.effect = effect_of(op, memory) if op.effect == "none" else op.effect
        if op.name not in GRAD_ACCESS:
            if op.result is not None:
                for value in op.inputs:
                    value.used = True
            history.add(op, memory)
            self._run.table.add_op(op, call.written)
        if op.name in ops.BACKWARDS:
            self._run.backwards[:] = [*self._run.backwards[-7:], op]
            if op.name == "backward":
                self._run.table.add_gradients(call.leaves)
        for hook in call.after:
            hook(call)

    def _failed(self, call: LiveCall, error: Exception) -> None:
        self._run.failure = read_failure(call, error, self._run)
        for check in self._checks:
            check.failed(call)


def _write_targets(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[torch.Tensor]
) -> list[torch.Tensor]:
    if kwargs and kwargs.get("out") is not None:
        return tensors_among([kwargs["out"]])
    if ops.is_write(name) or (kwargs and kwargs.get("inplace") and kwargs.get("training", True)):
        return tensors_among(args[:1]) or tensors[:1]
    return []
