"""A backward that runs, but stops short of a leaf or of a term of the loss."""

from __future__ import annotations

from collections.abc import Iterator

from ...._capture import ops
from ...._render import words
from ...._render.findings import Finding, Severity
from ...cuts import Cut, cut_at, describe_cut, escape_before, find_cut
from ...provenance import made_by
from ...records import Op, Value, ancestors
from ...run import Run
from ...story import finding, made
from .evidence import Evidence

_SUMS = {"add", "add_", "sub", "sub_", "mul", "div", "neg", "sum", "mean", "stack"}


def cut_graphs(seen: Evidence, run: Run) -> Iterator[Finding]:
    told = set()
    for backward in seen.backwards.values():
        loss = backward.inputs[0]
        terms = set(_terms(loss))
        # Terms of the loss that lost their whole graph to a decision, such as an accuracy.
        dead = {cut.op for term in terms if not term.meta.requires_grad and (cut := find_cut(term, run.history))}
        for value, cut in _cuts_behind(loss, terms, run):
            starved = [v for v in ancestors(*cut.op.inputs) if v.is_leaf and v.memory not in seen.reached]
            is_rebuilt = cut.op.name in ops.CONSTRUCTORS | ops.ESCAPES
            is_constant_term = not cut.is_explicit and (value in terms if is_rebuilt else cut.op in dead)
            # Labels, masks and rewards taken from a model that is not being trained are meant to be constants.
            is_lost = is_constant_term or _were_to_learn(starved, seen) or (is_rebuilt and not seen.stepped)
            severity: Severity = "warning" if is_lost and not cut.is_explicit else "note"
            # After an error, the backward that would have reached them may simply not have run.
            if not (starved or is_constant_term) or cut.op.site.line in told or (run.error and severity == "note"):
                continue
            told.add(cut.op.site.line)
            harm = f"`{run.name(cut.source)}` adds nothing to the gradient of `{run.name(loss)}`"
            if starved:
                harm = f"no gradient reaches {words.quoted(dict.fromkeys(map(run.name, starved)), 3)}"
            how, fix = describe_cut(cut, run)
            steps = [made(cut.source), (cut.op.site, "the graph is cut here"), (backward.site, "backward")]
            yield finding("gradient_cut", severity, cut.op.site, f"{harm}: {how}", fix, steps)


def _cuts_behind(loss: Value, terms: set[Value], run: Run) -> Iterator[tuple[Value, Cut]]:
    # How a parameter got its first values, by a deep copy for instance, is no cut.
    for value in ancestors(loss, stop=lambda value: value.is_parameter):
        op = value.op
        if op is None or value.is_parameter:
            continue
        cut = cut_at(value)
        rebuilt = op.name in ops.CONSTRUCTORS and not op.inputs
        added = value in terms and op.name in ("add", "add_") and any(type(a) is float for a in op.args)
        if cut is None and (rebuilt or added) and (escape := escape_before(op, run.history)):
            cut = escape if _flows_into(escape.op, op, run) else None
        if cut:
            yield value, cut


def _flows_into(escape: Op, user: Op, run: Run) -> bool:
    """Python numbers cannot be followed, so go by the names that the statements in between mention."""
    statements = run.statements
    tainted: set[str] = set()
    for statement in dict.fromkeys(
        statements[n] for n in range(escape.site.line, user.site.line + 1) if n in statements
    ):
        carries = statement is statements.get(escape.site.line) or bool(statement.reads & tainted)
        if statement is statements.get(user.site.line):
            return carries
        if carries:
            tainted |= {name for name, _ in (*statement.targets, *statement.mutated)}
    return escape.site.line == user.site.line


def _were_to_learn(leaves: list[Value], seen: Evidence) -> bool:
    """An optimizer holds them, or the cell asks for their gradient."""
    asked = {value.memory for value in seen.missing_reads.values()}
    return any(leaf.memory in seen.stepped or leaf.memory in asked for leaf in leaves)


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
