"""Operands on different devices."""

from __future__ import annotations

from ..._render.findings import Finding
from ..provenance import origin_of_device
from ..records import Failure
from ..run import Run
from ..story import callee, explain


def mixed_devices(failure: Failure, run: Run) -> Finding | None:
    op = failure.op
    # A CPU scalar mixes with anything, and so does a CPU index.
    operands = [value for value in op.inputs if value.shape or value.meta.device.type != "cpu"]
    indexing = op.name in ("getitem", "setitem") and op.inputs[0].meta.device.type != "cpu"
    if len({value.meta.device for value in operands}) < 2 or indexing or op.name in ("to", "type_as", "copy_"):
        return None
    stray = min(operands, key=lambda value: (value.meta.device.type != "cpu", value.is_parameter))
    other = next(value for value in operands if value.meta.device != stray.meta.device)
    problem = f"{callee(failure)} got `{run.name(stray)}` on {stray.meta.device} "
    problem += f"and `{run.name(other)}` on {other.meta.device}"
    origin = origin_of_device(stray)
    if origin.op is None and stray.is_parameter:
        origin = origin_of_device(other)
    moved = (
        f"`{op.site.module.partition('.')[0]}.to"
        if stray.is_parameter and op.site.module
        else f"`{run.name(stray)} = {run.name(stray)}.to"
    )
    return explain(
        "device_mismatch", failure, run, problem, f'move it: {moved}("{other.meta.device}")`', origin, "That device"
    )
