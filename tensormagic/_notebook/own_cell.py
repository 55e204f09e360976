"""What a cell that we run ourselves needs from the shell: its source in tracebacks, silence, and a progress line."""

from __future__ import annotations

import contextlib
import linecache
import sys
import time
from collections.abc import Iterator
from typing import Any

from IPython.display import display
from IPython.utils.capture import capture_output

_PATIENCE_SECONDS = 2.0


def register_source(shell: Any, body: str, header: str = "# %%tensor_compare") -> tuple[str, str]:
    """The body as Python, with line numbers as the editor counts them, and a file name for tracebacks."""
    source = shell.transform_cell(f"{header}\n{body}")
    filename = f"<cell-{len(shell.history_manager.input_hist_raw) - 1}-{abs(hash(source)):x}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    return source, filename


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Swallow what a repeated run prints, displays or plots."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    figures = pyplot.get_fignums() if pyplot else []
    with capture_output():
        if pyplot and figures:
            pyplot.figure()  # Or it would draw over the first run's plot.
        try:
            yield
        finally:
            for number in set(pyplot.get_fignums()) - set(figures) if pyplot else ():
                pyplot.close(number)  # type: ignore[union-attr]


class Progress:
    """Appears only once a run has taken a while, and gives its place to the report."""

    def __init__(self, shell: Any) -> None:
        self._started = time.monotonic()
        self._can_update = hasattr(shell, "kernel")
        self._handle: Any = None

    def __call__(self, text: str) -> None:
        if time.monotonic() - self._started < _PATIENCE_SECONDS:
            return
        bundle = {"text/plain": f"comparing... {text}"}
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = display(bundle, raw=True, display_id=self._can_update or None)

    def show(self, report: Any) -> None:
        (self._handle.update if self._handle else display)(report)
