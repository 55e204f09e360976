"""Everything that differs from one device to the next."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch_internals as internals
from .._render.words import clip
from .variants import Variant


def _backend(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


def accelerator() -> str | None:
    return next((kind for kind in ("cuda", "mps", "xpu") if getattr(torch, kind).is_available()), None)


def why_unavailable(variant: Variant) -> str | None:
    device = variant.device
    if device.type == "meta":
        return "meta tensors have no values"
    if device.type in ("cuda", "mps", "xpu"):
        if not _backend(device).is_available():
            return f"torch finds no {device.type} device"
        if (device.index or 0) >= _backend(device).device_count():
            return f"there is no {device}"
    if device.type == "mps" and variant.dtype is torch.float64:
        return "MPS has no float64"
    if variant.precision == "tf32" and (device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8):
        return "TF32 needs a CUDA device, Ampere or later"
    if variant.autocast and not torch.amp.is_autocast_available(device.type):
        return f"{device.type} has no autocast"
    try:
        if device.type == "lazy":
            internals.start_lazy_backend()
        (torch.ones(1, device="cpu", dtype=variant.dtype).to(device) * 2).cpu()
    except Exception as error:  # Each missing backend fails in its own way.
        return clip(str(error).partition("\n")[0], 80)
    return None


def synchronize(device: torch.device) -> None:
    if device.type == "lazy":
        internals.finish_lazy_work()
    elif device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu" and (wait := getattr(_backend(device), "synchronize", None)):
        wait(device)


def allocation_gauge(device: torch.device) -> Callable[[], int] | None:
    """Reads the allocator's bytes in use. Sampling it, unlike resetting its peak, changes nothing."""
    if device.type == "mps":
        return torch.mps.current_allocated_memory
    if device.type in ("cuda", "xpu"):
        return lambda: int(_backend(device).memory_allocated(device))
    return None


@contextlib.contextmanager
def device_rng_kept(device: torch.device) -> Iterator[None]:
    """Restore the RNGs of this device, and of any other that `torch.manual_seed` in the cell would reach."""
    devices = [device] if device.type not in ("cpu", "cuda") and hasattr(_backend(device), "get_rng_state") else []
    if torch.cuda.is_initialized():
        devices += [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    states = [(each, _backend(each).get_rng_state(each)) for each in devices]
    try:
        yield
    finally:
        for each, state in states:
            _backend(each).set_rng_state(state, each)


@contextlib.contextmanager
def without_fused_rnns() -> Iterator[None]:
    """oneDNN's LSTM has no float64 form, so it could not be followed."""
    backend: Any = torch.backends.mkldnn
    enabled, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = enabled
