"""Pictures of a tensor. They may come from a sample, and their captions say when they do."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy
import torch

from .._live.storage import Region, byte_offsets
from .._render import charts, words
from .._render.document import Picture
from .stats import Stats

_HISTOGRAM_SAMPLE = 1 << 16
_MAP_CELLS = 96
_MOST_MAPPED = 1 << 18


def value_pictures(tensor: torch.Tensor, stats: Stats, in_shape: bool, full: bool) -> list[Picture]:
    """`tensor` is detached and strided. The default display gets smaller pictures, to keep notebooks small."""
    if tensor.numel() < 2 or tensor.dim() > 16 or tensor.is_quantized:
        return []
    pictures = [_histogram(tensor, stats, in_shape)]
    if in_shape:
        pictures.append(_image(tensor, full))
        pictures.append(heatmap(tensor, 96 if full else 32))
    return [picture for picture in pictures if picture]


def _as_floats(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.cpu()
    return tensor.to(torch.complex128).abs() if tensor.is_complex() else tensor.to(torch.float64, copy=True)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Elements spread by the golden ratio, which does not fall into step with any dimension. No RNG is used."""
    if tensor.numel() <= _HISTOGRAM_SAMPLE:
        return _as_floats(tensor).reshape(-1)
    spread = torch.arange(_HISTOGRAM_SAMPLE // 4, dtype=torch.float64, device="cpu").mul_(0.6180339887498949).frac_()
    rest, index = (spread * tensor.numel()).long().to(tensor.device), []
    for size in reversed(tensor.shape):
        index.append(rest % size)
        rest = rest // size
    # Indexing lacks kernels for some dtypes, but not for integers of the same width.
    same_width = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(tensor.element_size())
    if same_width is None or tensor.is_complex() or tensor.is_neg():
        return _as_floats(tensor[tuple(index[::-1])])
    return _as_floats(tensor.view(same_width)[tuple(index[::-1])].view(tensor.dtype))


def _histogram(tensor: torch.Tensor, stats: Stats, in_shape: bool) -> Picture | None:
    if stats.min is None or stats.max is None or not 0 < (span := stats.max / 2 - stats.min / 2) < math.inf:
        return None
    whole_numbers = isinstance(stats.min, int) and span < 15
    bins = int(2 * span) + 1 if whole_numbers else 30 if tensor.numel() > 100 else 12
    sample = _sample(tensor)
    if len(sample) <= 128:
        counts = [0] * bins
        for value in filter(math.isfinite, sample.tolist()):
            counts[max(0, min(bins - 1, int((value / 2 - stats.min / 2) / span * bins)))] += 1
    else:
        places = (sample[sample.isfinite()] / 2 - stats.min / 2) / span * bins
        counts = torch.bincount(places.clamp_(0, bins - 1).long(), minlength=bins).tolist()
    caption = "histogram" + (f" of a sample of {len(sample):,}" if len(sample) < tensor.numel() else "")
    caption += "" if in_shape else " (stored values)"
    as_text = f"{words.number(stats.min)} |{charts.sparkline(counts)}| {words.number(stats.max)}  {caption}"
    return Picture(charts.histogram(counts, stats.min, stats.max), caption, as_text)


def heatmap(tensor: torch.Tensor, most_rows: int, title: str = "values", at: Sequence[int] | None = None) -> Picture:
    """The last two dimensions that are longer than 1, at index `at` (or 0) of the others."""
    shown = [dim for dim, size in enumerate(tensor.shape) if size > 1][-2:]
    matrix = tensor
    if tensor.dim() > len(shown):
        index = [slice(None) if dim in shown else at[dim] if at else 0 for dim in range(tensor.dim())]
        matrix = tensor[tuple(index)]
        if matrix.numel() < tensor.numel():
            title += " at " + words.shape([":" if isinstance(i, slice) else i for i in index])
    matrix = matrix if len(shown) == 2 else matrix[None]
    rows, columns = matrix.shape
    steps = math.ceil(rows / most_rows), math.ceil(columns / (most_rows * (4 if rows == 1 else 1.5)))
    if steps == (1, 1):
        grid = _as_floats(matrix)
    else:
        grid = _as_floats(matrix[:: steps[0], :: steps[1]])
        title += f", sampled every {steps[0]} x {steps[1]}"
        _mark_skipped_trouble(grid, matrix, steps)
    axes = (f"dim {shown[0]}" if len(shown) == 2 else "", f"dim {shown[-1]}")
    return Picture(charts.heatmap(grid.tolist(), (rows, columns), axes), title)


def _mark_skipped_trouble(grid: torch.Tensor, matrix: torch.Tensor, steps: tuple[int, int]) -> None:
    """Mark a cell whose block holds a NaN that the sample stepped over."""
    if matrix.numel() <= 1 << 22 and matrix.is_floating_point() and matrix.element_size() > 1 and matrix.sum().isnan():
        blocks = torch.nn.functional.max_pool2d(matrix.isnan().float()[None], steps, ceil_mode=True)
        grid[blocks[0].cpu() > 0] = math.nan


def _image(tensor: torch.Tensor, full: bool) -> Picture | None:
    """CHW or HWC with 1, 3 or 4 channels, alone or in a batch."""
    if tensor.dim() not in (3, 4) or tensor.is_complex():
        return None
    batch = tensor if tensor.dim() == 4 else tensor[None]
    if batch.shape[1] in (1, 3) and min(batch.shape[2:]) >= 8:
        order = "CHW"
    elif batch.shape[3] in (1, 3, 4) and min(batch.shape[1:3]) >= 8:
        order, batch = "HWC", batch.permute(0, 3, 1, 2)[:, :3]
    else:
        return None
    total, channels, height, width = batch.shape
    if max(height, width) > 4 * min(height, width):
        return None
    shown = min(total, 8 if full else 4)
    step = math.ceil(math.sqrt(shown * channels * height * width / (200_000 if full else 3_200)))
    pixels = _as_floats(batch[:shown, :, ::step, ::step]).nan_to_num_(0.0, 0.0, 0.0)
    low, high = pixels.min().item(), pixels.max().item()
    if tensor.dtype == torch.uint8 and high > 1:
        low, high = 0, 255
    elif low >= 0 and 0.5 < high <= 1:
        low, high = 0, 1
    levels = ((pixels / 2 - low / 2) / ((high / 2 - low / 2) or 1) * 255).round_().to(torch.uint8)
    strip = torch.nn.functional.pad(levels, (0, int(shown > 1)), value=128).permute(2, 0, 3, 1).flatten(1)
    caption = f"as {order} " + ("image" if total == 1 else f"images, {shown} of {total}")
    caption += f", black {words.number(low)} to white {words.number(high)}"
    if step > 1:
        caption += f", 1 pixel in {step}"
    return Picture(charts.image(list(map(bytes, strip.tolist())), strip.shape[1] // channels, channels == 1), caption)


def storage_map(views: Sequence[tuple[str, Region]]) -> Picture | None:
    """Which elements of the storage each view covers. The first view is the tensor being described."""
    own = views[0][1]
    start = min(region.buffer.address for _, region in views)
    end = max(region.buffer.address + region.buffer.nbytes for _, region in views)
    elements = math.ceil((end - start) / own.itemsize)
    per_cell = math.ceil(elements / _MAP_CELLS)
    cell_bytes, cells = per_cell * own.itemsize, math.ceil(elements / per_cell)
    lanes, exact = [], True
    for name, region in views:
        covered = numpy.zeros(cells, dtype=bool)
        dims = [(n, s) for n, s in zip(region.shape, region.strides, strict=True) if n > 1 and s]
        # A dimension whose steps are smaller than a cell covers an unbroken run of cells.
        fine = [(n - 1) * s for n, s in dims if abs(s) <= cell_bytes]
        coarse = [(n, s) for n, s in dims if abs(s) > cell_bytes]
        first = region.offset + region.buffer.address - start + sum(reach for reach in fine if reach < 0)
        outer = region._replace(offset=first, shape=tuple(n for n, _ in coarse), strides=tuple(s for _, s in coarse))
        offsets = byte_offsets(outer, _MOST_MAPPED)
        if offsets is None:
            exact = False
            continue
        run = sum(map(abs, fine)) + region.itemsize - 1
        for low, high in set(zip((offsets // cell_bytes).flat, ((offsets + run) // cell_bytes).flat, strict=True)):
            covered[low : high + 1] = True
        lanes.append((words.clip(name, 28), covered.tolist()))
    if not lanes:
        return None
    caption = "storage map" + (f", {per_cell:,} elements to a cell" if per_cell > 1 else "")
    caption += "" if exact else " (some views are too tangled to map)"
    as_text = "\n".join("".join("#" if c else "." for c in covered) + f"  {name}" for name, covered in lanes)
    says_something = len(lanes) > 1 or not all(lanes[0][1])
    return Picture(charts.strips(lanes, elements - 1), caption, as_text if says_something else "")
