"""What the rules can see: the record of one run, and the hooks of a rule that must look while it happens."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _torch_internals as internals
from .._capture.sites import Locator, Site
from .._faults import fault_notice
from .._live.autograd import grad_fn_of, leaf_of, nodes_behind
from .._render.findings import Finding
from .._settings import Settings
from .history import History, tensors_among
from .provenance import follow
from .records import Failure, Op, Value
from .statements import Statement
from .table import TableBuilder


@dataclass(slots=True)
class LiveCall:
    """An op with its real operands. It is valid only during a hook; keep the Op, never this."""

    op: Op
    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]  # In step with op.inputs.
    written: list[torch.Tensor]
    result: Any = None
    outputs: Sequence[torch.Tensor] = ()
    after: Sequence[Callable[[LiveCall], None]] = ()
    _nodes: list[Any] | None = None
    _leaves: list[torch.Tensor] | None = None

    def nodes(self) -> list[Any]:
        """For a backward call, every node of the graph."""
        if self._nodes is None:
            roots = tensors_among(self.args[:1]) or self.tensors[:1]
            self._nodes = nodes_behind(map(grad_fn_of, roots))
        return self._nodes

    def leaves(self) -> list[torch.Tensor]:
        if self._leaves is None:
            self._leaves = [leaf for leaf in map(leaf_of, self.nodes()) if leaf is not None]
        return self._leaves


@dataclass
class Run:
    settings: Settings
    locator: Locator
    history: History
    table: TableBuilder
    namespace: Callable[[], Mapping[str, Any]]
    statements: Mapping[int, Statement] = field(default_factory=dict)
    statement: Statement | None = None  # The one that is running.
    statement_first_op: int = 0
    first_node: int = field(default_factory=internals.next_node_number)
    failure: Failure | None = None  # At the end, only a failure that stopped the cell.
    error: BaseException | None = None
    error_line: int | None = None
    broken: bool = False
    backwards: list[Op] = field(default_factory=list)  # The latest few that finished.
    unwatched: dict[str, set[int]] = field(default_factory=dict)

    @property
    def line(self) -> int | None:
        return self.statement.line if self.statement else None

    def skip(self, region: str, line: int | None) -> None:
        self.unwatched.setdefault(region, set()).update(filter(None, [line]))

    def guarded(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """Do some of our work in the middle of the user's. A fault of ours ends the watching, never their cell."""
        if self.broken:
            return None
        grad_enabled = torch.is_grad_enabled()
        try:
            with internals.without_torch_function():
                return step(*arguments)
        except KeyboardInterrupt:  # It may have kept `unobserved` from ending.
            internals.set_grad_enabled(grad_enabled)
            raise
        except Exception as error:
            self.broken = True
            self.skip(f"the rest of the cell: {fault_notice('keep watching', error)}", self.line)
            return None

    def statement_that_set(self, name: str) -> Statement | None:
        """The last statement of the cell that ran and bound this name."""
        ran = (s for s in self.statements.values() if name in dict(s.targets) and self.table.runs_of(s))
        return max(ran, key=lambda statement: statement.line, default=None)

    def temporary_behind(self, value: Value) -> Value | None:
        """What a value is a view of, if the running statement made that and no variable holds it."""
        base = follow(value, lambda child, parent: child.memory == parent.memory)
        is_new = base.op is not None and base.op.index >= self.statement_first_op and base.op.name != "from_numpy"
        return base if is_new and not base.name else None

    def bound_on(self, line: int) -> str:
        """What a line binds, such as `loss` or `values, indices`, or nothing."""
        statement = self.statements.get(line)
        if statement is None:
            return ""
        targets = statement.targets[-1:] if statement.is_one_line_loop else statement.targets
        return ", ".join(name for name, _ in targets[:3])

    def name(self, value: Value) -> str:
        """The user's words for a value: its variable, or else the expression that made it."""
        typed = self.failure.names.get(value) if self.failure else None
        if name := typed or value.name:
            return name
        if value.op is None:
            return value.meta.signature
        site, failed = value.op.site, self.failure.op.site if self.failure else None
        if (
            failed
            and site.module not in ("", failed.module)
            and (site.code, site.offset) == (failed.code, failed.offset)
        ):
            return f"output of {site.module}"  # The call that the user typed never returned.
        return site.expression or value.op.name


class Check:
    """A rule for a silent mistake. Its hooks gather evidence from live tensors, and `findings` judges it.

    Hooks run with torch function overrides off. Ops on tensors belong inside `unobserved()`.
    """

    watches_every_step = True  # False where a loop's first steps show all there is to see.

    def __init__(self, run: Run) -> None:
        self.run = run

    def watches(self, name: str, writes: bool) -> bool:
        """Whether `after` should be called for this kind of op."""
        return False

    def watches_before(self, name: str, writes: bool) -> bool:
        """Whether `before` should be called for this kind of op."""
        return False

    def before(self, call: LiveCall) -> None:
        return

    def after(self, call: LiveCall) -> None:
        return

    def failed(self, call: LiveCall) -> None:
        """Any op raised."""

    def optimizer_steps(self, optimizer: torch.optim.Optimizer, site: Site, has_closure: bool) -> None:
        """An optimizer is about to step."""

    def statement_started(self, statement: Statement) -> None:
        return

    def statement_ended(self, statement: Statement) -> None:
        return

    def close(self) -> None:
        """Remove any hook that was added to torch."""

    def findings(self) -> Iterable[Finding]:
        raise NotImplementedError
