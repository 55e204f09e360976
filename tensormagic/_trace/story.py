"""Put a finding together: its cause, and the few source lines that tell its story."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from .._capture.sites import Site, finding_at
from .._capture.source import parse
from .._render import words
from .._render.findings import Finding, Severity
from .records import Failure, Value
from .run import Run

_COMPOUND = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.BoolOp, ast.IfExp)


def finding(
    kind: str,
    severity: Severity,
    cause: Site | None,
    message: str,
    fix: str,
    steps: Iterable[tuple[Site | None, str]] = (),
) -> Finding:
    """Steps are given in the order they happened. Remarks on one source line are joined."""
    remarks: dict[tuple[str, str], tuple[Site, dict[str, None]]] = {}
    for site, remark in steps:
        if site is not None:
            remarks.setdefault((site.place, site.source_line), (site, {}))[1][remark] = None
    story = tuple(site.step("; ".join(texts)) for site, texts in remarks.values())
    return finding_at(cause, kind, severity, message, fix, story)


def site_of(value: Value) -> Site | None:
    return value.op.site if value.op else None


def made(value: Value) -> tuple[Site | None, str]:
    """The step that made a value."""
    name = value.name or (value.op.site.expression if value.op and value.op.site.offset >= 0 else "")
    return site_of(value), words.join(": ", name, value.meta.annotation)


def made_in_order(*values: Value | None) -> list[tuple[Site | None, str]]:
    in_cell = {value.op.index: value for value in values if value and value.op}
    return [made(in_cell[index]) for index in sorted(in_cell)]


def shaped(value: Value, run: Run) -> str:
    return f"`{run.name(value)}` {words.shape(value.shape)}"


def receiver(value: Value, run: Run) -> str:
    """A value's name, in parentheses if a method call or an index could not follow it as it stands."""
    name = run.name(value)
    body = parse(name).body
    is_compound = body and isinstance(body[0], ast.Expr) and isinstance(body[0].value, _COMPOUND)
    return f"({name})" if is_compound else name


def typed(value: Value, run: Run) -> str:
    return f"`{run.name(value)}` ({value.meta.signature})"


def callee(failure: Failure) -> str:
    """The failing module or op."""
    site = failure.op.site
    if site.module and any(value.is_parameter for value in failure.op.inputs):
        return f"`{site.module}`"
    return "indexing" if failure.op.name in ("getitem", "setitem") else failure.op.name.rstrip("_")


def explain(
    kind: str, failure: Failure, run: Run, problem: str, fix: str, origin: Value | None = None, what: str = ""
) -> Finding:
    """An error finding. If `origin` was made in the cell, its line is the cause of `what` is wrong."""
    op = failure.op
    cause = (origin and site_of(origin)) or op.site
    if origin is not None and origin.op is not None and cause is not op.site:
        source = cause.expression if cause.offset >= 0 else cause.source_line.partition("= ")[2] or cause.source_line
        named = f", in `{origin.name}`" if origin.name and origin not in op.inputs else ""
        problem += f". {what} comes from `{source}` on {cause.words}{named}"
    elif origin is not None and origin.op is None and origin not in op.inputs:
        problem += f". {what} comes from `{run.name(origin)}`, made before this cell"
    steps = made_in_order(origin, *op.inputs[:3])
    earlier = [
        f"{run.name(value)}: {value.meta.annotation}"
        for value in op.inputs[:3]
        if not value.op and not value.is_parameter
    ]
    return finding(
        kind, "error", cause, problem, fix, [*steps, *((op.site, text) for text in [*earlier, "raised here"])]
    )
