"""Steer the code's own casts and devices to suit the variant, and apply a remedy."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from .. import _torch_internals as internals
from .._capture import ops
from .._capture.recorder import Recorder
from .._capture.sites import Locator, Site
from .._live.autograd import grad_fn_of, leaf_of, nodes_behind
from .._live.walk import is_tensor
from .variants import Variant

_FACTORIES = frozenset(
    [
        "rand",
        "randn",
        "randint",
        "randperm",
        "normal",
        "zeros",
        "ones",
        "empty",
        "empty_strided",
        "full",
        "arange",
        "linspace",
        "logspace",
        "eye",
        "tensor",
        "as_tensor",
        "asarray",
        "scalar_tensor",
        "tril_indices",
        "triu_indices",
        "hann_window",
        "hamming_window",
        "fft_fftfreq",
        "fft_rfftfreq",
    ]
)
_NAMED_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_LEGACY_TYPES = {"FloatTensor": torch.float32, "HalfTensor": torch.float16, "BFloat16Tensor": torch.bfloat16}
# Widening their operands would cut a view from its base, or a tensor from its gradient.
_NEVER_WIDENED = ops.TRANSPOSES | ops.RESHAPES | ops.RELABELS | ops.BACKWARDS | {
    "getitem", "data", "detach", "grad", "set_grad", "retain_grad", "chunk", "split", "unbind", "narrow", "select",
    "diagonal", "expand", "real", "imag",
}  # fmt: skip


@dataclass(frozen=True)
class Remedy:
    """What to keep in higher precision. A module path may hold `*`."""

    lines: frozenset[int] = frozenset()
    modules: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    loss_scale: float = 1.0

    def covers(self, site: Site) -> bool:
        path = site.module.replace("[", "(")
        patterns = (pattern.replace("[", "(") for pattern in self.modules)
        return site.line in self.lines or any(fnmatchcase(path, p) or fnmatchcase(path, p + ".*") for p in patterns)


def _is_narrower(dtype: Any, floor: torch.dtype) -> bool:
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and 1 < dtype.itemsize < floor.itemsize


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    return (
        type(value)(_map(change, item) for item in value)
        if type(value) in (list, tuple) and len(value) < 5_000
        else change(value)
    )


def _follow_device(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device) -> Any:
    """`.cpu()` is honoured; every other mention of a device means the variant's."""
    if name in ("cuda", "xpu"):
        return torch.Tensor.to, (args[0], device), {}
    if name == "to" and len(args) > 1 and isinstance(args[1], (str, torch.device, int)):
        return func, (args[0], device, *args[2:]), kwargs
    if name in ("numpy", "array") and device.type != "cpu":
        return func, (args[0].cpu(), *args[1:]), kwargs
    given = kwargs.get("device")
    if given is not None and str(given) != "meta":
        return func, args, {**kwargs, "device": device}
    if (
        given is None
        and name in _FACTORIES
        and device.type != "cpu"
        and not any(map(is_tensor, args))
        and not _called_from("torch.optim", "torch.utils")
    ):
        if kwargs.get("generator") is not None:
            return (lambda *a, **k: func(*a, **k).to(device)), args, kwargs
        return func, args, {**kwargs, "device": device}
    return func, args, kwargs


