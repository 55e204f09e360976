"""Divide the error that one output inherits among the sources behind its operands."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch

from .float64 import element, gap, size_of
from .shadow import Step
from .sources import Amplifier, Record, Source, Sources, tags_like
from .twins import view_like

# Through these, absolute error passes on; through other ops, relative error does.
_ADDITIVE = {"add", "sub", "rsub", "cat", "stack", "where", "copy", "index_put", "index_add", "scatter_add", "lerp"}
_COPIES = {"_to_copy", "copy", "masked_fill", "fill"}
_AMPLIFYING = 4
_MOST_REPLAYED = 4


class Operand(NamedTuple):
    """An operand that is already off."""

    position: int
    record: Record
    error: torch.Tensor
    absolute: float
    relative: float
    poisoned: bool


class Output(NamedTuple):
    """One output in float64: as it came out, replayed on the real operands, and as its twin has it."""

    position: int
    real: torch.Tensor
    local: torch.Tensor
    exact: torch.Tensor


def plain_name(step: Step) -> str:
    return step.replay.name.removesuffix("_").removeprefix("_foreach_")


def _leader(shares: Mapping[Source, float]) -> Source | None:
    return max(shares, key=shares.__getitem__, default=None)


class Inheritance:
    """`error` is what the operands' errors, and not this op's arithmetic, did to each element."""

    def __init__(self, step: Step, output: Output, operands: list[Operand], sources: Sources) -> None:
        self._step, self._output, self._operands, self._sources = step, output, operands, sources
        self._name = plain_name(step)
        self.error = gap(output.local, output.exact)
        self._mass = size_of(self.error)
        relative = self._mass / (size_of(output.exact) or self._mass or 1)
        self._gain = relative / (max(operand.relative for operand in operands) or math.inf)

    def add_to(self, record: Record) -> torch.Tensor:
        """Add the inherited shares to the record of the op's own error, and return each element's inherited tag."""
        blown = self._blown_elements(overflowed_here=record.poisoner is not None)
        is_blown = bool(blown.any())
        poisoned = [operand for operand in self._operands if operand.poisoned and operand.record.poisoner]
        amplifies = not poisoned and (self._gain > _AMPLIFYING or is_blown)
        weights = self._weights(amplifies)
        shares, tags = self._shares(weights, amplifies, blown.double() if is_blown else self.error.nan_to_num(0.0, 0.0))
        main = self._operands[weights.index(max(weights))]
        record.amplifier, mass = main.record.amplifier, self._mass
        if poisoned:
            carrier, harm = poisoned[0].record, self._harm_of(poisoned)
            assert carrier.poisoner is not None
            record.shares[carrier.poisoner] = record.shares.get(carrier.poisoner, 0) + harm
            if is_blown:
                record.poisoner, record.amplifier = carrier.poisoner, carrier.amplifier
            if harm > mass / 2:
                tags, record.amplifier = tags_like(tags, carrier.poisoner), carrier.amplifier
            mass = max(0.0, mass - harm)
        elif amplifies:
            if is_blown:
                record.poisoner = _leader(shares) or record.poisoner
            record.amplifier = self._amplifier(record.amplifier, main, is_blown)
        whole = sum(shares.values())
        for source, part in shares.items():
            record.shares[source] = record.shares.get(source, 0) + (mass * part / whole if whole else 0)
        return tags

    def _blown_elements(self, overflowed_here: bool) -> torch.Tensor:
        """Where earlier errors made NaN or inf. That includes an overflow here whose true value fits the dtype."""
        output, dtype = self._output, self._step.outputs[self._output.position].dtype
        blown = self.error.isinf() & output.exact.isfinite()
        if overflowed_here and dtype.is_floating_point:
            blown |= output.real.isinf() & (output.exact.abs() < torch.finfo(dtype).max / 2)
        return blown

    def _weights(self, amplifies: bool) -> list[float]:
        """How much of the inherited error each operand brings. Where it matters, that is measured by replay."""
        step, output = self._step, self._output
        if not amplifies or not 1 < len(self._operands) <= _MOST_REPLAYED:
            return [operand.absolute if self._name in _ADDITIVE else operand.relative for operand in self._operands]
        weights = []
        for operand in self._operands:
            alone = list(step.exact_operands)
            alone[operand.position] = step.real_operands[operand.position]
            error = gap(step.replay(alone)[output.position], output.exact)
            weights.append(1e100 if error.isinf().any() else size_of(error))
        return weights

    def _shares(
        self, weights: list[float], amplifies: bool, harm: torch.Tensor
    ) -> tuple[Mapping[Source, float], torch.Tensor]:
        """An elementwise amplifier may act on a few elements only, so there the shares go by each element's `harm`."""
        shares: Counter[Source] = Counter()
        for weight, operand in zip(weights, self._operands, strict=True):
            if whole := sum(operand.record.shares.values()):
                shares.update({source: weight * part / whole for source, part in operand.record.shares.items()})
        tags = tags_like(harm, _leader(shares))
        if torch.Tag.pointwise not in self._step.replay.op.tags and self._name not in _COPIES:
            return shares, tags
        if not amplifies:
            return shares, self._element_tags(self._operands, tags)
        if self._name == "sub" and (apart := self._uncommon_shares()):
            return apart, tags_like(harm, _leader(apart))
        weighty = [
            operand for weight, operand in zip(weights, self._operands, strict=True) if weight >= max(weights) / 10
        ]
        tags = self._element_tags(weighty, tags)
        by_tag = torch.bincount(tags.reshape(-1), harm.reshape(-1))
        return {self._sources.by_tag[tag]: by_tag[tag].item() for tag in by_tag.nonzero().flatten().tolist()}, tags

    def _uncommon_shares(self) -> dict[Source, float]:
        """Error that both sides of a subtraction share may cancel. If the rest accounts for the result's, it did."""
        if len(self._operands) != 2:
            return {}
        a, b = (operand.record.shares for operand in self._operands)
        apart = {source: share for source, share in (a | b).items() if not (source in a and source in b)}
        return apart if sum(apart.values()) > self._mass / 2 > 0 else {}

    def _element_tags(self, operands: list[Operand], tags: torch.Tensor) -> torch.Tensor:
        """Each element takes the tag of the operand that is furthest off there."""
        best = torch.zeros(tags.shape, dtype=torch.float64, device="cpu")
        for operand in operands:
            record, tensor, size = operand.record, self._step.replay.operands[operand.position], operand.error
            if self._name not in _ADDITIVE:
                size = (size / self._step.exact_operands[operand.position].abs()).nan_to_num(0.0)
            if record.tags is None:
                theirs = tags_like(tensor, _leader(record.shares) or record.poisoner)
            else:
                theirs = view_like(record.tags, tensor)
            tags, best = torch.where(size > best, theirs, tags), torch.maximum(best, size)
        return tags

    def _harm_of(self, poisoned: list[Operand]) -> float:
        """How far the result moves when the operands' NaN and inf are replaced by their true values."""
        step, mended = self._step, list(self._step.real_operands)
        for operand in poisoned:
            at = operand.position
            mended[at] = torch.where(operand.error.isinf(), step.exact_operands[at], mended[at])
        return size_of(gap(self._output.local, step.replay(mended, unguarded=True)[self._output.position]))

    def _amplifier(self, earlier: Amplifier | None, main: Operand, is_blown: bool) -> Amplifier:
        """The stronger of this op and an earlier amplifier. A cancellation explains a later NaN, so it stays."""
        if earlier and (earlier.cancels if is_blown else self._gain <= earlier.factor):
            return earlier
        step, given, result = self._step, None, 0.0
        got, wanted = step.real_operands[main.position], step.exact_operands[main.position]
        if torch.Tag.pointwise in step.replay.op.tags and not got.is_complex():
            at, shape = int(self.error.argmax()), self.error.shape
            given, result = (
                (element(got.expand(shape), at), element(wanted.expand(shape), at)),
                element(self._output.exact, at),
            )
        factor = math.inf if is_blown else self._gain
        return Amplifier(step.place, factor, self._name in ("sub", "add", "rsub"), given, result)
