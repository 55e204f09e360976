"""One module for each rule. docs/architecture.md says how to add one."""

from __future__ import annotations

from collections.abc import Callable

from ..._render.findings import Finding
from ..records import Failure
from ..run import Check, Run
from . import (
    backward_root,
    conversions,
    devices,
    dtypes,
    in_place,
    indices,
    module_checks,
    other_errors,
    shapes,
    strides,
)
from .aliased_writes import AliasedWrites
from .broadcast import AccidentalBroadcast
from .device_indices import DeviceIndices
from .flat_ops import FlatOps
from .float64 import SilentFloat64
from .integer_wrap import IntegerWrap
from .kept_graphs import KeptGraphs
from .live_snapshots import LiveSnapshots
from .lost_gradients import LostGradients
from .lost_writes import LostWrites
from .nonfinite import NonFinite
from .numpy_writes import NumpyWrites
from .saved_tensors import SavedTensors
from .stale_gradients import StaleGradients

# The first rule that recognises a failure explains it.
ERROR_RULES: tuple[Callable[[Failure, Run], Finding | None], ...] = (
    other_errors.out_of_memory,
    module_checks.refused_input,
    backward_root.not_differentiable,
    backward_root.not_scalar,
    in_place.on_a_leaf,
    in_place.on_repeated_elements,
    conversions.to_numpy,
    conversions.to_number,
    devices.mixed_devices,
    shapes.mismatch,
    strides.view_of_scattered_memory,
    dtypes.wrong_dtype,
    indices.out_of_range,
    in_place.on_an_inference_tensor,
    other_errors.unrecognised,
)

# Findings of equal severity are listed in this order, so causes come before their symptoms.
CHECKS: tuple[type[Check], ...] = (
    DeviceIndices,
    SavedTensors,
    AccidentalBroadcast,
    IntegerWrap,
    LostWrites,
    AliasedWrites,
    NumpyWrites,
    LiveSnapshots,
    LostGradients,
    FlatOps,
    StaleGradients,
    NonFinite,
    KeptGraphs,
    SilentFloat64,
)
