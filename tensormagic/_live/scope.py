"""The variables that the user can type."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

# Names under which an interactive prompt keeps past results and inputs.
RESULT_NAME = re.compile(r"_{1,3}|_\d+|Out|_oh")
_NOT_THE_USERS = re.compile(r"_{1,3}|_i?\d+|_i{1,3}|_[iod]h|In|Out|__\w+__|exit|quit|get_ipython|@.*|\.\d+")


def user_variables(namespace: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in list(namespace.items())
        if type(name) is str and name and not (name[0] in "_IOeqg@." and _NOT_THE_USERS.fullmatch(name))
    }


def frame_locals(frame: FrameType) -> Mapping[str, Any]:
    """A frame's local variables, read without making any of them live longer."""
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return frame.f_locals
    view = frame.f_locals
    variables = dict(view)
    if sys.version_info < (3, 13) and frame.f_trace is None:
        # The frame keeps this snapshot, which would outlive a later `del x`. Under a tracer it is
        # refreshed at every line, and written back, so it must be left whole.
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            view.pop(name, None)
    return variables


def frame_namespace(frame: FrameType) -> Mapping[str, Any]:
    """Everything that code in this frame can name, locals first."""
    local = frame_locals(frame)
    if local is frame.f_globals:
        return local
    return {**local, **{name: value for name, value in frame.f_globals.items() if name not in local}}
