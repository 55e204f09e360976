"""Starts and stops one trace, and turns it into a report."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any, TypeAlias

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _torch_internals as internals
from .._capture.recorder import Recorder
from .._capture.sites import Locator
from .._capture.source import Cell, file_text, parse
from .._faults import BadInput, fault_notice
from .._live.autograd import grad_fn_of
from .._live.scope import frame_locals, frame_namespace, user_variables
from .._render import words
from .._render.findings import Finding, ranked
from .._render.report import Report
from .._settings import Settings
from .failures import read_refusal
from .history import History
from .lines import LineTracer
from .report import TraceReport
from .rules import CHECKS, ERROR_RULES
from .run import Run
from .statements import Statement
from .table import TableBuilder
from .watcher import GRAD_ACCESS, STEPS_IN_FULL, Watcher

# Draws named tensors with the help of the recording. The graph feature is passed in, not imported.
Draw: TypeAlias = Callable[[Mapping[str, torch.Tensor], Mapping[str, Any], Recorder], Report]


def with_block(frame: FrameType) -> Cell:
    """The body of the `with` statement that a frame is entering."""
    filename, line = frame.f_code.co_filename, frame.f_lineno
    text = file_text(filename)
    for node in ast.walk(parse(text)):
        if isinstance(node, ast.With) and node.lineno <= line <= (node.items[-1].context_expr.end_lineno or 0):
            return Cell(filename, text, node.body[0].lineno, node.end_lineno or line)
    return Cell(filename, text, line + 1)


class TraceSession:
    def __init__(self, settings: Settings, *, ops: bool = False, draw: Draw | None = None) -> None:
        if missing := internals.missing_for("tracing"):
            raise BadInput(missing)
        self.report = TraceReport(max_rows=settings.max_rows)
        self.wants_calls = self.has_seen_enough = False
        self._settings = settings
        self._with_ops = ops
        self._draw = draw

    def start(self, cell: Cell, frame: FrameType, *, whole_cell: bool) -> None:
        """Watch `frame` from its next line. A whole cell is many frames, one for each top-level statement."""

        def is_root(other: FrameType) -> bool:
            code = other.f_code
            return other is frame or (
                whole_cell and code.co_name[0] == "<" and not code.co_flags & inspect.CO_OPTIMIZED
            )

        at_top_level = frame_namespace(frame) is frame.f_globals

        def namespace() -> Mapping[str, Any]:
            return frame.f_globals if at_top_level else frame_namespace(frame)

        budget = self._settings.max_search_objects
        locator = Locator(cell, is_root, namespace, budget)
        with internals.without_torch_function():
            history = History(user_variables(namespace()), budget)
        self._tracer = LineTracer(cell, is_root, self)
        table = TableBuilder(history, locator, namespace, budget)
        self._run = Run(self._settings, locator, history, table, namespace, self._tracer.statements)
        self._checks = [kind(self._run) for kind in CHECKS]
        self._watcher = Watcher(self._run, self._checks)
        self._watcher.is_placing = self._draw is not None
        self._watcher.tracer = self._tracer.on_call
        self._frame = frame
        # swap_tensors refuses a tensor that has a weak reference, and Module.to may call it.
        self._swap_tensors: Callable[..., None] = torch.utils.swap_tensors
        torch.utils.swap_tensors = self._forget_then_swap
        self._step_hook = register_optimizer_step_pre_hook(partial(self._run.guarded, self._before_step))
        self._watcher.start()
        self._tracer.start(frame)

    def finish(self, error: BaseException | None) -> TraceReport:
        run = self._run
        try:
            intact = self._tracer.stop()
        finally:
            self._watcher.stop()
            self._step_hook.remove()
            torch.utils.swap_tensors = self._swap_tensors
            for check in self._checks:
                check.close()
        try:
            if not intact and not isinstance(error, KeyboardInterrupt):
                run.skip("line-by-line results, after a debugger or profiler took over", run.line)
            if not run.statements and not run.locator.cell.text:
                run.skip("line-by-line results, because the source is not available", None)
            self._tracer.end_statement()
            with internals.without_torch_function():
                self._fill_report(error)
        finally:
            run.history.close()
            frame_locals(self._frame)  # Clears the snapshot that tracing left on the frame.
            run.error = None
            del self._run, self._checks, self._watcher, self._tracer, self._frame
        return self.report

    @internals.interrupt_safe
    def _fill_report(self, error: BaseException | None) -> None:
        run, report = self._run, self.report
        run.error, raised_in = error, None
        if run.failure and not any(
            id(link) == run.failure.error_id and type(link) is run.failure.error_type for link in _chain(error)
        ):
            run.failure = None
        if error is not None:
            run.failure = run.failure or self._run.guarded(read_refusal, error, run)
            lines = run.locator.cell.lines_in(error)
            run.error_line = lines[-1] if lines else None
            raised_in = run.statements.get(lines[0]) if lines else None
            report.error = f"{type(error).__name__}: {words.clip(str(error), 300)}"
        run.history.learn_names(user_variables(run.namespace()), self._settings.max_search_objects)
        report.findings = ranked(self._findings())
        report.lines = run.table.lines(run.statements, raised_in, self._with_ops)
        report.op_count = run.history.count
        report.unwatched = tuple(
            region + (f" (line {words.ranges(lines)})" if lines else "") for region, lines in run.unwatched.items()
        )
        if self._draw and not isinstance(error, KeyboardInterrupt):
            report.graph = self._draw(self._graph_roots(), run.namespace(), self._watcher)
        report.finished = True

    def _findings(self) -> list[Finding]:
        distinct: dict[object, Finding] = {}  # Two rules may see the same mistake.
        for check in self._checks:
            for finding in self._judge(check.findings):
                distinct.setdefault((finding.kind, finding.severity, finding.location), finding)
        found = list(distinct.values())
        if self._run.failure and not any(finding.severity == "error" for finding in found):
            failure = self._run.failure
            for rule in ERROR_RULES:
                if explained := self._judge(lambda rule=rule: filter(None, [rule(failure, self._run)])):  # type: ignore[misc]
                    return [*explained, *found]
        return found

    def _judge(self, rule: Callable[[], Any]) -> Sequence[Finding]:
        try:
            return list(rule())
        except Exception as error:
            self._run.skip(fault_notice("apply one of its rules", error), None)
            return []

    def _graph_roots(self) -> dict[str, torch.Tensor]:
        """The newest named tensor that has a graph, and any other that no later op read."""
        live = [(t, v) for t, v in self._run.history.live() if v.name and v.op and grad_fn_of(t) is not None]
        live.sort(key=lambda pair: -internals.node_number(pair[0].grad_fn))
        return {
            str(v.name): t
            for i, (t, v) in enumerate(live[:50])
            if i == 0 or (not v.used and str(v.name).isidentifier())
        }

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if site := self._run.locator.locate(sys._getframe()):
            for check in self._checks:
                check.optimizer_steps(optimizer, site, len(args) > 1 or bool(kwargs.get("closure")))

    def _forget_then_swap(self, first: torch.Tensor, second: torch.Tensor) -> None:
        for tensor in (first, second):
            self._run.history.forget(tensor)
        self._swap_tensors(first, second)

    # The line tracer's listener

    def statement_started(self, statement: Statement) -> None:
        run = self._run
        run.statement, run.statement_first_op = statement, run.history.count
        run.table.start(statement)
        runs = run.table.row.runs
        self.wants_calls = runs == 1
        self.has_seen_enough = runs > STEPS_IN_FULL and not self._with_ops
        self._watcher.ignored = GRAD_ACCESS if runs > STEPS_IN_FULL else ()
        made_by = statement.constructor
        run.history.start_statement((made_by, run.locator.line_site(statement.line)) if made_by else None)
        if statement.mutated and not self.has_seen_enough:
            for check in self._checks:
                self._run.guarded(check.statement_started, statement)

    def statement_ended(self, statement: Statement, completed: bool) -> None:
        self.wants_calls = False
        if completed and statement.mutated and not self.has_seen_enough:
            for check in self._checks:
                self._run.guarded(check.statement_ended, statement)
        table = self._run.table
        if completed and (statement.targets or table.row.written):
            self._run.guarded(table.bind_results, statement)
        table.end()
        self._run.history.constructor = None

    def call_started(self, frame: FrameType) -> bool:
        return bool(self._run.guarded(self._run.table.call_started, frame))

    def call_ended(self, result: Any) -> None:
        self._run.guarded(self._run.table.call_ended, result)

    def step_aside(self, region: str) -> None:
        self._watcher.pause()
        if region:
            self._run.skip(region, self._run.line)

    def step_back(self) -> None:
        self._watcher.resume()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__
