"""The boxes and arrows that are actually drawn."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from .._render import words
from .fold import Folder, Group
from .nodes import MARKS, Graph, Node


@dataclass(frozen=True)
class Box:
    """One drawn node. `kind` is op, leaf, input or fold, and `members` are node ids."""

    id: int
    kind: str
    name: str  # The user's name for its result.
    title: str
    subtitle: str
    details: tuple[str, ...]
    mark: str
    mark_text: str
    module: str  # The module box that it is drawn in.
    members: tuple[int, ...]
    is_root: bool


@dataclass(frozen=True)
class Arrow:
    source: int
    target: int
    label: str


def build_view(
    graph: Graph, folder: Folder, groups: Sequence[Group], most: int | None
) -> tuple[list[Box], list[Arrow]]:
    """With no `most`, every leaf gets its own box."""
    nodes = graph.nodes
    members = [list(range(group.start, group.end)) for group in groups]
    box_of = [box for box, ids in enumerate(members) for _ in ids] + [-1] * (len(nodes) - graph.op_count)
    users: dict[int, dict[int, None]] = {node.id: {} for node in nodes[graph.op_count :]}
    for node in nodes[: graph.op_count]:
        for source in node.inputs:
            if source >= graph.op_count:
                users[source][box_of[node.id]] = None
    # A leaf joins the fold that uses it. Shared and loose leaves stay out while there is room.
    free = [
        i
        for i, boxes in users.items()
        if len(boxes) > 1 or not nodes[i].module or groups[next(iter(boxes))].kind == "op"
    ]
    spare = len(free) if most is None else max(0, min(most - len(groups), 6 + sum(g.kind == "op" for g in groups)))
    apart = set(sorted(free, key=lambda i: (nodes[i].kind == "input", not nodes[i].name))[:spare])
    for i, boxes_using in users.items():
        if i in apart:
            members.append([])
        box_of[i] = len(members) - 1 if i in apart else min(boxes_using)
        members[box_of[i]].append(i)
    roots = set(graph.roots)
    boxes = []
    for i, ids in enumerate(members):
        held = [nodes[j] for j in ids]
        if len(held) == 1 and (i >= len(groups) or groups[i].kind == "op"):
            inside = held[0].module if i < len(groups) else _common_home(users[ids[0]], groups, held[0].module)
            boxes.append(_single(i, held[0], inside, ids[0] in roots))
        else:
            boxes.append(_folded(i, held, groups[i], folder, roots))
    return boxes, _arrows(nodes, box_of)


def _common_home(users: dict[int, None], groups: Sequence[Group], owner: str) -> str:
    return owner if all(groups[box].path == owner and groups[box].kind != "module" for box in users) else ""


def _single(box: int, node: Node, module: str, is_root: bool) -> Box:
    name = words.clip(node.name or "", 48) + (
        f" = {words.number(node.value, 4)}" if node.name and node.value is not None else ""
    )
    details = []
    if node.kind != "op" or is_root:
        details.append(node.dtype + _shape(node, 0) + f" on {node.device}" * (node.device not in ("", "cpu")))
    if node.kind != "op" and node.value is not None and not node.name:
        details[0] += f" = {words.number(node.value, 4)}"
    if node.grad is not None:
        details.append(f"grad {words.number(node.grad, 4)}")
    elif node.grad_norm and math.isfinite(node.grad_norm):
        details.append(f"grad norm {words.number(node.grad_norm)}")
    if node.line:
        details.append(f"line {node.line}: {words.clip(node.source, 36)}")
    if node.saved:
        size = f" ({words.size(node.saved_bytes)})" if node.saved_bytes >= 100 else ""
        details.append(
            "saved tensors freed"
            if node.mark == "freed"
            else f"saves {words.clip(', '.join(dict.fromkeys(node.saved)), 40)}{size}"
        )
    title = node.op if node.kind == "op" else "" if node.name else node.kind
    title += f" {words.number(node.constant, 4)}" * (node.constant is not None)
    return Box(
        box, node.kind, name, title, "", tuple(details), node.mark, _mark_text(node, False), module, (node.id,), is_root
    )


def _folded(box: int, held: Sequence[Node], group: Group, folder: Folder, roots: set[int]) -> Box:
    ops, leaves = held[: group.end - group.start], [node for node in held if node.kind == "leaf"]
    title, subtitle = folder.title(group)
    uses = Counter(source for op in ops for source in op.inputs)
    if group.kind == "module" and leaves and (calls := min(uses[leaf.id] for leaf in leaves)) > 1:
        subtitle += f" x{calls:,} steps"
    facts = [words.count(len(ops), "op")]
    if leaves:
        facts += [words.count(len(leaves), "leaf", "leaves")] * (group.kind == "op")
        facts.append(f"{_short_count(sum(math.prod(leaf.shapes[0] or ()) for leaf in leaves))} params")
    if saved := sum(op.saved_bytes for op in ops):
        facts.append(f"saves {words.size(saved)}")
    worst = max(held, key=lambda node: MARKS.index(node.mark))
    norms = [leaf.grad_norm for leaf in leaves if leaf.grad_norm is not None]
    if norms and math.isfinite(norm := math.hypot(*norms)):
        facts.append(f"grad norm {words.number(norm)}")
    lines = {op.line for op in ops if op.line}
    facts += [f"line {words.clip(words.ranges(lines), 16)}"] * bool(lines) + ["freed"] * (worst.mark == "freed")
    result = next((op for op in reversed(ops) if op.id in roots), ops[-1])
    names = [op.name for op in ops if op.name and op is not result and op.name.isidentifier()][-2:]
    name = words.clip(", ".join([*names, *filter(None, [result.name])]), 40)
    name += f" = {words.number(result.value, 4)}" if result.value is not None and result.name else ""
    inside = group.path.rpartition(".")[0] if group.kind == "module" else group.path
    ids = tuple(node.id for node in held)
    return Box(
        box,
        "fold",
        name,
        title,
        subtitle,
        (", ".join(facts),),
        worst.mark,
        _mark_text(worst, True),
        inside,
        ids,
        result.id in roots,
    )


def _mark_text(node: Node, folded: bool) -> str:
    if node.mark == "overwritten":
        return f"{node.overwritten} was overwritten"
    if node.mark in ("", "freed"):
        return ""
    return node.mark + (f": {words.clip(node.name or 'a leaf', 48)}" if folded else "")


def _short_count(amount: int) -> str:
    for suffix, scale in (("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if amount >= scale:
            return f"{amount / scale:.3g}{suffix}"
    return str(amount)


def _shape(node: Node, slot: int) -> str:
    shape = node.shapes[slot] if slot < len(node.shapes) else None
    return "" if shape is None else words.shape(shape)


def _arrows(nodes: Sequence[Node], box_of: Sequence[int]) -> list[Arrow]:
    crossings: dict[tuple[int, int], dict[tuple[int, int], None]] = {}
    for node in nodes:
        for operand, slot in zip(node.inputs, node.input_slots, strict=True):
            if box_of[operand] != box_of[node.id]:
                crossings.setdefault((box_of[operand], box_of[node.id]), {})[operand, slot] = None
    arrows = []
    for (source_box, target_box), edges in crossings.items():
        last, slot = next(reversed(edges))
        source = nodes[last]
        label = _shape(source, slot) if source.kind == "op" and source.shapes[slot : slot + 1] != ((),) else ""
        operands = [nodes[i] for i in source.inputs if nodes[i].kind != "input"]
        for now, before in ((source.dtype, [o.dtype for o in operands]), (source.device, [o.device for o in operands])):
            if any(earlier != now for earlier in before):
                label += f" {now}"
        arrows.append(
            Arrow(source_box, target_box, (label + f" and {len(edges) - 1:,} more" * (len(edges) > 1)).strip())
        )
    return arrows
