"""Gradients that never arrive: the graph was cut, the leaf was lost, or the optimizer holds other tensors."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ... import _torch_internals as internals
from ..._capture import ops
from ..._capture.sites import Site
from ..._live.autograd import grad_fn_of
from ..._render import words
from ..._render.findings import Finding, Severity
from ..cuts import Cut, cut_at, describe_cut, escape_before
from ..provenance import follow, made_by
from ..records import Op, Value, ancestors
from ..run import Check, LiveCall, Run
from ..story import finding, made, site_of

_SUMS = {"add", "add_", "sub", "sub_", "mul", "div", "neg", "sum", "mean", "stack"}
_STEPS_CHECKED = 2


class LostGradients(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._reached: dict[int, Value] = {}  # Leaves that some backward got to, by memory.
        self._backwards: dict[Site, Op] = {}
        self._missing_reads: dict[Site, Value] = {}
        self._steps: dict[Site, int] = {}
        self._stepped: set[int] = set()
        self._idle_steps: dict[Site, tuple[list[Value], bool]] = {}
        self._cleared_at: Site | None = None
        self._hook = register_optimizer_step_pre_hook(partial(run.guarded, self._before_step))

    def close(self) -> None:
        self._hook.remove()

    def watches(self, name: str, writes: bool) -> bool:
        return name in ops.BACKWARDS or name in ("grad", "set_grad")

    def after(self, call: LiveCall) -> None:
        op, history = call.op, self.run.history
        if op.name == "set_grad":
            self._cleared_at = op.site
        elif op.name == "grad":
            if call.result is None and op.site.code.co_filename == op.site.cell.filename and self._backwards:
                self._missing_reads.setdefault(op.site, op.inputs[0])
        else:
            self._backwards.setdefault(op.site, op)
            self._cleared_at = None
            if len(self._reached) < 10_000:
                for leaf in call.leaves():
                    value = history.value_of(leaf)
                    self._reached[value.memory] = value

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        site = self.run.locator.locate(sys._getframe())
        has_closure = len(args) > 1 or kwargs.get("closure")
        if site is None or has_closure or not self._backwards or self._steps.get(site, 0) >= _STEPS_CHECKED:
            return
        self._steps[site] = self._steps.get(site, 0) + 1
        held = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        idle = [self.run.history.value_of(p) for p in held if p.grad is None]
        self._stepped.update(map(internals.memory_id, held))
        if self._steps[site] == 1 and idle:
            self._idle_steps[site] = idle, len(idle) == len(held)
            if len(idle) == len(held) and self._cleared_at and any(v.memory in self._reached for v in idle):
                self._idle_steps[self._cleared_at] = self._idle_steps.pop(site)
        elif len(idle) < len(held) and site in self._idle_steps and self._idle_steps[site][1]:
            del self._idle_steps[site]

    def findings(self) -> Iterable[Finding]:
        found = [*self._cut_graphs(), *self._lost_leaves(), *self._idle_optimizers()]
        return sorted(found, key=lambda item: item.severity == "note")

    def _lost_leaves(self) -> Iterator[Finding]:
        run, error = self.run, self.run.error
        lost = [(site, value) for site, value in self._missing_reads.items() if value.op and value.parents]
        # An optimizer refuses a non-leaf in its own Python code, so there is no failed op to look at.
        if (
            isinstance(error, ValueError)
            and "non-leaf" in str(error)
            and (statement := run.statements.get(run.error_line or 0))
        ):
            named = {node.id for node in statement.nodes if isinstance(node, ast.Name)}
            given = [v for t, v in run.history.live() if grad_fn_of(t) and (v.name or "").partition("[")[0] in named]
            lost += [(run.locator.line_site(statement.line), value) for value in given[:1]]
        for site, value in lost:
            leaf = next(
                (
                    v
                    for v in ancestors(value)
                    if v.meta.requires_grad and not any(p.meta.requires_grad for p in v.parents)
                ),
                None,
            )
            if leaf is None:
                continue
            name = run.name(value)
            cause = site_of(value)
            assert cause is not None
            fatal = (
                run.error_line == site.line
                and isinstance(error, (TypeError, AttributeError, ValueError))
                and not run.failure
            )
            replaced = leaf.name in (None, value.name) or any(
                v.name == value.name for v in ancestors(*value.parents, most=8)
            )
            message = f"`{name}` is the result of `{cause.expression}` on {cause.words}, not a leaf, "
            message += f"so `{name}.grad` stays None"
            if not replaced:
                fix = f"call `{name}.retain_grad()` before backward, or read `{leaf.name}.grad`"
            elif any(made_by(v, {"grad"}) for v in ancestors(value, most=8)):
                fix = f"update in place, under `torch.no_grad()`: `{name} -= ...`"
            else:
                fix = f"make it a leaf last: `{name} = (...).detach().requires_grad_()`"
            steps = [made(value), (site, "raised here" if fatal else "reads None")]
            yield finding("leaf_lost", "error" if fatal else "warning", cause, message, fix, steps)

    def _cut_graphs(self) -> Iterator[Finding]:
        run, told = self.run, set()
        for backward in self._backwards.values():
            loss = backward.inputs[0]
            terms = set(_terms(loss))
            for value, cut in self._cuts_behind(loss, terms):
                starved = [v for v in ancestors(cut.source) if _is_leaf(v) and v.memory not in self._reached]
                constant_term = value in terms and not cut.is_explicit and cut.op.name in ops.CONSTRUCTORS | ops.ESCAPES
                if (not starved and not constant_term) or cut.op.site.line in told:
                    continue
                told.add(cut.op.site.line)
                how, fix = describe_cut(cut, run)
                names = words.quoted(dict.fromkeys(map(run.name, starved)), 3)
                harm = (
                    f"no gradient reaches {names}"
                    if starved
                    else f"`{run.name(cut.source)}` adds nothing to the gradient of `{run.name(loss)}`"
                )
                # Labels, masks and indices taken from another model's output are meant to be constants.
                meant = cut.is_explicit or (
                    cut.op.name not in ops.CONSTRUCTORS | ops.ESCAPES and not self._were_to_learn(starved)
                )
                severity: Severity = "note" if meant else "warning"
                steps = [made(cut.source), (cut.op.site, "the graph is cut here"), (backward.site, "backward")]
                yield finding("gradient_cut", severity, cut.op.site, f"{harm}: {how}", fix, steps)

    def _cuts_behind(self, loss: Value, terms: set[Value]) -> Iterator[tuple[Value, Cut]]:
        for value in ancestors(loss):
            op = value.op
            if op is None:
                continue
            cut = cut_at(value)
            rebuilt = op.name in ops.CONSTRUCTORS and not op.inputs
            added = value in terms and op.name in ("add", "add_") and any(type(a) is float for a in op.args)
            if cut is None and (rebuilt or added) and (escape := escape_before(op, self.run.history)):
                cut = escape if self._flows_into(escape.op, op) else None
            if cut:
                yield value, cut

    def _flows_into(self, escape: Op, user: Op) -> bool:
        """Python numbers cannot be followed, so go by the names that the statements in between mention."""
        statements = self.run.statements
        tainted: set[str] = set()
        for statement in dict.fromkeys(
            statements[n] for n in range(escape.site.line, user.site.line + 1) if n in statements
        ):
            reads = {
                node.id for node in statement.nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
            }
            carries = statement is statements.get(escape.site.line) or bool(reads & tainted)
            if statement is statements.get(user.site.line):
                return carries
            if carries:
                tainted |= {name for name, _ in (*statement.targets, *statement.mutated)}
        return escape.site.line == user.site.line

    def _were_to_learn(self, leaves: list[Value]) -> bool:
        """An optimizer holds them, or the cell asks for their gradient."""
        asked = {value.memory for value in self._missing_reads.values()}
        return any(leaf.memory in self._stepped or leaf.memory in asked for leaf in leaves)

    def _idle_optimizers(self) -> Iterator[Finding]:
        run = self.run
        outside = [
            value for memory, value in self._reached.items() if memory not in self._stepped and value.is_parameter
        ]
        for site, (idle, all_idle) in self._idle_steps.items():
            names = words.quoted(map(run.name, idle), 3)
            if all_idle and any(value.memory in self._reached for value in idle):
                message = (
                    f"{site.words} clears the gradients of {names} between backward and the step, so nothing is learned"
                )
                yield finding(
                    "gradient_unused",
                    "warning",
                    site,
                    message,
                    "call `zero_grad()` before backward, or after the step",
                    [(site, "clears them")],
                )
                continue
            if any(value.memory in self._reached for value in idle):
                continue
            message = f"the optimizer on {site.words} holds {names}, which no gradient reaches"
            new = [value for value in outside if value.op]
            cause = site_of(follow(new[0], lambda child, parent: True)) if new else site
            if cause and new and run.name(new[0]) in map(run.name, idle):
                message = f"{cause.words} replaced {names}, but the optimizer on {site.words} still holds the old ones"
            elif outside:
                message += f"; the loss uses {words.quoted(map(run.name, outside), 3)} instead"
            fix = (
                "build the optimizer after the model is final"
                if outside
                else "use them in the forward pass, or freeze them"
            )
            severity: Severity = "warning" if all_idle or new else "note"
            yield finding(
                "gradient_missing",
                severity,
                cause,
                message,
                fix,
                [(cause if new else None, "makes new parameters"), (site, "steps")],
            )


def _is_leaf(value: Value) -> bool:
    return value.meta.requires_grad and (
        value.is_parameter or not any(parent.meta.requires_grad for parent in value.parents)
    )


def _terms(loss: Value) -> Iterator[Value]:
    """The loss, and everything that is merely scaled and added into it."""
    stack = [loss]
    seen: set[Value] = set()
    while stack and len(seen) < 500:
        value = stack.pop()
        if value not in seen:
            seen.add(value)
            yield value
            scales_a_tensor = made_by(value, {"mul", "div"}) and len(value.parents) > 1
            if made_by(value, _SUMS) and not scales_a_tensor and (not value.shape or made_by(value, {"stack"})):
                stack.extend(value.parents)
