"""Carry, with every value, which ops its error came from.

Each op is replayed in float64 on its real inputs. The distance from the real result to that replay is error
made here; the distance from the replay to the twin is inherited. Shares of the blame flow forward in those
proportions, so an error that is absorbed on the way never reaches an output, and an op that only amplifies
gets none. Each element also carries its main source, for when a few elements decide the outcome.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .. import _torch_internals as internals
from .shadow import Place, Shadow, Step, Twin, gap, size_of, view_like, widened

MECHANISMS = ("rounding", "absorbed", "underflow", "overflow")
_ADDITIVE = {"add", "sub", "rsub", "cat", "stack", "where", "copy", "index_put", "index_add", "scatter_add", "lerp"}
_COPIES = {"_to_copy", "copy", "masked_fill", "fill"}
_UPDATES = {"add", "sub", "rsub", "mul", "div", "lerp", "addcmul", "addcdiv", "clamp", "clamp_min", "clamp_max"}
_AMPLIFYING = 4
_MOST_SHARES = 12


@dataclass(eq=False)
class Source:
    """One way in which one call loses accuracy. `place` is None for the cast of an input."""

    place: Place | None
    mechanism: str
    dtype: torch.dtype
    tag: int
    input_name: str = ""
    exact: float = 0.0  # Its worst element: what it should have been,
    real: float = 0.0  # and what it was.
    worst: float = -1.0
    runs: int = 0
    repeats: list[Source] = field(default_factory=list)  # The same overflow in other modules, in running order.
    home: Twin | None = None  # Set when it works in place: the storage that must be wider to help it.


class Amplifier(NamedTuple):
    place: Place
    factor: float  # inf where it turned a finite error into NaN or inf.
    cancels: bool  # A difference of nearly equal values.
    given: tuple[float, float] | None  # At the worst element: the operand that it got, and the one it should have.
    result: float  # What that element should have been.


@dataclass
class Record:
    shares: dict[Source, float] = field(default_factory=dict)
    poisoner: Source | None = None  # Why some elements are NaN or inf.
    amplifier: Amplifier | None = None
    tags: torch.Tensor | None = None  # For a whole storage.


class _Operand(NamedTuple):
    position: int
    record: Record
    error: torch.Tensor
    absolute: float
    relative: float
    poisoned: bool


def _uncommon_shares(operands: Sequence[_Operand], mass: float) -> Counter[Source]:
    """Error that both sides of a subtraction share may cancel. If the rest accounts for `mass`, it did."""
    if len(operands) != 2:
        return Counter()
    a, b = (operand.record.shares for operand in operands)
    apart: Counter[Source] = Counter(
        {source: share for source, share in (a | b).items() if not (source in a and source in b)}
    )
    return apart if sum(apart.values()) > mass / 2 > 0 else Counter()


def _worst_element(
    step: Step, operand: _Operand, error: torch.Tensor, exact: torch.Tensor
) -> tuple[tuple[float, float] | None, float]:
    at = int(error.argmax())
    pair = step.real_operands[operand.position], step.exact_operands[operand.position]
    if torch.Tag.pointwise not in step.op.tags or pair[0].is_complex():
        return None, 0.0
    got, wanted = (_element(value.expand(error.shape), at) for value in pair)
    return (got, wanted), _element(exact, at)


def _element(tensor: torch.Tensor, at: int) -> float:
    value = tensor.reshape(-1)[at].item()
    return abs(value) if isinstance(value, complex) else value


class Attribution:
    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._sources: dict[tuple[object, str], Source] = {}
        self._by_tag: list[Source] = []
        self._overflows: dict[object, list[Source]] = {}
        self._escaped: tuple[float, Record] = (0.0, Record())
        self._latest = Record()
        shadow.on_step = self._on_step

    def record_of(self, output: object) -> Record:
        """For a Python number, the worst of the scalars that were read out."""
        if isinstance(output, torch.Tensor):
            twin = self._shadow.twin_of(output)
            return self._record(twin, output) if twin else Record()
        return self._escaped[1] if self._escaped[0] else self._latest

    def _source(self, place: Place | None, mechanism: str, dtype: torch.dtype, input_name: str = "") -> Source:
        key = (place or input_name, mechanism)
        if key not in self._sources:
            self._sources[key] = Source(place, mechanism, dtype, len(self._by_tag), input_name)
            self._by_tag.append(self._sources[key])
        return self._sources[key]

    def _record(self, twin: Twin, tensor: torch.Tensor) -> Record:
        if twin.record is None:
            twin.record = Record()
            if twin.input_name:
                exact = self._shadow.exact(tensor)
                self._own_error(twin.record, None, twin.input_name, tensor.dtype, widened(tensor), exact, [])
        record: Record = twin.record
        return record

    def _own_error(
        self,
        record: Record,
        place: Place | None,
        name: str,
        dtype: torch.dtype,
        real: torch.Tensor,
        local: torch.Tensor,
        before: Sequence[torch.Tensor],
    ) -> torch.Tensor:
        """Add the error made right here to `record`, by mechanism, and return each element's tag."""
        error = gap(real, local)
        kinds = torch.zeros(real.shape, dtype=torch.int64, device="cpu")
        if dtype.is_floating_point:
            for operand in before:
                kinds.masked_fill_(real == operand, MECHANISMS.index("absorbed"))
            kinds.masked_fill_(local.abs() < torch.finfo(dtype).tiny / 16, MECHANISMS.index("underflow"))
            kinds.masked_fill_(error.isinf(), MECHANISMS.index("overflow"))
        sources = [self._source(place, mechanism, dtype, name) for mechanism in MECHANISMS]
        for kind in torch.bincount(kinds[error > 0]).nonzero().flatten().tolist():
            source = sources[kind]
            own = (local.abs() if source.mechanism == "overflow" else error).nan_to_num(0.0, 0.0) * (kinds == kind)
            source.runs += 1
            flushed = own * (real == 0)  # The clearest example of an underflow.
            at = int((flushed if source.mechanism == "underflow" and flushed.any() else own).argmax())
            if (worst := _element(own, at)) > source.worst:
                source.worst, source.exact, source.real = worst, _element(local, at), _element(real, at)
            if source.mechanism == "overflow":
                record.poisoner = source
                if place and source.runs == 1:
                    source.repeats = self._overflows.setdefault((place.site.code, place.site.offset), [])
                    source.repeats.append(source)
            else:
                record.shares[source] = size_of(own)
        return torch.tensor([source.tag for source in sources], dtype=torch.int32, device="cpu")[kinds]

    def _on_step(self, step: Step) -> None:
        operands = self._erring_operands(step)
        if not step.outputs:  # .item()
            for operand in operands:
                weight = math.inf if operand.poisoned else operand.relative
                self._escaped = max(self._escaped, (weight, operand.record), key=lambda pair: pair[0])
            return
        try:
            local = step.replay(step.real_operands) if operands else None
        except (RuntimeError, IndexError):
            local = None
        for index, output in enumerate(step.outputs):
            twin = self._shadow.twin_of(output)
            if twin is not None and output.numel():
                exact = self._shadow.exact(output)
                fits = local is not None and len(local) > index and local[index].shape == exact.shape
                self._attribute(step, index, twin, exact, local[index] if local and fits else exact, operands)

    def _erring_operands(self, step: Step) -> list[_Operand]:
        operands = []
        name = internals.aten_name(step.op) if step.op else ""
        for position, (tensor, real, exact) in enumerate(
            zip(step.operands, step.real_operands, step.exact_operands, strict=True)
        ):
            twin = self._shadow.twin_of(tensor)
            if twin is None or not tensor.numel() or (position == 0 and name in ("copy_", "fill_", "zero_")):
                continue
            if twin.record is None and twin.input_name:
                twin.record = Record()
                self._own_error(twin.record, None, twin.input_name, tensor.dtype, real, exact, [])
            error = gap(real, exact)
            if twin.record is not None and (top := error.max().item()):
                absolute = size_of(error)
                operands.append(
                    _Operand(
                        position,
                        twin.record,
                        error,
                        absolute,
                        absolute / (size_of(exact) or absolute or 1),
                        math.isinf(top),
                    )
                )
        return operands

    def _attribute(
        self, step: Step, index: int, twin: Twin, exact: torch.Tensor, local: torch.Tensor, operands: list[_Operand]
    ) -> None:
        output = step.outputs[index]
        real = widened(output)
        name = internals.aten_name(step.op).removesuffix("_").removeprefix("_foreach_") if step.op else ""
        elementwise = step.op is not None and (torch.Tag.pointwise in step.op.tags or name in _COPIES)
        if len(step.outputs) > 1 and step.in_place:  # A foreach op: only the operands in step with this output count.
            operands = [operand for operand in operands if operand.position % len(step.outputs) == index]
        before = (
            [value for value in step.real_operands if value.shape == real.shape]
            if name in _UPDATES and len(step.outputs) == 1
            else []
        )
        record = Record()
        tags = self._own_error(record, step.place, "", output.dtype, real, local, before)
        for source in record.shares:
            source.home = twin if step.in_place else source.home
        if operands:
            made, inherited = gap(real, local), gap(local, exact)
            passed_on = self._inherit(record, step, index, name, elementwise, operands, inherited, local, exact, real)
            # A loss that repeats at every step outweighs one of the same size that happened once.
            absorbed = self._source(step.place, "absorbed", output.dtype)
            made = torch.where(tags == absorbed.tag, made * max(1, absorbed.runs), made)
            tags = torch.where((made >= inherited) & inherited.isfinite(), tags, passed_on)
        total, scale = sum(record.shares.values()), size_of(gap(real, exact))
        if (
            step.in_place and twin.record and output.numel() < len(twin.flat)
        ):  # The rest of the storage keeps its story.
            rest: Record = twin.record
            record.poisoner, record.amplifier = record.poisoner or rest.poisoner, record.amplifier or rest.amplifier
            record.shares = dict(
                Counter({s: v * scale / total for s, v in record.shares.items() if total}) + Counter(rest.shares)
            )
            total = scale = 1
        record.shares = {
            s: v * scale / total for s, v in Counter(record.shares).most_common(_MOST_SHARES) if total and v
        }
        known = twin.record.tags if step.in_place and twin.record else None
        record.tags = known if known is not None else torch.zeros(len(twin.flat), dtype=torch.int32, device="cpu")
        if 0 not in output.stride() or output.is_contiguous():
            view_like(record.tags, output).copy_(tags)
        twin.record = self._latest = record

    def _inherit(
        self,
        record: Record,
        step: Step,
        index: int,
        name: str,
        elementwise: bool,
        operands: list[_Operand],
        inherited: torch.Tensor,
        local: torch.Tensor,
        exact: torch.Tensor,
        real: torch.Tensor,
    ) -> torch.Tensor:
        """Add the inherited error to `record`, and return the tag that each element inherits."""
        mass, scale = size_of(inherited), size_of(exact)
        blown = inherited.isinf() & exact.isfinite()
        # An overflow whose true value fits the dtype was pushed there by an earlier error.
        if record.poisoner and step.outputs[index].is_floating_point():
            pushed = real.isinf() & (exact.abs() < torch.finfo(step.outputs[index].dtype).max / 2)
            blown |= pushed
        poisoned = [operand for operand in operands if operand.poisoned and operand.record.poisoner]
        gain = mass / (scale or mass or 1) / (max(operand.relative for operand in operands) or math.inf)
        is_blown = bool(blown.any())
        amplifies = not poisoned and (gain > _AMPLIFYING or is_blown)
        weights = self._weights(step, index, name, operands, exact, amplifies)
        main = max(zip(weights, operands, strict=True), key=lambda pair: pair[0])[1]
        shares: Counter[Source] = Counter()
        for weight, operand in zip(weights, operands, strict=True):
            whole = sum(operand.record.shares.values())
            shares.update({source: weight * part / whole for source, part in operand.record.shares.items() if whole})
        leader = max(shares, key=lambda source: shares[source], default=None)
        tags = torch.full(real.shape, leader.tag if leader else 0, dtype=torch.int32, device="cpu")
        if elementwise:
            tags = self._element_tags(step, name, operands, weights if amplifies else None, tags)
            if amplifies and name == "sub" and (apart := _uncommon_shares(operands, mass)):
                shares, leader = apart, max(apart, key=lambda source: apart[source])
                tags = torch.full_like(tags, leader.tag)
            elif amplifies:
                by_tag = torch.bincount(
                    tags.reshape(-1), (blown.double() if is_blown else inherited.nan_to_num(0.0, 0.0)).reshape(-1)
                )
                shares = Counter({self._by_tag[tag]: by_tag[tag].item() for tag in by_tag.nonzero().flatten().tolist()})
                leader = max(shares, key=lambda source: shares[source], default=None)
        record.amplifier = main.record.amplifier
        if poisoned:
            cause = poisoned[0].record.poisoner
            assert cause is not None
            if is_blown:
                record.poisoner, record.amplifier = cause, poisoned[0].record.amplifier
            # What would the result have been without the NaN and inf? The rest of the error is theirs.
            mended = list(step.real_operands)
            for operand in poisoned:
                mended[operand.position] = torch.where(
                    operand.error.isinf(), step.exact_operands[operand.position], mended[operand.position]
                )
            harm = size_of(gap(local, step.replay(mended, unguarded=True)[index]))
            record.shares[cause] = record.shares.get(cause, 0) + harm
            if harm > mass / 2:
                tags, record.amplifier = torch.full_like(tags, cause.tag), poisoned[0].record.amplifier
            mass = max(0.0, mass - harm)
        elif amplifies:
            record.poisoner = leader if is_blown and leader else record.poisoner
            factor = math.inf if is_blown else gain
            if (
                record.amplifier is None
                or factor > record.amplifier.factor
                or (is_blown and not record.amplifier.cancels)
            ):
                is_sum = name in ("sub", "add", "rsub")
                amplifier = Amplifier(step.place, factor, is_sum, *_worst_element(step, main, inherited, exact))
                record.amplifier = (
                    record.amplifier if record.amplifier and record.amplifier.cancels and is_blown else amplifier
                )
        whole = sum(shares.values())
        for source, part in shares.items():
            record.shares[source] = record.shares.get(source, 0) + (mass * part / whole if whole else 0)
        return tags

    def _weights(
        self, step: Step, index: int, name: str, operands: list[_Operand], exact: torch.Tensor, amplifies: bool
    ) -> list[float]:
        """How much of the inherited error each operand brings. Where it matters, that is measured by replay."""
        if not amplifies or not 1 < len(operands) <= 4:
            return [operand.absolute if name in _ADDITIVE else operand.relative for operand in operands]
        weights = []
        for operand in operands:
            alone = list(step.exact_operands)
            alone[operand.position] = step.real_operands[operand.position]
            error = gap(step.replay(alone)[index], exact)
            weights.append(1e100 if error.isinf().any() else size_of(error))
        return weights

    def _element_tags(
        self, step: Step, name: str, operands: list[_Operand], weights: list[float] | None, tags: torch.Tensor
    ) -> torch.Tensor:
        best = torch.zeros(tags.shape, dtype=torch.float64, device="cpu")
        for i, operand in enumerate(operands):
            if weights and weights[i] < max(weights) / 10:
                continue
            record, tensor = operand.record, step.operands[operand.position]
            size = (
                operand.error
                if name in _ADDITIVE
                else (operand.error / step.exact_operands[operand.position].abs()).nan_to_num(0.0)
            )
            leader = max(record.shares, key=lambda source: record.shares[source], default=record.poisoner)
            theirs = (
                view_like(record.tags, tensor)
                if record.tags is not None
                else torch.tensor(leader.tag if leader else 0, dtype=torch.int32, device="cpu")
            )
            tags, best = torch.where(size > best, theirs, tags), torch.maximum(best, size)
        return tags
