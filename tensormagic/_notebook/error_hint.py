"""Under the traceback of a failed torch op, annotate its operands. Nothing is run again."""

from __future__ import annotations

import sys
from typing import Any

from IPython.display import display

from .._faults import fault_notice
from .cell_trace import CellTracer
from .config import LiveSettings

_TORCH_ERRORS = (RuntimeError, IndexError, ValueError, TypeError)


class ErrorHint:
    def __init__(self, shell: Any, settings: LiveSettings, tracer: CellTracer) -> None:
        self._shell = shell
        self._settings = settings
        self._tracer = tracer

    def after_cell(self, result: Any) -> None:
        error = result and result.error_in_exec
        explained, self._tracer.explained = self._tracer.explained, None
        if not isinstance(error, _TORCH_ERRORS) or "torch" not in sys.modules or id(error) == explained:
            return
        if not self._settings().error_hints:
            return
        from .._trace.hint import hint_for

        try:
            if hint := hint_for(error, self._shell.user_ns):
                display(hint)
        except Exception as fault:
            print(fault_notice("annotate the operands", fault), file=sys.stderr)
