"""A float64 twin for each storage, updated by the same ops.

A twin is viewed with the real tensor's strides, so views and in-place ops need no special care, and the
two runs cannot fall out of step. Twins live on the CPU, which also suits devices that have no float64.
"""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from .. import _torch_internals as internals
from .._capture.sites import Site
from .._faults import fault_notice
from .._live.storage import is_plain
from .redirect import VariantRecorder

_CPU = torch.device("cpu")
_GUARDS = {"clamp", "clamp_", "clamp_min", "clamp_max", "clamp_min_", "clamp_max_"}


class Place(NamedTuple):
    """The call that an op belongs to. In backward, that is the forward call."""

    name: str
    site: Site
    backward: bool


@dataclass
class Twin:
    """`flat` mirrors a whole storage. For an input it is the user's own memory until something writes to it."""

    flat: torch.Tensor
    borrowed: bool = False
    input_name: str = ""
    born: Place | None = None
    record: Any = None  # Belongs to the attribution.


class Step(NamedTuple):
    """One op, as the attribution sees it. `replay` runs it in float64 on other values for its tensor operands."""

    op: Any
    place: Place
    operands: list[torch.Tensor]
    real_operands: list[torch.Tensor]  # In float64, as they were before the op.
    exact_operands: list[torch.Tensor]
    outputs: list[torch.Tensor]
    replay: Callable[..., list[torch.Tensor]]
    in_place: bool


@dataclass
class Growth:
    """The relative error after each line and each module, in running order."""

    by_line: dict[int, float] = field(default_factory=dict)
    by_module: dict[str, float] = field(default_factory=dict)
    first_overflow: tuple[Place, float] | None = None
    unchecked: set[str] = field(default_factory=set)


def tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in value for tensor in tensors_of(item)] if isinstance(value, (list, tuple)) else []


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else torch.complex128 if dtype.is_complex else dtype


