"""Exact statistics of every value, read in cache-sized chunks through two reused buffers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .values import Values

CHUNK = 1 << 18  # For each thread: 1 MB of float32, which stays in its cache from one pass to the next.
_MOST_THREADS = 8
_IN_FLOAT64 = 1 << 16  # Up to here, the extra digits cost next to nothing.
_DEVICE_CHUNK = 1 << 22
_FEW = 128  # Up to here, Python arithmetic beats the overhead of a dozen torch calls.
# Squares of numbers in this range, summed over a chunk, neither overflow nor underflow.
_SAFE = {torch.float32: (1e-12, 1e15), torch.float64: (1e-130, 1e140)}
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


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


class _Part(NamedTuple):
    """Some of the values. `mean` and `squares` (about the mean) are in units of `scale`, after taking off `base`."""

    finite: int
    low: float = 0
    high: float = 0
    mean: float = 0.0
    squares: float = 0.0
    zeros: int = 0
    scale: float = 1.0
    base: int = 0
    nan: int = 0
    posinf: int = 0
    neginf: int = 0


def elements_to_read(values: Values) -> int:
    return sum(math.prod(n for n, s in zip(p.shape, p.stride(), strict=True) if s or not n) for p in values.pieces)


def stats_of(values: Values) -> Stats:
    """Call inside `unobserved()`."""
    parts: list[tuple[_Part, int]] = []
    for piece in values.pieces:
        if piece.numel():
            compact = _compact(piece)
            parts += [(part, piece.numel() // compact.numel()) for part in _parts(compact)]
    if values.implicit_zeros:
        parts.append((_Part(1, zeros=1), values.implicit_zeros))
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


def _chunks(tensor: torch.Tensor, most: int) -> Iterator[torch.Tensor]:
    row = tensor.numel() // len(tensor)
    if row > most:
        for i in range(len(tensor)):
            yield from _chunks(tensor[i], most)
    else:
        for start in range(0, len(tensor), most // row):
            chunk = tensor[start : start + most // row]
            yield chunk.dequantize() if chunk.is_quantized else chunk


def _parts(tensor: torch.Tensor) -> list[_Part]:
    if tensor.numel() <= _FEW and not tensor.is_quantized:
        return [_from_numbers(tensor.reshape(-1).clone().tolist())]
    if not tensor.is_cpu:
        return reduce_on_device(tensor)
    if tensor.is_complex():
        return reduce_on_device(tensor, CHUNK)
    most = CHUNK * min(torch.get_num_threads(), _MOST_THREADS)
    if not (tensor.is_floating_point() or tensor.is_quantized):
        return [_from_integers(chunk) for chunk in _chunks(tensor, most)]
    work = torch.float64 if tensor.dtype == torch.float64 or tensor.numel() <= _IN_FLOAT64 else torch.float32
    staging, scratch = buffers = torch.empty(2, min(most, tensor.numel()), dtype=work, device="cpu")
    parts = []
    for chunk in _chunks(tensor, most):
        if (n := chunk.numel()) != staging.numel():
            staging, scratch = buffers[:, :n]
        if chunk.dtype != work or not chunk.is_contiguous() or chunk.is_neg():
            chunk = staging.view(chunk.shape).copy_(chunk)
        parts += _from_floats(chunk.flatten(), staging, scratch)
    return parts


def _from_numbers(numbers: list[float]) -> _Part:
    if isinstance(numbers[0], int):
        base = int(min(numbers))
        mean = sum(v - base for v in numbers) / len(numbers)
        squares = math.fsum((v - base - mean) ** 2 for v in numbers)
        return _Part(len(numbers), base, int(max(numbers)), mean, squares, numbers.count(0), base=base)
    if isinstance(numbers[0], complex):
        numbers = [math.nan if v != v else math.hypot(v.real, v.imag) for v in numbers]
    finite = [v for v in numbers if math.isfinite(v)]
    posinf, neginf = numbers.count(math.inf), numbers.count(-math.inf)
    trouble = (len(numbers) - len(finite) - posinf - neginf, posinf, neginf)
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    scale = _power_of_two(max(-low, high))
    scaled = [v / scale for v in finite]
    mean = math.fsum(scaled) / max(1, len(finite))
    offsets = [v - mean for v in scaled]  # The mean itself is rounded, and their sum says by how much.
    squares = max(0.0, math.fsum([d * d for d in offsets]) - math.fsum(offsets) ** 2 / max(1, len(finite)))
    return _Part(len(finite), low, high, mean, squares, finite.count(0), scale, 0, *trouble)


def _power_of_two(magnitude: float) -> float:
    return math.ldexp(1.0, math.frexp(magnitude)[1] - 1) if magnitude else 1.0


def _signed(chunk: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Integers in a dtype that has reductions, and what to add to get the true values."""
    if chunk.dtype == torch.uint64:
        return chunk.view(torch.int64) ^ -(2**63), 2**63
    return (chunk.long() if chunk.dtype in (*_WIDE_UNSIGNED, torch.bool) else chunk), 0


