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


def _tf32_switches() -> list[tuple[Any, str, Any, Any]]:
    """(owner, attribute, on, off). Once the newer API has been used, even reading the older one can raise."""
    backends: Any = torch.backends
    if hasattr(backends, "fp32_precision"):
        owners = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
        return [(owner, "fp32_precision", "tf32", "ieee") for owner in owners]
    return [(owner, "allow_tf32", True, False) for owner in (backends.cuda.matmul, backends.cudnn)]


def set_tf32(enabled: bool) -> None:
    for owner, attribute, on, off in _tf32_switches():
        setattr(owner, attribute, on if enabled else off)


@contextlib.contextmanager
def backend_flags_kept() -> Iterator[None]:
    backends: Any = torch.backends
    flags = [(backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")]
    flags += [
        (backends.mkldnn, "enabled"),
        *((backends.cuda.matmul, f"allow_{kind}_reduced_precision_reduction") for kind in ("fp16", "bf16")),
    ]
    if hasattr(backends, "fp32_precision"):
        flags += [(backends, "fp32_precision"), (backends.mkldnn.matmul, "fp32_precision")]
    flags += [switch[:2] for switch in _tf32_switches()]
    before = [getattr(owner, name) for owner, name in flags]
    older = _older_flags()
    try:
        yield
    finally:
        # The older setters also write the newer flags, so they go first.
        for (setter, value), (_, now) in zip(older, _older_flags(), strict=True):
            if value is not None and now != value:
                setter(value)
        for (owner, name), value in zip(flags, before, strict=True):
            if getattr(owner, name) != value:
                setattr(owner, name, value)


def _older_flags() -> list[tuple[Callable[[Any], None], Any]]:
    def read(getter: Callable[[], Any]) -> Any:
        try:
            return getter()
        except RuntimeError:
            return None

    cudnn = torch.backends.cudnn
    return [
        (torch.set_float32_matmul_precision, read(torch.get_float32_matmul_precision)),
        (lambda value: setattr(cudnn, "allow_tf32", value), read(lambda: cudnn.allow_tf32)),
    ]
