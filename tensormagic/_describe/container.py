"""A row for each tensor in a list, dict, dataclass or model output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._live.aliases import AliasIndex
from .._live.walk import Found
from .._render import words
from .._render.document import Block, Fold, Inline, Table, Verbatim, dim, line, spaced, strong
from .._render.report import DISPLAY_ONLY, Report
from .._settings import Settings
from . import phrases
from .tensor import TensorDescription, describe_tensor


@dataclass(frozen=True, repr=False)
class ContainerDescription(Report):
    """`count` is the number of tensors found; `complete` is False if the search for them was cut short."""

    type: str
    count: int
    complete: bool
    tensors: tuple[TensorDescription, ...]
    printed: str = field(default="", metadata=DISPLAY_ONLY)
    max_rows: int = field(default=40, metadata=DISPLAY_ONLY)

    def _records(self) -> Sequence[Any]:
        return [record for tensor in self.tensors for record in tensor._records()]

    def _document(self) -> Sequence[Block]:
        shown = self.tensors[: self.max_rows]
        total = words.count(self.count, "tensor") + ("" if self.complete else " or more")
        blocks: list[Block] = [line([strong(self.type), f" with {total}"]), Table("slll", list(map(_row, shown)))]
        if self.count > len(shown):
            blocks.append(line(dim(f"... {self.count - len(shown):,} more; tm.describe(...).to_frame() lists them")))
        if self.printed:
            blocks.append(Fold("values", [Verbatim(self.printed)], self.printed.count("\n") < 12, always_in_text=True))
        return blocks


def _row(tensor: TensorDescription) -> list[Inline]:
    sharing = phrases.sharing_phrase(tensor.aliases, most=2) if tensor.aliases else ""
    signature, *facts = phrases.fact_phrases(tensor, sharing)
    return [words.clip(tensor.name or ""), signature, spaced(facts), spaced(tensor.value_phrases())]


def describe_container(
    container: object,
    members: Sequence[Found],
    complete: bool,
    index: AliasIndex,
    settings: Settings,
    *,
    most: int,
    printed: str = "",
) -> ContainerDescription:
    tensors = []
    for member in members[:most]:
        description = describe_tensor(member.value, index, settings, name=member.name)
        # The variable that holds this container is not news.
        inside = {s.found.name for s in index.sharers(member.value) if _same_place(s.found, member)}
        tensors.append(replace(description, aliases=tuple(a for a in description.aliases if a.name not in inside)))
    kind = type(container).__name__
    return ContainerDescription(kind, len(members), complete, tuple(tensors), printed, settings.max_rows)


def _same_place(a: Found, b: Found) -> bool:
    return bool(a.parent and b.parent and a.parent.value is b.parent.value and a.step == b.step)
