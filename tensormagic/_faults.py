"""Two kinds of failure that are not the user's code failing: bad input, and our own faults."""

from __future__ import annotations

import os


class BadInput(ValueError):
    """A request that cannot be met. The message is one line, and a magic shows it as a UsageError."""


def fault_notice(doing: str, error: Exception) -> str:
    """The one short notice that stands in for a result. With TENSORMAGIC_STRICT set, the fault is raised."""
    if os.environ.get("TENSORMAGIC_STRICT"):
        raise error
    reason = (str(error).splitlines() or [""])[0][:120]
    return f"tensormagic could not {doing} ({type(error).__name__}: {reason})"
