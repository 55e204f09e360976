"""Write a view as DOT."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import graphviz

from .._render import words
from .fold import short_path
from .nodes import MILD_MARKS
from .view import Arrow, Box

# Nodes bring their own light background, and lines are mid-grey, so the picture suits any page.
_GREY, _INK, _RED, _AMBER = "#858585", "#1f2328", "#cf222e", "#9a6700"
_FILL = {"op": "#f4f5f7", "fold": "#ece6fa", "leaf": "#dbeafe", "input": "#ffffff"}
_ROOT_FILL = "#d8f3dc"
_FONT = "Helvetica,Arial,sans-serif"
_STYLE = {"op": "filled,rounded", "fold": "filled,rounded", "leaf": "filled", "input": "filled,dashed"}
_GRAPH = {"bgcolor": "transparent", "ranksep": "0.2", "nodesep": "0.25", "fontname": _FONT}
_NODE = {
    "shape": "box",
    "fontname": _FONT,
    "fontsize": "11",
    "fontcolor": _INK,
    "height": "0.28",
    "width": "0.5",
    "margin": "0.12,0.04",
}
_EDGE = {"color": _GREY, "fontcolor": _GREY, "fontname": _FONT, "fontsize": "9", "arrowsize": "0.6"}
_FRAME = {
    "labeljust": "l",
    "style": "rounded",
    "color": "#85858566",
    "fontcolor": _GREY,
    "fontsize": "9",
    "margin": "6",
}


def _text(text: str) -> str:
    # dot reads backslash sequences even inside an HTML label.
    return escape(words.clip(text, 200)).replace("\\", "\\\\")


def _label(box: Box) -> str:
    def font(text: str, colour: str, size: int) -> str:
        return f'<font color="{colour}" point-size="{size}">{_text(text)}</font>'

    headline = words.join("  ", box.title, box.subtitle)
    rows = [f"<b>{_text(box.name)}</b>"] if box.name and box.kind != "fold" else []
    rows += [f"<b>{_text(headline)}</b>" if box.kind == "fold" else _text(headline)] if headline else []
    rows += [font(detail, "#57606a", 9) for detail in box.details]
    rows += [f"<b>{_text(box.name)}</b>"] if box.name and box.kind == "fold" else []
    rows += [font(box.mark_text, _colour(box), 10)] if box.mark_text else []
    cells = "".join(f"<tr><td>{row}</td></tr>" for row in rows)
    return f'<<table border="0" cellborder="0" cellspacing="0" cellpadding="0">{cells}</table>>'


def _colour(box: Box) -> str:
    if not box.mark_text:
        return "#9aa0a6"
    return _AMBER if box.mark in MILD_MARKS else _RED


def to_dot(boxes: Sequence[Box], arrows: Sequence[Arrow], direction: str, frames: Mapping[str, str] | None) -> str:
    """`frames` gives the class of each module to draw a frame around; None draws no frames."""
    dot = graphviz.Digraph(graph_attr={"rankdir": direction, **_GRAPH}, node_attr=_NODE, edge_attr=_EDGE)
    clusters: dict[str, Any] = {"": dot}
    for box in boxes:
        _home(box.module, frames or {}, clusters).node(
            f"n{box.id}",
            _label(box),
            style=_STYLE[box.kind],
            fillcolor=_ROOT_FILL if box.is_root else _FILL[box.kind],
            color=_colour(box),
            penwidth="2" if box.mark_text else "0.8",
        )
    for path in sorted(filter(None, clusters), key=len, reverse=True):  # A subgraph is copied in, so inner ones first.
        outer = max((other for other in clusters if not other or path.startswith(other + ".")), key=len)
        clusters[outer].subgraph(clusters[path])
    for arrow in arrows:
        dot.edge(f"n{arrow.source}", f"n{arrow.target}", graphviz.escape(f" {arrow.label}") if arrow.label else None)
    return str(dot.source)


def _home(module: str, frames: Mapping[str, str], clusters: dict[str, Any]) -> Any:
    """The innermost frame around a module, adding any that are missing on the way. Mere lists get none."""
    parts, home = module.split(".") if frames and module else [], ""
    for length in range(1, len(parts) + 1):
        path = ".".join(parts[:length])
        if (kind := frames.get(path, "")) not in ("ModuleList", "ModuleDict"):
            home = path
            if path not in clusters:
                label = f"<{_text(f'{short_path(path)}  {kind}')}>"
                clusters[path] = graphviz.Digraph(f"cluster_{len(clusters)}", graph_attr={"label": label, **_FRAME})
    return clusters[home]
