"""Without a recording, infer each op's module from the parameters that it and its neighbours use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch

from .nodes import Graph

_VIEWS = {"view", "reshape", "expand"}
_WEIGHT_PREPARATION = {"transpose", "to", *_VIEWS}


def _common(a: str, b: str) -> str:
    shared = []
    for left, right in zip(a.split("."), b.split("."), strict=False):
        if left != right:
            break
        shared.append(left)
    return ".".join(shared)


def infer_modules(graph: Graph, owners: Mapping[int, Sequence[str]], modules: Mapping[str, torch.nn.Module]) -> None:
    """`owners` gives the modules that hold each leaf; a tied weight has several."""
    ops = graph.nodes[: graph.op_count]
    anchors = _anchor(graph, owners, modules)
    trailing: dict[str, list[str]] = {}
    for start, end in pairwise([*anchors, len(ops)]):
        before, after = ops[start].module, ops[end].module if end < len(ops) else ""
        gap, shared = ops[start + 1 : end], _common(before, after)
        block = _block_of(before, shared, modules)
        siblings = block.rpartition(".")[0]
        if block and siblings == shared:  # Between two blocks of a list. The list itself runs no ops.
            trailing[siblings], taken = [op.op for op in gap], len(gap)
        else:  # After the last block, take the same closing ops that the others had.
            closing = zip(trailing.get(siblings, ()), gap, strict=False)
            taken = next(
                (i for i, (name, op) in enumerate(closing) if name != op.op),
                min(len(gap), len(trailing.get(siblings, ()))),
            )
        for i, op in enumerate(gap):
            op.module = block if i < taken else shared
        # A Linear flattens its input and restores its output.
        if gap and gap[0].op in _VIEWS and gap[0].inputs == (start,) and ops[start].op in ("addmm", "mm"):
            gap[0].module = before
        if (
            gap
            and after
            and gap[-1].op in _VIEWS
            and any(op.op in ("addmm", "mm") and end - 1 in op.inputs for op in ops[end : end + 2])
        ):
            gap[-1].module = after


def _anchor(graph: Graph, owners: Mapping[int, Sequence[str]], modules: Mapping[str, torch.nn.Module]) -> list[int]:
    """Give a module to each op that uses a parameter, and return those ops in order."""
    candidates = dict(owners)
    uses: list[tuple[int, Sequence[str]]] = []
    for op in graph.nodes[: graph.op_count]:
        if used := next((candidates[i] for i in op.inputs if i in candidates), None):
            uses.append((op.id, used))
            if op.op in _WEIGHT_PREPARATION:
                candidates[op.id] = used
    following = ""
    for index, paths in reversed(uses):
        op = graph.nodes[index]
        is_lookup = op.op == "embedding"
        op.module = following = max(
            paths,
            key=lambda path: (
                isinstance(modules[path], torch.nn.Embedding) == is_lookup,
                len(_common(path, following)),
            ),
        )
    return [index for index, _ in uses]


def _block_of(path: str, outside: str, modules: Mapping[str, torch.nn.Module]) -> str:
    """The outermost numbered module with children that lies on `path` below `outside`."""
    parts = path.split(".")
    for length in range(len(outside.split(".")) + 1 if outside else 1, len(parts)):
        if parts[length - 1].isdigit() and (block := ".".join(parts[:length])) in modules:
            return block
    return ""
