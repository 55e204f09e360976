"""Walk a live autograd graph into plain records."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from .. import _torch_internals as internals
from .._capture.recorder import Constant, Recorder
from .._describe.facts import dtype_name
from .._describe.module import grad_norm
from .._describe.values import values_of
from .._live.autograd import Saved, edges_behind, grad_fn_of, grad_of, leaf_of, op_name, saved_by
from .._live.deep_graphs import Edges
from .._live.walk import Found, is_tensor
from .._render import words

# From harmless to fatal. A folded node carries its worst member's.
MARKS = ("", "freed", "zero gradient", "no gradient", "inf gradient", "NaN gradient", "overwritten")

OVERWRITTEN = " (overwritten)"
_OPERAND_SLOTS = {"self", "other", "mat1", "mat2", "vec", "batch1", "batch2", "tensors"}


@dataclass(slots=True)
class Node:
    """`kind` is op, leaf, or input (an operand that needs no gradient). `inputs` holds the ids of its operands.

    `saved_bytes` counts each storage at the first node that saves it, and leaves out the leaves' own memory.
    """

    id: int
    kind: str
    op: str
    grad_fn: str | None = None
    name: str | None = None
    shapes: tuple[tuple[int, ...] | None, ...] = ()
    dtype: str = ""
    device: str = ""
    inputs: tuple[int, ...] = ()
    input_slots: tuple[int, ...] = ()  # Which output of each operand.
    module: str = ""
    line: int | None = None
    source: str = ""
    saved: tuple[str, ...] = ()
    saved_bytes: int = 0
    mark: str = ""
    constant: float | None = None  # The 2 of `x**2`, or the 3 of `3 * x` while it is still saved.
    value: float | None = None
    grad: float | None = None
    grad_norm: float | None = None

    @property
    def overwritten(self) -> str:
        """Such as "h that exp saved"."""
        name = next(name for name in self.saved if name.endswith(OVERWRITTEN)).removesuffix(OVERWRITTEN)
        return f"{f'the {name}' if name in ('input', 'result') else name} that {self.op} saved"


@dataclass
class Graph:
    """Ops come first, in the order they ran; then leaves and inputs."""

    nodes: list[Node]
    op_count: int
    roots: list[int]
    leaf_ids: dict[int, int]  # id(tensor) to node, valid while the caller holds the roots.
    saved_leaf_bytes: int = 0


def walk(roots: Mapping[str, torch.Tensor], names: Mapping[int, Found], recorder: Recorder | None) -> Graph:
    """Call inside `unobserved()`."""
    parents = edges_behind(map(grad_fn_of, roots.values()))
    leaves = [node for node in reversed(parents) if not parents[node] and leaf_of(node) is not None]
    ops = _in_running_order(parents.keys() - leaves, parents)
    ids = {node: i for i, node in enumerate([*ops, *leaves])}
    graph = Graph([], len(ops), [], {id(node.variable): ids[node] for node in leaves})
    for node, i in ids.items():
        outputs, edges = internals.node_outputs(node), parents[node]
        _, dtype, device = outputs[0] if outputs else (None, None, None)
        graph.nodes.append(
            Node(
                i,
                "op" if i < len(ops) else "leaf",
                op_name(node) if i < len(ops) else "leaf",
                type(node).__name__,
                None,
                tuple([output[0] for output in outputs]),
                _spelling(dtype),
                _spelling(device),
                tuple([ids[parent] for parent, _ in edges]),
                tuple([slot for _, slot in edges]),
            )
        )
    named = [(found.value, found) for found in names.values() if is_tensor(found.value)]
    by_memory = {internals.memory_id(tensor): found.name for tensor, found in reversed(named)}
    by_memory.pop(0, None)
    _read_saved(graph, ops, [node.variable for node in leaves], by_memory)
    for tensor, found in reversed(named):
        if (at := ids.get(grad_fn_of(tensor), graph.leaf_ids.get(id(tensor)))) is not None:
            _name(graph.nodes[at], found.name, tensor)
    for name, root in roots.items():
        if (at := ids.get(grad_fn_of(root))) is not None:
            _name(graph.nodes[at], (name[:1] not in "[" and name) or graph.nodes[at].name or name, root)
            graph.roots.append(at)
    _read_gradients(graph, [node.variable for node in leaves])
    if recorder is not None:
        _place(graph, ops, recorder)
    return graph


@lru_cache(maxsize=256)
def _spelling(dtype_or_device: object) -> str:
    return str(dtype_or_device or "").removeprefix("torch.")


def _in_running_order(ops: set[Any], parents: Mapping[Any, Edges]) -> list[Any]:
    """Sequence numbers are per thread, so they only suggest an order; operands must still come first."""
    ordered: dict[Any, None] = {}
    stack = sorted(filter(ops.__contains__, parents), key=internals.node_number, reverse=True)
    while stack:
        for parent, _ in parents[stack[-1]]:
            if parent not in ordered and parent in ops:
                stack.append(parent)
                break
        else:
            ordered[stack.pop()] = None
    return list(ordered)


def _read_saved(graph: Graph, ops: list[Any], leaves: list[torch.Tensor], names: Mapping[int, str]) -> None:
    """`names` is by memory."""
    of_leaves = set(map(internals.memory_id, leaves))
    counted = set()
    for node, record in zip(ops, graph.nodes, strict=False):
        record.constant = internals.saved_exponent(node)
        for saved in saved_by(node):
            memory = 0 if saved.tensor is None else internals.memory_id(saved.tensor)
            if (
                saved.slot == "other"
                and saved.tensor is not None
                and not saved.tensor.dim()
                and len(record.inputs) == 1
                and memory not in names
            ):
                record.constant = _scalar(saved.tensor)
            else:
                record.saved += (_saved_name(saved, names.get(memory)),)
            if saved.state != "kept" and saved.state in MARKS:
                record.mark = max(record.mark, saved.state, key=MARKS.index)
            if saved.tensor is not None and memory not in counted:
                counted.add(memory)
                nbytes = saved.tensor.untyped_storage().nbytes() if memory and not saved.tensor.is_meta else 0
                if memory in of_leaves:
                    graph.saved_leaf_bytes += nbytes
                else:
                    record.saved_bytes += nbytes


def _saved_name(saved: Saved, variable: str | None) -> str:
    role = "input" if saved.slot in _OPERAND_SLOTS else "extras" if saved.slot[:-1] == "result" else saved.slot
    return (variable or role) + {"packed": " (packed by a hook)", "overwritten": OVERWRITTEN}.get(saved.state, "")


def _scalar(tensor: torch.Tensor | None) -> float | None:
    if tensor is None or tensor.is_nested or tensor.numel() != 1 or tensor.is_complex():
        return None
    values = values_of(tensor)
    return float(values.pieces[0]) if values.pieces and values.in_shape else None


def _name(node: Node, name: str | None, tensor: torch.Tensor) -> None:
    node.name, node.value, node.grad = name, _scalar(tensor), _scalar(grad_of(tensor))


def _read_gradients(graph: Graph, leaves: list[torch.Tensor]) -> None:
    records = graph.nodes[graph.op_count :]
    for record, leaf in zip(records, leaves, strict=True):
        _name(record, record.name, leaf)
        record.grad_norm = grad_norm(leaf)
    # Until backward has been through this graph, a missing or zero gradient is nothing to remark on.
    waiting = any(op.saved for op in graph.nodes) and not any(op.mark == "freed" for op in graph.nodes)
    if any(record.grad_norm is not None for record in records):
        for record, leaf in zip(records, leaves, strict=True):
            norm = record.grad_norm
            if waiting and not norm:
                continue
            if norm is None:
                record.mark = "no gradient" if leaf.grad is None else ""
            elif not norm or not math.isfinite(norm):
                record.mark = f"{words.number(norm) if norm else 'zero'} gradient"


def _place(graph: Graph, ops: list[Any], recorder: Recorder) -> None:
    constants = recorder.constant_operands()
    inputs: dict[Constant, int] = {}
    sources: dict[Any, str] = {}
    for node, record in zip(ops, graph.nodes, strict=False):
        number = internals.node_number(node)
        if (call := recorder.placements.of(number)) is None:
            continue
        if call.site not in sources:
            sources[call.site] = call.site.expression
        record.module, record.line, record.source = call.site.module, call.site.line, sources[call.site]
        if len(node.next_functions) > len(record.inputs) or number == call.end - 1:
            for constant in constants.pop(call.first, ()):
                if constant not in inputs:
                    inputs[constant] = len(graph.nodes)
                    shapes, dtype = (constant.shape,), dtype_name(constant.dtype)
                    graph.nodes.append(Node(len(graph.nodes), "input", "input", None, constant.name, shapes, dtype))
                record.inputs += (inputs[constant],)
                record.input_slots += (0,)
