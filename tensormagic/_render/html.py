"""Write a document as HTML that survives sanitising: inline styles, <details>, and pictures in <img>.

Each theme colour comes after a literal one. An untrusted notebook drops the `var()` and keeps the literal,
which is chosen to read on both light and dark. With all CSS gone, the tags alone still carry the layout.
"""

from __future__ import annotations

import re
from base64 import b64encode
from collections.abc import Sequence
from html import escape

from .document import Block, Callout, Fold, Gallery, Inline, Line, Picture, Span, Table, Verbatim

_COLOURS = {"error": "#e5484d", "warning": "#cc7a00", "note": "#3b8be0", "dim": "#858585"}
_OPEN = {
    "strong": "<b>",
    "dim": '<span style="color:#858585">',
    "error": '<b style="color:#e5484d;color:var(--jp-error-color1,#e5484d)">',
    "warning": '<b style="color:#cc7a00">',
    "note": '<b style="color:#3b8be0">',
}
_ROOT = (
    "font-family:Menlo,Consolas,'DejaVu Sans Mono',monospace;font-size:13px;font-size:var(--jp-code-font-size,13px);"
    "line-height:1.45;overflow-wrap:anywhere;text-align:left"
)
_CODE = re.compile(r"`([^`]+)`")
_CODE_TAG = r'<code style="background:#8882;color:inherit;font:inherit;padding:0 3px;border-radius:3px">\1</code>'
_TABLE = "border-collapse:collapse;border:none;margin:2px 0;font-size:inherit;table-layout:auto;color:inherit"
_CELL = "padding:1px 14px 1px 0;border:none;vertical-align:top;max-width:none;line-height:1.45;"
_COLUMN = {
    "l": _CELL + "text-align:left;white-space:normal;overflow-wrap:break-word",
    "s": _CELL + "text-align:left;white-space:pre",
    "r": _CELL + "text-align:right;white-space:nowrap",
}
_TERSE_COLUMN = {"l": "text-align:left;padding:0", "s": "text-align:left;padding:0 14px 0 0;white-space:pre"}
_PRE = "margin:2px 0;padding:0;background:none;font-family:inherit;font-size:inherit;white-space:pre;overflow-x:auto"


def to_html(blocks: Sequence[Block]) -> str:
    # The two MathJax classes keep a user's `$` from being read as maths.
    return f'<div class="tensormagic tex2jax_ignore mathjax_ignore" style="{_ROOT}">{_blocks(blocks)}</div>'


def _inline(inline: Inline) -> str:
    if isinstance(inline, str):
        text = escape(inline, quote=False)
        return _CODE.sub(_CODE_TAG, text) if "`" in text else text
    if isinstance(inline, Span):
        return _OPEN[inline.style] + escape(inline.text, quote=False) + ("</span>" if inline.style == "dim" else "</b>")
    if isinstance(inline, Line):
        phrases = [_inline(phrase) for phrase in inline.phrases]
        if len(phrases) == 1:
            return phrases[0]
        return " ".join(f'<span style="display:inline-block">{phrase}&nbsp;</span>' for phrase in phrases)
    return "".join(map(_inline, inline))


def _blocks(blocks: Sequence[Block]) -> str:
    return "".join(map(_block, blocks))


def _block(block: Block) -> str:
    match block:
        case Line():
            return f"<div>{_inline(block)}</div>"
        case Verbatim():
            return f'<pre style="{_PRE}">{escape(block.text, quote=False)}</pre>'
        case Table():
            return _terse_table(block) if block.terse else _table(block)
        case Picture():
            return _picture(block)
        case Gallery():
            pictures = "".join(map(_picture, block.pictures))
            return f'<div style="display:flex;flex-wrap:wrap;gap:4px 20px;align-items:flex-start">{pictures}</div>'
        case Fold():
            return (
                f"<details{' open' if block.open else ''}>"
                f'<summary style="cursor:pointer;color:#858585;display:list-item">{_inline(block.summary)}</summary>'
                f'<div style="margin:2px 0 4px 14px">{_blocks(block.body)}</div></details>'
            )
        case Callout():
            return (
                f'<div style="border-left:3px solid {_COLOURS[block.style]};padding:1px 0 1px 10px;margin:6px 0">'
                f'<div style="white-space:pre-wrap">{_inline(block.headline)}</div>{_blocks(block.body)}</div>'
            )


def _table(table: Table) -> str:
    def row(cells: Sequence[Inline], tag: str, extra: str = "") -> str:
        pairs = zip(cells, table.columns, strict=False)
        inner = "".join(f'<{tag} style="{_COLUMN[kind]}{extra}">{_inline(cell)}</{tag}>' for cell, kind in pairs)
        return f'<tr style="background:none;border:none">{inner}</tr>'

    header = row(table.header, "th", ";border-bottom:1px solid #8886") if table.header else ""
    body = "".join(row(cells, "td") for cells in table.rows)
    return f'<div style="overflow-x:auto"><table style="{_TABLE}">{header}{body}</table></div>'


def _terse_table(table: Table) -> str:
    def row(cells: Sequence[Inline]) -> str:
        pairs = zip(cells, table.columns, strict=True)
        inner = "".join(f'<td style="{_TERSE_COLUMN[kind]}">{_terse(cell)}</td>' for cell, kind in pairs)
        return f'<tr style="background:none">{inner}</tr>'

    return f'<div style="overflow-x:auto"><table style="{_TABLE}">{"".join(map(row, table.rows))}</table></div>'


def _terse(inline: Inline) -> str:
    if isinstance(inline, Line):
        return "&nbsp; ".join(map(_terse, inline.phrases))
    if isinstance(inline, Span):
        return escape(inline.text, quote=False) if inline.style == "dim" else _inline(inline)
    return _inline(inline) if isinstance(inline, str) else "".join(map(_terse, inline))


def _picture(picture: Picture) -> str:
    data = b64encode(picture.svg.encode()).decode()
    caption = escape(picture.caption)
    least = f";min-width:{picture.least_width:.0f}px" if picture.least_width else ""
    return (
        f'<div style="max-width:100%;overflow-x:auto">'
        f'<img alt="{caption}" style="max-width:100%;height:auto;margin:2px 0{least}" '
        f'src="data:image/svg+xml;base64,{data}"><div style="color:#858585;font-size:11px">{caption}</div></div>'
    )
