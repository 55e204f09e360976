"""Taking a tensor out of torch: to NumPy, or to a Python number."""

from __future__ import annotations

import math

import torch

from ..._render.findings import Finding
from ..provenance import origin_of_device, origin_of_dtype
from ..records import Failure, ancestors
from ..run import Run
from ..story import explain, shaped
from .backward_root import origin_of_many_elements


def to_numpy(failure: Failure, run: Run) -> Finding | None:
    if failure.op.name not in ("numpy", "array"):
        return None
    value = failure.op.inputs[0]
    name = run.name(next((v for v in ancestors(value) if v.name), value))
    fix = f"use `{name}.detach().cpu().numpy()`"
    if value.meta.requires_grad:
        leaf = next((v for v in ancestors(value) if v.is_parameter and v is not value), None)
        problem = f"`{name}` requires grad{f' through `{run.name(leaf)}`' if leaf else ''}, and NumPy cannot carry that"
        return explain(
            "numpy_conversion",
            failure,
            run,
            problem,
            f"{fix}, or compute it under `torch.no_grad()`; `eval()` does not stop autograd",
        )
    if value.meta.device.type != "cpu":
        problem = f"`{name}` is on {value.meta.device}, and NumPy needs the CPU"
        return explain("numpy_conversion", failure, run, problem, fix, origin_of_device(value), "That device")
    if value.meta.dtype is torch.bfloat16:
        problem = f"`{name}` is bfloat16, which NumPy does not have"
        return explain(
            "numpy_conversion",
            failure,
            run,
            problem,
            f"use `{name}.float().numpy()`",
            origin_of_dtype(value),
            "That dtype",
        )
    return None


def to_number(failure: Failure, run: Run) -> Finding | None:
    if failure.op.name not in ("item", "to_python") or math.prod((value := failure.op.inputs[0]).shape) == 1:
        return None
    problem = f"{shaped(value, run)} has {math.prod(value.shape):,} elements, so it is not one number or truth value"
    fix = "reduce it first, with `.mean()`, `.any()` or `.all()`, or use `.tolist()`"
    return explain("not_a_scalar", failure, run, problem, fix, origin_of_many_elements(value), "That shape")
