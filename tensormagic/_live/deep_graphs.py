"""Keep a deep graph safe to free after we have walked it.

torch frees a chain of nodes in a loop. But once Python has seen a node, recent versions free it by recursion,
and some 30,000 in a row overflow the C stack. So every so often, a node is given an object that holds the node's
own operands a moment longer, and lets go of them from a loop. Nothing outlives the node that holds it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any, ClassVar

from .. import _torch_internals as internals

STRETCH = 1_000  # The most nodes that are freed by recursion in a row.


class _Relay:
    _state: ClassVar = threading.local()  # On the class, so that it is still there while Python shuts down.

    def __init__(self, operands: list[Any]) -> None:
        self._operands = operands

    def __del__(self) -> None:
        waiting = getattr(self._state, "waiting", None)
        if waiting is not None:
            waiting += self._operands
            return
        self._state.waiting = waiting = self._operands
        try:
            while waiting:
                waiting.pop()
        finally:
            self._state.waiting = None


def make_safe_to_free(nodes: Iterable[Any]) -> None:
    stretches = {node: internals.node_number(node) // STRETCH for node in nodes if node.next_functions}
    for node, stretch in stretches.items():
        earlier = [parent for parent, _ in node.next_functions if stretches.get(parent, stretch) != stretch]
        if earlier and "tensormagic" not in node.metadata:
            node.metadata["tensormagic"] = _Relay(earlier)