def _called_from(*packages: str) -> bool:
    """Optimizers, samplers and gradient scalers keep small tensors of their own, which must be left as they are."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith("tensormagic"):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").startswith(packages))


def _with_agreed_signs(name: str, result: Any) -> Any:
    """Singular vectors and eigenvectors have no true sign. Choose the same one in every variant."""
    vectors = result[name == "linalg_eigh"]
    if vectors.is_complex() or not vectors.numel():
        return result
    probe = torch.arange(1, vectors.shape[-2] + 1, device=vectors.device).log1p().to(vectors.dtype)
    signs = torch.where((probe @ vectors.detach()) < 0, -1, 1).unsqueeze(-2)
    if name == "linalg_eigh":
        return type(result)((result[0], vectors * signs))
    rank, right = result[1].shape[-1], result[2] if name == "svd" else result[2].mT
    right = right * torch.nn.functional.pad(signs[..., :rank], (0, right.shape[-1] - rank), value=1)
    return type(result)((vectors * signs, result[1], right if name == "svd" else right.mT))


def _keep_precision(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], floor: torch.dtype) -> Any:
    """Stop a call from making, or working in, anything narrower than `floor`."""
    if name == "type" and len(args) > 1:
        legacy = _LEGACY_TYPES.get(str(getattr(args[1], "__name__", args[1])).rpartition(".")[2])
        func, args = (torch.Tensor.to, (args[0], legacy)) if legacy else (func, args)
    if _is_narrower(_NAMED_CASTS.get(name), floor):
        return torch.Tensor.to, (args[0], floor), {}
    if name == "view" and args[0].dtype is torch.float64 and args[1:] == (torch.int32,):
        return func, (args[0].float(), torch.int32), kwargs  # Code that reads bits means float32's.
    if name in _NEVER_WIDENED:
        return func, args, kwargs

    def widen(value: Any) -> Any:
        if is_tensor(value) and _is_narrower(value.dtype, floor):
            return value.to(floor)
        return floor if _is_narrower(value, floor) else value

    kept = int(ops.is_write(name) or bool(kwargs.get("inplace")))
    wide_kwargs = {key: value if key in ("out", "tensor") else _map(widen, value) for key, value in kwargs.items()}
    return func, (*args[:kept], *_map(widen, tuple(args[kept:]))), wide_kwargs


def redirected(
    func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], variant: Variant, floor: torch.dtype | None
) -> Any:
    func, args, kwargs = _follow_device(func, name, args, kwargs, variant.device)
    if (
        name in ("tensor", "as_tensor", "asarray")
        and kwargs.get("dtype") is None
        and args
        and hasattr(args[0], "__array_interface__")
    ):
        exact = torch.as_tensor(args[0].reshape(-1)[:0].copy())  # NumPy data follows the variant, as inputs do.
        kwargs = {**kwargs, "dtype": variant.dtype_for(exact.dtype)}
    if floor is not None and not _called_from("torch.amp"):
        func, args, kwargs = _keep_precision(func, name, args, kwargs, floor)
    if variant.autocast and (name in ops.BACKWARDS or floor is variant.wider):
        with torch.autocast(variant.device.type, enabled=False):
            return func(*args, **kwargs)
    return func(*args, **kwargs)


class TimedMode(TorchFunctionMode):
    """Redirection and nothing else."""

    def __init__(self, variant: Variant) -> None:
        super().__init__()
        self._variant = variant

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (name := ops.name_of(func)) is None:
            return func(*args, **(kwargs or {}))
        return redirected(func, name, args, kwargs or {}, self._variant, None)


class VariantRecorder(Recorder):
    """Redirects each call, and tells the dispatcher's side which call it is inside."""

    def __init__(self, locator: Locator, variant: Variant, remedy: Remedy | None) -> None:
        super().__init__(locator)
        self.call: tuple[str, Site] | None = None
        self.failed: tuple[str, Site, list[float]] | None = None  # With the constants that it was given.
        self.ran_backward = False
        self.on_constant: Callable[[torch.Tensor, Any], None] = lambda tensor, data: None
        self.on_failure: Callable[[list[torch.Tensor]], None] = lambda operands: None
        self._variant = variant
        self._remedy = remedy

    def run(self, func: Callable[..., Any], name: str, site: Site, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.call = name, site
        self.ran_backward |= name == "backward"
        try:
            with self._surroundings(name, args, kwargs):
                result = (
                    self._with_remedy(func, name, site, args, kwargs)
                    if self._remedy
                    else redirected(
                        func,
                        name,
                        args,
                        kwargs,
                        self._variant,
                        self._variant.dtype if self._variant.is_reference else None,
                    )
                )
        except Exception:
            given = [*args, *kwargs.values()]
            self.failed = name, site, [float(a) for a in given if type(a) in (int, float) and abs(a) < 1e308]
            self.on_failure([a for a in given if is_tensor(a)])
            raise
        if name in ("svd", "linalg_svd", "linalg_eigh"):
            return _with_agreed_signs(name, result)
        if name in ops.CONSTRUCTORS and args and not is_tensor(args[-1]):
            self.on_constant(result, args[-1])
        return result

    def _surroundings(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> contextlib.AbstractContextManager[Any]:
        if name in ops.BACKWARDS and self._variant.device.type == "lazy":
            return internals.without_dispatch_modes()  # Its backward does not survive a dispatch mode.
        attention_dropout = name == "scaled_dot_product_attention" and kwargs.get("dropout_p", args[4:5] and args[4])
        if attention_dropout or (name == "multi_head_attention_forward" and kwargs.get("training") and args[10]):
            return sdpa_kernel(SDPBackend.MATH)  # Fused attention draws its dropout where we cannot share it.
        return contextlib.nullcontext()

    def _with_remedy(self, func: Any, name: str, site: Site, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        variant, remedy = self._variant, self._remedy
        assert remedy is not None
        if name == "backward" and remedy.loss_scale != 1 and is_tensor(args[0]):
            return self._scaled_backward(func, args, kwargs, remedy.loss_scale)
        if remedy.covers(site):
            torch.set_default_dtype(variant.wider)
            try:
                return redirected(func, name, args, kwargs, variant, variant.wider)
            finally:
                torch.set_default_dtype(variant.dtype)
        try:
            return redirected(func, name, args, kwargs, variant, None)
        except RuntimeError:
            # A wide result met an op that does not promote, such as matmul. The user would cast back here.
            def narrow(value: Any) -> Any:
                return value.to(variant.dtype) if is_tensor(value) and value.dtype is variant.wider else value

            kept = int(ops.is_write(name))
            return func(
                *args[:kept], *_map(narrow, tuple(args[kept:])), **{k: _map(narrow, v) for k, v in kwargs.items()}
            )

    def _scaled_backward(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], scale: float) -> None:
        leaves = [leaf for leaf in map(leaf_of, nodes_behind([grad_fn_of(args[0])])) if leaf is not None]
        hooks = [leaf.register_hook(lambda grad: grad / scale) for leaf in leaves]
        try:
            redirected(func, "backward", (args[0].float() * scale, *args[1:]), kwargs, self._variant, None)
        finally:
            for hook in hooks:
                hook.remove()