def _from_integers(chunk: torch.Tensor) -> _Part:
    chunk, bias = _signed(chunk.reshape(-1))
    low, high = map(int, torch.aminmax(chunk))
    zeros = int((chunk == -bias).sum()) if low <= -bias <= high else 0
    # float64 cannot tell large neighbours apart, so take off the minimum while still in integers.
    base = low if max(-low, high) > 2**40 and high - low < 2**63 else 0
    floats = (chunk - base if base else chunk).double()
    mean = float(floats.mean())
    floats -= mean
    return _Part(len(chunk), low + bias, high + bias, mean, float(floats.dot(floats)), zeros, base=base + bias)


def _from_floats(chunk: torch.Tensor, staging: torch.Tensor, scratch: torch.Tensor) -> list[_Part]:
    """The fast path. `chunk` may be `staging`; both buffers may be overwritten."""
    n = chunk.numel()
    total = chunk.sum().item()
    if not math.isfinite(total):
        return _from_troubled_floats(chunk, staging, scratch)
    low, high = chunk.amin().item(), chunk.amax().item()
    if low == high:
        return [_Part(n, low, high, low / _power_of_two(abs(low)), 0.0, n * (low == 0), _power_of_two(abs(low)))]
    smallest, largest = _SAFE[chunk.dtype]
    if not smallest < max(-low, high) < largest:
        return reduce_on_device(chunk)
    mean = total / n
    squares = chunk.dot(chunk).item() - n * mean**2
    if squares < n * mean**2:  # The subtraction cancelled too much, so centre first.
        centre = torch.tensor(mean, dtype=chunk.dtype, device="cpu").item()
        torch.sub(chunk, centre, out=scratch)
        shift = scratch.sum().item() / n
        mean, squares = centre + shift, max(0.0, scratch.dot(scratch).item() - n * shift**2)
    may_hold_zero = 0 in (low, high) or (low < 0 < high and not _surely_nonzero(chunk, scratch, math.sqrt(squares / n)))
    zeros = int(torch.eq(chunk, 0, out=scratch).sum()) if may_hold_zero else 0
    return [_Part(n, low, high, mean, squares, zeros)]


