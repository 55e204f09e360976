"""Exact statistics of every value, read in cache-sized chunks through two reused buffers."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from ..values import Values
from .on_cpu import from_floats, from_integers, from_numbers
from .on_device import reduce_on_device
from .parts import Part, chunks_of, power_of_two

CHUNK = 1 << 18  # For each thread: 1 MB of float32, which stays in its cache from one pass to the next.
_MOST_THREADS = 8
_IN_FLOAT64 = 1 << 16  # Up to here, the extra digits cost next to nothing.
_FEW = 128  # Up to here, Python arithmetic beats the overhead of a dozen torch calls.


@dataclass(frozen=True)
class Stats:
    """`min`, `max`, `mean` and `std` cover the finite values, and are None where there are too few."""

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan: int
    posinf: int
    neginf: int
    zeros: int
    count: int


def elements_to_read(values: Values) -> int:
    return sum(math.prod(n for n, s in zip(p.shape, p.stride(), strict=True) if s or not n) for p in values.pieces)


def stats_of(values: Values) -> Stats:
    """Call inside `unobserved()`."""
    parts: list[tuple[Part, int]] = []
    for piece in values.pieces:
        if piece.numel():
            compact = _compact(piece)
            parts += [(part, piece.numel() // compact.numel()) for part in _parts(compact)]
    if values.implicit_zeros:
        parts.append((Part(1, zeros=1), values.implicit_zeros))
    return _combine(parts)


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in memory order, with each expanded element once."""
    if tensor.is_quantized:
        return tensor.reshape(-1)
    if tensor.is_contiguous():
        return tensor.view(-1)
    dims = sorted(((s, n) for n, s in zip(tensor.shape, tensor.stride(), strict=True) if n > 1 and s), reverse=True)
    compact = tensor.as_strided([n for _, n in dims], [s for s, _ in dims])
    return compact.view(-1) if compact.is_contiguous() else compact


def _parts(tensor: torch.Tensor) -> list[Part]:
    if tensor.numel() <= _FEW and not tensor.is_quantized:
        return [from_numbers(tensor.reshape(-1).clone().tolist())]
    if not tensor.is_cpu:
        return reduce_on_device(tensor)
    if tensor.is_complex():
        return reduce_on_device(tensor, CHUNK)
    most = CHUNK * min(torch.get_num_threads(), _MOST_THREADS)
    if not (tensor.is_floating_point() or tensor.is_quantized):
        return [from_integers(chunk) for chunk in chunks_of(tensor, most)]
    work = torch.float64 if tensor.dtype == torch.float64 or tensor.numel() <= _IN_FLOAT64 else torch.float32
    staging, scratch = buffers = torch.empty(2, min(most, tensor.numel()), dtype=work, device="cpu")
    parts: list[Part] = []
    for chunk in chunks_of(tensor, most):
        if (n := chunk.numel()) != staging.numel():
            staging, scratch = buffers[:, :n]
        if chunk.dtype != work or not chunk.is_contiguous() or chunk.is_neg():
            chunk = staging.view(chunk.shape).copy_(chunk)
        parts += from_floats(chunk.flatten(), staging, scratch, parts[-1] if parts else None)
    return parts


def _combine(weighted: list[tuple[Part, int]]) -> Stats:
    nan = posinf = neginf = zeros = n = 0
    for part, times in weighted:
        nan, posinf, neginf = nan + part.nan * times, posinf + part.posinf * times, neginf + part.neginf * times
        zeros, n = zeros + part.zeros * times, n + part.finite * times
    counts = (nan, posinf, neginf, zeros, n + nan + posinf + neginf)
    parts = [(part, times) for part, times in weighted if part.finite]
    if not parts:
        return Stats(None, None, None, None, *counts)
    low, high = min(part.low for part, _ in parts), max(part.high for part, _ in parts)
    if low == high:
        return Stats(low, high, float(low), 0.0 if n > 1 else None, *counts)
    unit, base = power_of_two(max(-low, high)), min(part.base for part, _ in parts)
    ratios = [part.scale / unit if part.low or part.high else 0.0 for part, _ in parts]
    means = [(part.base - base) / unit + part.mean * ratio for (part, _), ratio in zip(parts, ratios, strict=True)]
    mean = math.fsum(m * part.finite * times for m, (part, times) in zip(means, parts, strict=True)) / n
    squares = math.fsum(
        (part.squares * ratio * ratio + part.finite * (m - mean) ** 2) * times
        for m, ratio, (part, times) in zip(means, ratios, parts, strict=True)
    )
    return Stats(low, high, base + mean * unit, math.sqrt(squares / (n - 1)) * unit, *counts)
