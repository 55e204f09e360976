"""The origin of a NaN or inf that reaches a result or a gradient."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from ... import _torch_internals as internals
from ..._capture import ops
from ..._capture.sites import Site
from ..._describe.poison import poison_in, poison_left_in
from ..._live.autograd import leaf_of, op_name, saved_by
from ..._live.storage import is_plain
from ..._render import words
from ..._render.findings import Finding, Severity
from ..offenders import offending_inputs
from ..provenance import origin_of_values
from ..records import Op, Value
from ..run import Check, LiveCall, Run
from ..story import finding

_FIXES = {
    "log": "keep its input positive with `.clamp_min(1e-12)`, or use `log_softmax` or `logsigmoid`",
    "sqrt": "keep its input above 0, with `.clamp_min(1e-12)`",
    "div": "keep the denominator away from 0, with `.clamp_min(1e-12)`",
    "exp": "subtract the maximum first, or use `softmax` or `logsumexp`",
    "softmax": "leave at least one position of each row unmasked, or mask with a large finite number",
    "std": "give it at least two values, or pass `correction=0`",
    "acos": "clamp its input to just inside -1 and 1",
    "mean": "check for an empty selection first",
    "pow": "keep the base positive, or the exponent whole",
    "mul": "0 times inf is NaN: select with `masked_fill` or `torch.where`",
}
_ALIKE = {
    "log2": "log",
    "log10": "log",
    "rsqrt": "sqrt",
    "var": "std",
    "asin": "acos",
    "reciprocal": "div",
    "log_softmax": "softmax",
}
_DECISIONS = {"argmax", "argmin", "topk", "sort", "argsort", "multinomial"}
# Backward nodes that only move values, so no NaN starts in them and a hook would be wasted.
_HARMLESS_NODES = {
    "TBackward0",
    "ViewBackward0",
    "TransposeBackward0",
    "UnsafeViewBackward0",
    "PermuteBackward0",
    "AccumulateGrad",
}


@dataclass(eq=False)
class _Origin:
    """`site` is None for a value that was put there on purpose, such as a -inf mask."""

    site: Site | None
    poison: str
    story: str = ""
    fix: str = ""
    became_nan: Site | None = None


class NonFinite(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._tainted: dict[int, _Origin] = {}  # By memory.
        self._uninitialised: set[int] = set()
        self._by_site: dict[tuple[Site | None, str], _Origin] = {}
        self._reached: dict[_Origin, str] = {}
        self._nodes: dict[int, Any] = {}  # Only while a backward runs.
        self._handles: list[Any] = []
        self._node_origins: dict[int, _Origin] = {}
        self._bad_gradients: dict[int, tuple[weakref.ref[torch.Tensor], _Origin]] = {}
        self._scaler_in_use = False
        run.table.trouble_in = self._trouble_in
        if not run.settings.check_nan:
            run.skip("NaN and inf, because check_nan is off", None)

    def watches(self, name: str, writes: bool) -> bool:
        return self.run.settings.check_nan

    def _trouble_in(self, tensor: torch.Tensor) -> str:
        origin = self._tainted.get(internals.memory_id(tensor)) if self._tainted else None
        return f"has {poison}" if origin and origin.site and (poison := poison_left_in(tensor)) else ""

    def before(self, call: LiveCall) -> None:
        if call.op.name in ops.BACKWARDS:
            self._reach(call.op.inputs[:1], call.tensors, "the loss")
            for node in call.nodes():
                if type(node).__name__ not in _HARMLESS_NODES:
                    self._handles.append(
                        node.register_hook(functools.partial(self._after_node, internals.node_number(node)))
                    )
            self._nodes = {internals.node_number(node): node for node in call.nodes()}

    def failed(self, call: LiveCall) -> None:
        self.close()

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._nodes = {}
        self._node_origins.clear()

    def after(self, call: LiveCall) -> None:
        op = call.op
        if op.name in ops.BACKWARDS:
            return self._after_backward(call)
        self._scaler_in_use |= op.name.startswith("_amp_")
        if self._tainted and (op.name in ops.ESCAPES or op.name in _DECISIONS):
            self._reach(op.inputs[:1], call.tensors, "a result", only_nan=op.name in _DECISIONS or op.name != "item")
        if op.effect in ("view", "relabel", "none") or op.name == "grad":
            return None
        for position, tensor in enumerate(call.outputs):
            memory = (
                op.inputs[position].memory
                if op.effect == "write" and "out" not in call.kwargs
                else internals.memory_id(tensor)
            )
            if op.name in ops.UNINITIALISED:
                self._tainted.pop(memory, None)
                self._uninitialised.add(memory)
                continue
            if op.effect != "write" and self._uninitialised:
                self._uninitialised.discard(memory)
            if (op.site.in_optimizer and not op.inputs[:1]) or (
                op.site.in_optimizer and not op.inputs[min(position, len(op.inputs) - 1)].is_parameter
            ):
                self._tainted.pop(memory, None) if op.effect != "write" else None
                continue  # Only what an optimizer does to the parameters matters, and that halves the cost.
            if not is_plain(tensor) and tensor.is_floating_point() and not tensor.is_meta:
                self.run.skip("NaN and inf in sparse, nested or wrapper tensors, or on this device", op.site.line)
            elif poison := poison_in(tensor):
                self._tainted[memory] = self._origin(call, tensor, poison, memory)
                if op.site.in_optimizer:
                    self._reached.setdefault(self._tainted[memory], f"`{self.run.name(op.inputs[position])}`")
            elif self._tainted and (op.effect != "write" or internals.view_base(tensor) is None):
                self._tainted.pop(memory, None)
        return None

    def _origin(self, call: LiveCall, output: torch.Tensor, poison: str, memory: int) -> _Origin:
        op, run = call.op, self.run
        overwritten = op.effect == "write"
        inherited: list[tuple[str, _Origin]] = []
        for tensor, value in zip(call.tensors, op.inputs, strict=True):
            known = self._tainted.get(value.memory)
            if overwritten and value.memory == memory:
                inherited += [(known.poison if not known.became_nan else "NaN", known)] if known else []
            elif found := poison_in(tensor):
                inherited.append((found, known or self._met_first_here(op, tensor, value, found)))
        if op.site.in_optimizer and op.inputs and (bad := self._bad_gradients.get(memory)):
            return bad[1]
        for wanted in ("NaN", "inf"):
            # An accident is the better explanation when a deliberate mask is there too.
            for found, origin in sorted(inherited, key=lambda pair: pair[1].site is None):
                if found == wanted and (found == poison or origin.site):
                    if found != poison:
                        origin.became_nan = origin.became_nan or op.site
                    return origin
        constants = [a for a in (*op.args, *(op.kwargs or {}).values()) if type(a) is float and not math.isfinite(a)]
        unset = memory in self._uninitialised or any(value.memory in self._uninitialised for value in op.inputs)
        if op.name in ops.CONSTRUCTORS and poison == "NaN" and op.args[:1] == (numpy.ndarray,):
            return self._met_first_here(op, output, run.history.value_of(output), poison)
        deliberate = (constants and (poison == "inf" or op.name not in ("mul", "mul_"))) or op.name in ops.CONSTRUCTORS
        if deliberate or (
            unset and (op.name in ops.MOVES or op.name == "setitem" or any(f == "NaN" for f, _ in inherited))
        ):
            return _Origin(None, poison)
        if (op.site, poison) not in self._by_site:
            operands = [
                (run.name(v), t)
                for t, v in zip(call.tensors, op.inputs, strict=True)
                if not (overwritten and t is output)
            ]
            name = op.name.removesuffix("_")
            story = f"`{op.site.expression}` on {op.site.words} makes {poison}"
            story += offending_inputs(name, output, poison, operands)
            self._by_site[op.site, poison] = _Origin(op.site, poison, story, _fix_for(name))
        return self._by_site[op.site, poison]

    def _met_first_here(self, op: Op, tensor: torch.Tensor, value: Value, poison: str) -> _Origin:
        if (
            value.op
            and value.op.name == "grad"
            and value.parents
            and (bad := self._bad_gradients.get(value.parents[0].memory))
        ):
            return bad[1]
        if poison == "inf" or value.memory in self._uninitialised:
            return _Origin(None, poison)
        source = origin_of_values(value)
        site, name = source.op.site if source.op else op.site, self.run.name(source)
        story = f"`{name}` already held NaN when {site.words} first used it"
        fix = "clean the data first, with `torch.nan_to_num` or a mask"
        origin = self._by_site.setdefault((site, name), _Origin(site, poison, story, fix))
        self._tainted[value.memory] = origin
        return origin

    def _reach(
        self, values: Iterable[Value], tensors: Iterable[torch.Tensor], what: str, only_nan: bool = False
    ) -> None:
        for value, tensor in zip(values, tensors, strict=False):
            origin = self._tainted.get(value.memory)
            if (
                origin
                and origin not in self._reached
                and (poison := poison_left_in(tensor))
                and (poison == "NaN" or not only_nan)
            ):
                self._reached[origin] = f"`{value.name}`" if value.name else what

    # Backward. Node hooks run on autograd's own threads too, where a mode would not.

    def _after_node(self, number: int, made: tuple[Any, ...], given: tuple[Any, ...]) -> None:
        with internals.without_torch_function():
            for position, gradient in enumerate(made):
                if gradient is not None and (poison := poison_in(gradient)):
                    node = self._nodes[number]
                    origin = self._node_origins.get(id(node)) or self._backward_origin(node, gradient, poison)
                    self._pass_on(node.next_functions[position][0], origin)

    def _pass_on(self, node: Any, origin: _Origin) -> None:
        while node is not None:
            self._node_origins.setdefault(id(node), origin)
            node = node.next_functions[0][0] if type(node).__name__ in _HARMLESS_NODES and node.next_functions else None

    def _backward_origin(self, node: Any, gradient: torch.Tensor, poison: str) -> _Origin:
        run = self.run
        op = run.history.maker_of(internals.node_number(node))
        if op is None:
            site = run.locator.line_site(run.statement.line if run.statement else run.locator.cell.first)
            return _Origin(
                site,
                poison,
                f"the backward of {op_name(node)}, from before this cell, makes {poison}",
                _fix_for(op_name(node)),
            )
        saved = [s for s in saved_by(node) if s.tensor is not None and s.state == "kept"]
        for entry in saved:  # The forward pass had the poison already, perhaps in a branch that `where` did not take.
            origin = self._tainted.get(internals.memory_id(entry.tensor)) if entry.tensor is not None else None
            if origin and origin.site and entry.tensor is not None and poison_in(entry.tensor):
                return origin
        if (op.site, "backward") not in self._by_site:
            by_memory = {value.memory: run.name(value) for value in op.inputs}
            operands = [
                (
                    by_memory.get(internals.memory_id(s.tensor), run.first_target(op.site.line) or op.site.expression),
                    s.tensor,
                )
                for s in saved
                if s.tensor is not None
            ]
            of = f" for {words.quoted(map(run.name, op.inputs), 2)}" if op.inputs else ""
            story = f"the backward of `{op.site.expression}` on {op.site.words} makes {poison}{of}"
            story += offending_inputs(op.name, gradient, poison, operands)
            self._by_site[op.site, "backward"] = _Origin(op.site, poison, story, _fix_for(op.name.removesuffix("_")))
        return self._by_site[op.site, "backward"]

    def _after_backward(self, call: LiveCall) -> None:
        for node in call.nodes() if self._node_origins else ():
            if (origin := self._node_origins.get(id(node))) and (leaf := leaf_of(node)) is not None:
                self._bad_gradients.setdefault(internals.memory_id(leaf), (weakref.ref(leaf), origin))
        if call.op.name == "autograd_grad" and self._node_origins and any(map(poison_in, call.outputs)):
            self._reached.setdefault(list(self._node_origins.values())[-1], "the gradient")
        if any(type(node).__name__ == "CheckpointFunctionBackward" for node in call.nodes()):
            self.run.skip("backward inside reentrant checkpointing", call.op.site.line)
        self.close()

    def findings(self) -> Iterable[Finding]:
        run, fatal = self.run, None
        live = run.history.live() if self._tainted else []
        if run.failure:
            for tensor, value in live:
                if (
                    value in run.failure.op.inputs
                    and (origin := self._tainted.get(value.memory))
                    and poison_left_in(tensor) == "NaN"
                ):
                    fatal = origin
                    self._reached.setdefault(origin, f"`{run.name(value)}`")
        for reference, origin in self._bad_gradients.values():
            leaf = reference()
            if leaf is not None and leaf.grad is not None and poison_left_in(leaf.grad) and not self._scaler_in_use:
                self._reached.setdefault(origin, f"`{run.name(run.history.value_of(leaf))}.grad`")
        results = [(tensor, value) for tensor, value in live if value.op and not value.used and value.name]
        self._reach([value for _, value in results], [tensor for tensor, _ in results], "a result")
        # Once one NaN is loose, later ones are its echoes.
        for origin, reached in [(o, what) for o, what in self._reached.items() if o.site][:1]:
            assert origin.site is not None
            name = run.first_target(origin.site.line)
            result = f", while computing `{name}`" if name and f"`{name}`" not in origin.story + reached else ""
            turned = f" turns into NaN on {origin.became_nan.words} and" if origin.became_nan else ""
            message = f"{origin.story}{result}. It{turned} reaches {reached}"
            severity: Severity = "error" if origin is fatal and self._fails_on_nan() else "warning"
            steps = [(origin.site, f"first {origin.poison}"), (origin.became_nan, "NaN")]
            yield finding("non_finite", severity, origin.site, message, origin.fix, steps)

    def _fails_on_nan(self) -> bool:
        failure = self.run.failure
        return failure is not None and (
            failure.op.name in ("multinomial", "binary_cross_entropy", "bernoulli", "to_python")
            or failure.op.name.startswith("linalg")
        )


def _fix_for(name: str) -> str:
    return _FIXES.get(
        _ALIKE.get(name, name), "keep its inputs in range; if they grow from step to step, lower the learning rate"
    )