def _surely_nonzero(chunk: torch.Tensor, scratch: torch.Tensor, std: float) -> bool:
    """Counting zeros is the dearest pass, and most chunks have none. Products of eight values rule them out cheaply."""
    if chunk.numel() % 8 or not 1e-3 < std < 1e3:  # Otherwise the products would leave the dtype's range.
        return False
    products = torch.prod(chunk.view(8, -1), 0, out=scratch[: chunk.numel() // 8])
    return products.abs_().amin().item() > 0


def _from_troubled_floats(chunk: torch.Tensor, staging: torch.Tensor, scratch: torch.Tensor) -> list[_Part]:
    """Overwrite NaN and inf with a value that is there already, take the fast path, then take those copies out."""
    nan = int(torch.ne(chunk, chunk, out=scratch).sum())
    posinf = neginf = 0
    if not math.isfinite(torch.nan_to_num(chunk, 0.0, math.inf, -math.inf, out=scratch).sum()):
        posinf, neginf = (int(torch.eq(chunk, inf, out=scratch).sum()) for inf in (math.inf, -math.inf))
    bad, n = nan + posinf + neginf, len(chunk)
    if bad == n:
        return [_Part(0, nan=nan, posinf=posinf, neginf=neginf)]
    filler = next((v for v in chunk[:: n // 61 + 1].tolist() if math.isfinite(v)), None)
    if not bad or filler is None or bad > 0.9 * n or abs(filler) > _SAFE[chunk.dtype][1]:
        return reduce_on_device(chunk)
    (part,) = _from_floats(torch.nan_to_num(chunk, filler, filler, filler, out=staging), staging, scratch)
    gap = part.mean - filler / part.scale
    return [
        part._replace(
            finite=n - bad,
            mean=part.mean + gap * bad / (n - bad),
            squares=max(0.0, part.squares - gap**2 * bad * n / (n - bad)),
            zeros=part.zeros - bad * (filler == 0),
            nan=nan,
            posinf=posinf,
            neginf=neginf,
        )
    ]


def reduce_on_device(tensor: torch.Tensor, most: int = _DEVICE_CHUNK) -> list[_Part]:
    """The general path. It never branches on a value, so an accelerator is waited for once."""
    work = torch.float32 if tensor.is_mps else torch.float64
    chunks = _chunks(tensor, most)
    if not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized):
        rows = torch.stack([_integer_row(chunk, work) for chunk in chunks]).cpu()
        bias = 2**63 * (tensor.dtype == torch.uint64)
        moments = rows[:, 5:].contiguous().view(work).tolist()
        return [
            _Part(n, low + bias, high + bias, mean, squares, zeros, base=base + bias)
            for (n, low, high, zeros, base), (mean, squares, *_) in zip(rows[:, :5].tolist(), moments, strict=True)
        ]
    return [
        _Part(int(n), low, high, mean, squares, int(zeros), scale, 0, int(nan), int(posinf), int(neginf))
        for n, low, high, mean, squares, zeros, scale, nan, posinf, neginf in torch.stack(
            [_float_row(chunk, work) for chunk in chunks]
        ).tolist()
    ]


def _float_row(chunk: torch.Tensor, work: torch.dtype) -> torch.Tensor:
    if chunk.is_complex():
        chunk = chunk.to(work.to_complex())
        chunk = torch.where(chunk.isnan(), math.nan, chunk.abs())
    x = chunk.to(work).reshape(-1)
    finite = x.isfinite()
    n = finite.sum()
    low, high = torch.where(finite, x, math.inf).amin(), torch.where(finite, x, -math.inf).amax()
    reach = torch.maximum(-low, high)
    smallest, largest = _SAFE[work]
    scale = torch.where((reach > largest) | ((reach < smallest) & (reach > 0)), reach, 1.0)
    scaled = torch.where(finite, x, 0.0) / scale
    mean = scaled.sum() / n.clamp(min=1)
    squares = torch.where(finite, scaled - mean, 0.0).square().sum()
    zeros, nan, posinf, neginf = (mask.sum() for mask in (x == 0, x.isnan(), x == math.inf, x == -math.inf))
    return torch.stack([v.to(work) for v in (n, low, high, mean, squares, zeros, scale, nan, posinf, neginf)])


def _integer_row(chunk: torch.Tensor, work: torch.dtype) -> torch.Tensor:
    """Counts as int64, then the float moments as raw bits, so that both travel in one transfer."""
    signed, bias = _signed(chunk.reshape(-1))
    x = signed.long()
    low, high = x.amin(), x.amax()
    base = torch.where(high - low >= 0, low, 0)  # The difference wraps when the range needs all 64 bits.
    floats = (x - base).to(work)
    mean = floats.mean()
    moments = torch.stack([mean, (floats - mean).square().sum()]).view(torch.int64)
    return torch.cat([torch.stack([torch.full_like(low, len(x)), low, high, (x == -bias).sum(), base]), moments])


def _combine(weighted: list[tuple[_Part, int]]) -> Stats:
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
    unit, base = _power_of_two(max(-low, high)), min(part.base for part, _ in parts)
    ratios = [part.scale / unit if part.low or part.high else 0.0 for part, _ in parts]
    means = [(part.base - base) / unit + part.mean * ratio for (part, _), ratio in zip(parts, ratios, strict=True)]
    mean = math.fsum(m * part.finite * times for m, (part, times) in zip(means, parts, strict=True)) / n
    squares = math.fsum(
        (part.squares * ratio * ratio + part.finite * (m - mean) ** 2) * times
        for m, ratio, (part, times) in zip(means, ratios, parts, strict=True)
    )
    return Stats(low, high, base + mean * unit, math.sqrt(squares / (n - 1)) * unit, *counts)