def widened(tensor: torch.Tensor, copy: bool = False) -> torch.Tensor:
    return tensor.detach().to(_CPU).to(_wide(tensor.dtype), copy=copy)


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def view_like(flat: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def gap(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """|a - b|, with 0 where both are the same NaN or inf, and inf where only one is finite."""
    if not (a.is_floating_point() or a.is_complex()):
        a, b = a.double(), b.double()
    difference = (a - b).abs()
    if math.isfinite(difference.sum().item()):
        return difference
    return difference.nan_to_num_(math.inf, math.inf).masked_fill_((a == b) | (a.isnan() & b.isnan()), 0)


def size_of(tensor: torch.Tensor) -> float:
    """The L2 norm of the finite elements."""
    tensor = tensor if tensor.is_floating_point() else tensor.abs() if tensor.is_complex() else tensor.double()
    norm: float = torch.linalg.vector_norm(tensor).item()
    return (
        norm
        if math.isfinite(norm)
        else float(torch.linalg.vector_norm(tensor.nan_to_num(0.0, 0.0, 0.0).clamp(-1e150, 1e150)))
    )


class Shadow:
    def __init__(self, recorder: VariantRecorder, seconds: float) -> None:
        self.growth = Growth()
        self.stopped = ""
        self.on_step: Callable[[Step], None] | None = None
        self._recorder = recorder
        self._deadline = time.monotonic() + seconds
        self._twins: dict[int, tuple[weakref.ref[Any], Twin]] = {}

    def twin_of(self, tensor: torch.Tensor) -> Twin | None:
        entry = self._twins.get(internals.memory_id(tensor))
        if entry is None or not is_plain(tensor):
            return None
        # A storage that was resized, or is viewed as another dtype, no longer lines up with its twin.
        fits = entry[1].flat.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
        return entry[1] if fits and _wide(entry[1].flat.dtype) == _wide(tensor.dtype) else None

    def exact(self, tensor: torch.Tensor) -> torch.Tensor:
        twin = self.twin_of(tensor)
        if twin is None:
            return widened(tensor)
        view = view_like(twin.flat, tensor)
        return widened(view.conj() if tensor.is_conj() else -view if tensor.is_neg() else view)

    def adopt_inputs(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], names: dict[int, str]) -> None:
        """An input's twin holds its values from before they were cast."""
        for copy, original in pairs:
            if not (is_plain(copy) and is_plain(original) and copy.is_floating_point()) or torch.nn.parameter.is_lazy(
                copy
            ):
                continue
            length = copy.untyped_storage().nbytes() // copy.element_size()
            start = original.storage_offset() - copy.storage_offset()
            if copy.stride() == original.stride() and start >= 0 and length <= len(_whole_storage(original)) - start:
                flat = _whole_storage(original)[start : start + length]
                borrowed = not start
                self._attach(
                    copy, Twin(flat if borrowed else widened(flat, True), borrowed, names.get(id(original), "an input"))
                )
            else:
                twin = self._own_twin(copy)
                view_like(twin.flat, copy).copy_(original.detach())
                twin.input_name = names.get(id(original), "an input")

    def adopt_constant(self, tensor: torch.Tensor, data: Any) -> None:
        """`torch.tensor(0.1)` rounds before any op sees it."""
        if not self.stopped and is_plain(tensor) and tensor.is_floating_point():
            with internals.unobserved():
                exact = torch.tensor(data, dtype=torch.float64, device=_CPU)
                self._store(tensor, exact)
                if self.on_step and (place := self._place()):
                    self.on_step(Step(None, place, [], [], [], [tensor.detach()], lambda values: [exact], False))

    def close(self) -> None:
        self._twins.clear()
        self.on_step = None

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.stopped or op.is_view:
            return op(*args, **kwargs)
        finish = self._guarded(self._prepare, op, args, kwargs)
        result = op(*args, **kwargs)
        if finish:
            self._guarded(finish, result)
        return result

    def _guarded(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(*arguments)
        except Exception as error:
            self.stopped = fault_notice("follow this run in float64", error)
            return None

    def _prepare(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        operands = tensors_of([*args, *kwargs.values()])
        if time.monotonic() > self._deadline:
            self.stopped = "the search for a cause stopped at the time limit; raise TensorMagic.blame_seconds"
        if self.stopped or torch.Tag.inplace_view in op.tags or (place := self._place()) is None:
            return None
        if not all(is_plain(t) and not t.is_quantized for t in operands):
            self.growth.unchecked.add(place.name)
            return None
        written = _written(op, args, kwargs)
        # Batch norm updates its running statistics without declaring so.
        statistics = tensors_of(args[3:5]) if internals.aten_name(op).endswith("batch_norm") else []
        for tensor in (*written, *statistics):
            self._own_twin(tensor)
        exact = [self.exact(tensor) for tensor in operands]
        deep = self.on_step is not None
        real_before = [widened(tensor, copy=bool(written)) for tensor in operands] if deep else []
        exact_before = [value.clone() for value in exact] if deep and written else exact

        def evaluate(values: Sequence[torch.Tensor], unguarded: bool = False) -> list[torch.Tensor]:
            supply = iter(values)
            wide_args = _substitute(args, supply)
            wide_kwargs = {key: _substitute(value, supply) for key, value in kwargs.items()}
            is_guard = unguarded and internals.aten_name(op) in _GUARDS and operands[0].is_floating_point()
            unclamped = values[0].clone() if is_guard else None
            result = _in_float64(op, wide_args, wide_kwargs)
            results = _written(op, wide_args, wide_kwargs) or tensors_of(result)
            if unclamped is not None:
                # A clamp to the edge of the dtype only hides an overflow. In float64 it would do nothing.
                at_edge = results[0].abs() >= 0.9 * torch.finfo(operands[0].dtype).max
                results[0].copy_(torch.where(at_edge, unclamped, results[0]))
            return results

        def replay(values: Sequence[torch.Tensor], unguarded: bool = False) -> list[torch.Tensor]:
            return evaluate([value.clone() for value in values] if written or statistics else values, unguarded)

        def finish(result: Any) -> None:
            outputs = written or tensors_of(result)
            sources = set(map(internals.memory_id, operands))
            if not written and any(
                internals.memory_id(output) in sources or not is_plain(output) for output in outputs
            ):
                return
            if outputs:
                self._update(place, outputs, bool(written), lambda: evaluate(exact, unguarded=True))
            if self.on_step:
                self.on_step(Step(op, place, operands, real_before, exact_before, outputs, replay, bool(written)))

        return finish

    def _update(
        self, place: Place, outputs: list[torch.Tensor], in_place: bool, evaluate: Callable[[], list[torch.Tensor]]
    ) -> None:
        try:
            results = evaluate()
        except (RuntimeError, IndexError):  # No float64 kernel on the CPU, or an index that differs in the twin.
            results = []
        if [r.shape for r in results] != [o.shape for o in outputs]:
            self.growth.unchecked.add(place.name)
            for output in outputs:
                self._store(output, widened(output, copy=True), in_place)
            return
        for output, result in zip(outputs, results, strict=True):
            if not in_place and not output.is_quantized:
                self._store(output, result).born = place
        if outputs[0].is_floating_point() and outputs[0].numel() and not place.site.in_optimizer:
            self._measure(place, outputs[0], results[0])

    def _measure(self, place: Place, real: torch.Tensor, exact: torch.Tensor) -> None:
        growth = self.growth
        error = torch.dist(widened(real), exact).item()
        if not math.isfinite(error):
            difference = gap(widened(real), exact)
            lost = difference.isinf() & exact.isfinite()
            error = math.inf if lost.any() else size_of(difference)
            if math.isinf(error) and growth.first_overflow is None:
                peak = exact[lost].abs().max().item()
                growth.first_overflow = (place, peak) if peak > torch.finfo(real.dtype).max else None
        if scale := size_of(exact):
            site = place.site
            line = self._recorder.call[1].line if place.backward and self._recorder.call else site.line
            growth.by_line[line] = error / scale
            if site.module and not place.backward:
                growth.by_module.pop(site.module, None)
                growth.by_module[site.module] = error / scale

    def _place(self) -> Place | None:
        node = internals.running_node()
        if node is not None and (call := self._recorder.placements.of(internals.node_number(node))):
            return Place(call.name, call.site, True)
        return self._recorder.call and Place(*self._recorder.call, node is not None)

    def _attach(self, tensor: torch.Tensor, twin: Twin) -> Twin:
        key = internals.memory_id(tensor)
        self._twins[key] = weakref.ref(tensor.untyped_storage(), partial(self._twins.pop, key)), twin
        return twin

    def _own_twin(self, tensor: torch.Tensor) -> Twin:
        """A twin that may be written to."""
        twin = self.twin_of(tensor) or self._attach(
            tensor, Twin(widened(_whole_storage(tensor), copy=True), born=self._place())
        )
        if twin.borrowed:
            twin.flat, twin.borrowed = widened(twin.flat, copy=True), False
        return twin

    def _store(self, tensor: torch.Tensor, exact: torch.Tensor, in_place: bool = False) -> Twin:
        same_layout = exact.stride() == tensor.stride() and not exact.storage_offset() and not tensor.storage_offset()
        fills_storage = tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
        if not in_place and same_layout and fills_storage and exact.dtype == _wide(tensor.dtype):
            return self._attach(tensor, Twin(exact.as_strided((exact.numel(),), (1,))))
        twin = self._own_twin(tensor)
        if 0 not in tensor.stride() or tensor.is_contiguous():
            view_like(twin.flat, tensor).copy_(exact)
        return twin


def _written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return tensors_of([args[i] if i < len(args) else kwargs.get(key) for i, key in internals.written_arguments(op)])


def _in_float64(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # For factories, and for integer division.
    try:
        return op(*args, **kwargs)
    finally:
        torch.set_default_dtype(default)


def _substitute(value: Any, tensors: Any) -> Any:
    """The same arguments with the next tensors from `tensors`, in float64 on the CPU."""
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if isinstance(value, (list, tuple)):
        return [_substitute(item, tensors) for item in value]
    return _wide(value) if isinstance(value, torch.dtype) else _CPU if isinstance(value, torch.device) else value
