"""The description of one tensor."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _torch_internals as internals
from .._live.aliases import AliasIndex, Search, Sharer
from .._live.autograd import grad_fn_of, grad_of, last_steps
from .._live.storage import is_plain, region_of
from .._render import words
from .._render.document import Block, Fold, Gallery, Inline, Picture, Verbatim, dim, line
from .._render.report import DISPLAY_ONLY, Report, public_fields
from .._settings import Settings
from . import phrases
from .facts import Facts, facts_of
from .phrases import Alias
from .pictures import storage_map, value_pictures
from .stats import Stats, elements_to_read, stats_of
from .values import Values, values_of, why_not_printed


@dataclass(frozen=True, repr=False)
class TensorDescription(Report, Facts):
    """`stats` is None where values were not read, and `stats_note` then says why."""

    name: str | None
    aliases: tuple[Alias, ...]
    alias_search: Search
    stats: Stats | None
    stats_note: str
    grad_stats: Stats | None
    last_steps: tuple[str, ...]
    printed: str = field(default="", metadata=DISPLAY_ONLY)
    pictures: tuple[Picture, ...] = field(default=(), metadata=DISPLAY_ONLY)
    full: bool = field(default=False, metadata=DISPLAY_ONLY)

    def _records(self) -> Sequence[Any]:
        fields = public_fields(self)
        record = {"name": self.name, **{key: fields[key] for key in Facts.__dataclass_fields__}}
        record["aliases"] = [alias.name for alias in self.aliases]
        return [record | (public_fields(self.stats) if self.stats else {})]

    def fact_phrases(self) -> list[Inline]:
        return phrases.fact_phrases(self, phrases.sharing_phrase(self.aliases, self.alias_search))

    def value_phrases(self) -> list[Inline]:
        return [
            *(phrases.stats_phrases(self.stats, self.dtype) if self.stats else ()),
            dim(self.stats_note) if self.stats_note else "",
        ]

    def _document(self) -> Sequence[Block]:
        gradient: list[Inline] = []
        if self.grad_stats and self.grad_stats.count == 1 and self.grad_stats.min is not None:
            gradient = [[dim("grad "), *phrases.stats_phrases(self.grad_stats)]]
        elif self.grad_stats:
            gradient = [dim("grad"), *phrases.stats_phrases(self.grad_stats)]
        if not self.shape and self.stats and self.printed and "\n" not in self.printed and not self.full:
            # torch's own text already gives the value and the grad_fn.
            facts = [
                phrase for phrase in self.fact_phrases() if phrase != self.grad_fn or self.grad_fn not in self.printed
            ]
            return [line(self.printed, *phrases.trouble_phrases(self.stats), *facts, *gradient)]
        blocks: list[Block] = [
            line(words.clip(self.name) if self.name else "", *self.fact_phrases()),
            line(*self.value_phrases(), phrases.bytes_phrase(self)),
        ]
        if gradient:
            blocks.append(line(*gradient))
        if len(self.last_steps) > 1:
            blocks.append(line(dim("made by " + " <- ".join(self.last_steps))))
        values: list[Block] = [Verbatim(self.printed)] if self.printed else []
        pictures: list[Block] = [Fold("pictures", [Gallery(self.pictures)], open=self.full)] if self.pictures else []
        return [*blocks, *pictures, *values] if self.full else [*blocks, *values, *pictures]


def describe_tensor(
    tensor: torch.Tensor,
    index: AliasIndex,
    settings: Settings,
    *,
    name: str | None = None,
    printed: str = "",
    pictures: bool = False,
    full: bool = False,
    in_container: bool = False,
) -> TensorDescription:
    with internals.unobserved():
        facts = facts_of(tensor)
        sharers, search = index.sharers(tensor), index.search_outcome(tensor)  # Before we make views of our own.
        values = values_of(tensor)
        stats, note = _stats_within_limit(values, settings)
        grad = grad_of(tensor) if facts.requires_grad else None
        own_names = [sharer.found.name for sharer in sharers[:2] if sharer.relation == "same tensor"]
        if name is None and len(own_names) == 1:
            name = own_names[0]
        named = [(sharer.found.name, sharer) for sharer in sharers]
        others = [(alias, sharer) for alias, sharer in named if alias != name]
        if len(own_names) == 1 and not in_container:  # However it was spelled, one name for a tensor is not sharing.
            others = [(alias, sharer) for alias, sharer in others if sharer.relation != "same tensor"]
        return TensorDescription(
            **vars(facts),
            name=name,
            aliases=tuple(Alias(alias, sharer.relation) for alias, sharer in others),
            alias_search=search,
            stats=stats,
            stats_note=note,
            grad_stats=None if grad is None else _stats_within_limit(values_of(grad), settings)[0],
            last_steps=last_steps(grad_fn_of(tensor)),
            printed=printed,
            pictures=_pictures(tensor, facts, values, stats, others, full) if pictures and settings.pictures else (),
            full=full,
        )


def _stats_within_limit(values: Values, settings: Settings) -> tuple[Stats | None, str]:
    if values.unreadable:
        return None, f"values not readable: {values.unreadable}"
    if (elements := elements_to_read(values)) > settings.max_stats_elements:
        return None, (
            f"statistics skipped: {elements:,} elements is over the limit; "
            f"use `%config TensorMagic.max_stats_elements = {elements}`, or that keyword of tm.describe"
        )
    return stats_of(values), f"({values.scope})" if values.scope else ""


def _pictures(
    tensor: torch.Tensor,
    facts: Facts,
    values: Values,
    stats: Stats | None,
    aliases: Sequence[tuple[str, Sharer]],
    full: bool,
) -> tuple[Picture, ...]:
    pictures = []
    if stats and len(values.pieces) == 1:
        pictures += value_pictures(values.pieces[0], stats, values.in_shape, full)
    views = [(name, s.region) for name, s in aliases if s.region and s.relation != "same tensor"][: 5 if full else 3]
    worth_mapping = views or not facts.contiguous or facts.logical_bytes != facts.storage_bytes
    if (worth_mapping or full) and not values.unreadable and not tensor.is_quantized and (own := region_of(tensor)):
        pictures += filter(None, [storage_map([("this tensor", own), *views])])
    return tuple(pictures)


def printed_values(tensor: torch.Tensor) -> str:
    """torch's own text for a tensor, where it is safe to ask for."""
    with internals.without_torch_function():
        reason = why_not_printed(tensor)
        ordinary = type(tensor) is torch.Tensor and is_plain(tensor) and not tensor.is_quantized
    if reason:
        return f"(values not printed: {reason})"
    try:
        if ordinary:
            return repr(tensor)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Prototype subclasses warn about the ops inside their own repr.
            return repr(tensor)
    except Exception as error:
        return f"(values not printed: its repr raised {type(error).__name__})"
