"""How far a tensor is from its reference. Compare and diff share these figures."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy
import torch

from .._render import words
from .._render.document import Inline, Span, dim, line
from .shadow import gap, size_of, widened

_CHUNK = 1 << 20


@dataclass(frozen=True)
class Difference:
    """`relative_error` is |x - reference| / |reference| in the L2 norm, over the elements finite in both.

    For integers and bools it is the share of elements that differ. `verdict` is one of: identical, ok (as good as
    the dtype gets), lossy (worse than that, but within the tolerance), near zero (both are rounding noise), wrong.
    """

    name: str
    verdict: str
    relative_error: float | None = None
    max_error: float | None = None
    worst_index: tuple[int, ...] | None = None
    digits: float | None = None
    new_nan: int = 0
    new_inf: int = 0
    flushed: int = 0
    argmax_agreement: float | None = None
    missed: int = 0  # NaN or inf in the reference, where this is finite.
    is_discrete: bool = False
    problem: str = ""  # Why the two could not be compared.

    @property
    def is_wrong(self) -> bool:
        return self.verdict == "wrong"

    @property
    def badness(self) -> float:
        return math.inf if self.new_nan or self.new_inf or self.missed or self.problem else self.relative_error or 0.0

    @property
    def summary(self) -> str:
        """Completes "`out` ..."."""
        poison = [f"{amount:,} new {kind}" for amount, kind in ((self.new_nan, "NaN"), (self.new_inf, "inf")) if amount]
        poison += [f"{self.missed:,} finite where the reference has NaN or inf"] * bool(self.missed)
        if self.problem or poison:
            return self.problem or f"has {words.listing(poison)}"
        error = self.relative_error or 0.0
        if self.is_discrete or math.isinf(error):
            return f"differs in {words.percent(error)} of its elements" if self.is_discrete else "should be 0"
        return f"is {words.percent(error)} off" if error < 10 else f"is off by a factor of {words.number(error, 2)}"

    def headline(self) -> Inline:
        error = (
            ""
            if self.relative_error is None or self.verdict in ("identical", "near zero")
            else f"{self.relative_error:.1e}"
        )
        if self.is_wrong:
            return line(
                error if math.isfinite(self.badness) else self.summary.removeprefix("has "), Span("wrong", "error")
            )
        return line(error, Span("lossy", "warning") if self.verdict == "lossy" else dim(self.verdict))

    def details(self) -> dict[str, str]:
        if self.max_error is None:
            return {}
        counts = ((self.new_nan, "NaN"), (self.new_inf, "inf"), (self.flushed, "flushed to 0"))
        place = f" at {words.shape(self.worst_index)}" if self.worst_index and self.max_error else ""
        details = {
            "largest error": words.number(self.max_error, 2) + place if self.max_error or not self.is_wrong else "",
            "correct digits": "" if self.digits is None else f"{self.digits:.1f}",
            "new": ", ".join(f"{amount:,} {kind}" for amount, kind in counts if amount),
            "argmax agrees": "" if self.argmax_agreement is None else f"{self.argmax_agreement:.1%}",
        }
        return {label: text for label, text in details.items() if text}


def measure(
    name: str, value: torch.Tensor | None, reference: torch.Tensor, tolerance: float, epsilon: float = 0.0
) -> Difference:
    """Call inside `unobserved()`. `epsilon` is the narrowest arithmetic used, if that is narrower than the dtype."""
    if value is None or value.shape != reference.shape:
        shapes = "" if value is None else f"has shape {words.shape(value.shape)}, not {words.shape(reference.shape)}"
        return Difference(name, "wrong", problem=shapes or "is missing")
    inexact = [t.dtype for t in (value, reference) if t.is_floating_point() or t.is_complex()]
    epsilon = max([epsilon, *(torch.finfo(dtype).eps for dtype in inexact)])
    error = scale = largest = reach = 0.0
    worst = new_nan = new_inf = missed = flushed = differing = masks = 0
    flat_value, flat_reference = value.reshape(-1), reference.reshape(-1)
    for start in range(0, value.numel(), _CHUNK):
        x, ref = (widened(flat[start : start + _CHUNK]) for flat in (flat_value, flat_reference))
        distance = gap(x, ref) if inexact else torch.where(x != ref, gap(x, ref).clamp_(min=1), 0)
        peak, top = ref.abs().max().item() if inexact else 0.0, distance.max().item()
        if inexact and not (math.isfinite(top) and peak < 1e30):
            masked = _masks(x, ref, value.dtype, reference.dtype)
            masks += int((masked & (x != ref)).sum())
            distance, ref = distance.masked_fill(masked, 0), ref.masked_fill(masked, 0)
            lost = distance.isinf()
            nan = int((lost & x.isnan()).sum())
            new_nan, new_inf = new_nan + nan, new_inf + int((lost & x.isinf()).sum())
            missed += int((lost & x.isfinite()).sum())
            distance = distance.masked_fill(lost, 0)
            ref = ref.nan_to_num(0.0, 0.0, 0.0)
            peak, top = ref.abs().max().item(), distance.max().item()
        if top > largest:
            largest, worst = top, start + int(distance.argmax())
        if not inexact:
            differing += int(distance.count_nonzero())
        elif top and not x.all():
            flushed += int(((x == 0) & (ref != 0)).sum())
        error, scale, reach = math.hypot(error, size_of(distance)), math.hypot(scale, size_of(ref)), max(reach, peak)
    relative = (
        (error / scale if scale else math.inf if error else 0.0) if inexact else differing / max(1, value.numel())
    )
    poisoned = new_nan or new_inf or missed
    if poisoned:
        verdict = "wrong"
    elif not largest:
        verdict = "ok" if masks else "identical"
    elif inexact and reach <= 1e-10 and reach * 1e3 < largest <= min(tolerance, 1e3 * epsilon):
        verdict = "near zero"
    else:
        verdict = "wrong" if relative > tolerance else "ok" if relative <= 32 * epsilon else "lossy"
    digits = (
        max(0.0, -math.log10(relative)) if inexact and relative and not poisoned and verdict != "near zero" else None
    )
    index = tuple(map(int, numpy.unravel_index(worst, value.shape))) if value.numel() else None
    return Difference(
        name,
        verdict,
        relative,
        largest,
        index,
        digits,
        new_nan,
        new_inf,
        flushed,
        _argmax_agreement(name, value, reference),
        missed,
        not inexact,
    )


def _masks(x: torch.Tensor, ref: torch.Tensor, dtype: torch.dtype, reference_dtype: torch.dtype) -> torch.Tensor:
    """`finfo(dtype).min` is another number in each dtype, but the same mask."""
    if not (dtype.is_floating_point and reference_dtype.is_floating_point) or dtype == reference_dtype:
        return torch.zeros_like(x, dtype=torch.bool)
    extreme = (x.abs() >= torch.finfo(dtype).max / 2) & (ref.abs() >= torch.finfo(reference_dtype).max / 2)
    return extreme & (x.sign() == ref.sign())


def _argmax_agreement(name: str, value: torch.Tensor, reference: torch.Tensor) -> float | None:
    """For rows of scores. It means nothing for a gradient or a weight."""
    is_weight = name.endswith((".grad", "weight", "bias"))
    if value.dim() < 2 or value.shape[-1] < 2 or not value.numel() or is_weight:
        return None
    if not all(t.is_floating_point() and t.element_size() > 1 for t in (value, reference)):
        return None
    return (value.argmax(-1).cpu() == reference.argmax(-1).cpu()).double().mean().item()
