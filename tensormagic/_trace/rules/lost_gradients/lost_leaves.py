"""A tensor that is treated as a leaf, but is the result of an op."""

from __future__ import annotations

from collections.abc import Iterator

from ...._capture.sites import Site
from ...._live.autograd import grad_fn_of
from ...._render.findings import Finding
from ...provenance import made_by
from ...records import Value, ancestors
from ...run import Run
from ...story import finding, made, site_of
from .evidence import Evidence


def lost_leaves(seen: Evidence, run: Run) -> Iterator[Finding]:
    for site, value in [*seen.missing_reads.items(), *_refused_by_an_optimizer(run)]:
        leaf, cause = next((v for v in ancestors(value) if v.is_leaf), None), site_of(value)
        if leaf is None or leaf is value or cause is None:
            continue
        name = run.name(value)
        message = f"`{name}` is the result of `{cause.expression}` on {cause.words}, not a leaf, "
        message += f"so `{name}.grad` stays None"
        trips_on_none = isinstance(run.error, (TypeError, AttributeError, ValueError)) and not run.failure
        fatal = trips_on_none and run.error_line == site.line
        steps = [made(value), (site, "raised here" if fatal else "reads None")]
        yield finding("leaf_lost", "error" if fatal else "warning", cause, message, _fix(name, value, leaf), steps)


def _refused_by_an_optimizer(run: Run) -> list[tuple[Site, Value]]:
    """An optimizer refuses a non-leaf in its own Python code, so there is no failed op to look at."""
    statement = run.statements.get(run.error_line or 0)
    if statement is None or not isinstance(run.error, ValueError) or "non-leaf" not in str(run.error):
        return []
    given = [v for t, v in run.history.live() if grad_fn_of(t) and (v.name or "").partition("[")[0] in statement.reads]
    return [(run.locator.line_site(statement.line), value) for value in given[:1]]


def _fix(name: str, value: Value, leaf: Value) -> str:
    took_its_name = any(v.name == value.name for v in ancestors(*value.parents, most=8))
    if leaf.name not in (None, value.name) and not took_its_name:
        return f"call `{name}.retain_grad()` before backward, or read `{leaf.name}.grad`"
    if any(made_by(v, {"grad"}) for v in ancestors(value, most=8)):
        return f"update in place, under `torch.no_grad()`: `{name} -= ...`"
    return f"make it a leaf last: `{name} = (...).detach().requires_grad_()`"
