"""An operand of a dtype that the op cannot take."""

from __future__ import annotations

import torch

from ..._capture import ops
from ..._describe.facts import dtype_name
from ..._render.findings import Finding
from ..provenance import origin_of_dtype
from ..records import Failure, Op, Value
from ..run import Run
from ..story import callee, explain, receiver, typed

_INDEXERS = {"getitem", "setitem", "gather", "scatter", "scatter_add", "index_select", "index_add", "take_along_dim"}
_NO_PROMOTION = ops.MATMULS | ops.CONVOLUTIONS | ops.family("""
    linear bilinear addmm baddbmm einsum layer_norm batch_norm group_norm lstm gru rnn_tanh lstm_cell gru_cell
    rnn_tanh_cell scaled_dot_product_attention multi_head_attention_forward cdist linalg_solve lerp allclose isclose
    binary_cross_entropy grid_sample
""")  # fmt: skip
_FLOAT_ONLY = {
    "mean", "std", "var", "norm", "linalg_norm", "softmax", "log_softmax", "normalize", "interpolate", "requires_grad",
    "set_requires_grad", "linalg_inv", "inverse", "multinomial", "dropout", "gelu", "quantile", "mse_loss",
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "nll_loss", "layer_norm",
}  # fmt: skip


def wrong_dtype(failure: Failure, run: Run) -> Finding | None:
    if not failure.op.inputs or not (found := _offender(failure.op)):
        return None
    value, need, cast = found
    others = [other for other in failure.op.inputs if other is not value]
    beside = f", beside {typed(others[0], run)}" if others and need.startswith("one") else ""
    problem = f"{callee(failure)} needs {need}, but got {typed(value, run)}{beside}"
    origin = origin_of_dtype(value)
    fix = f"convert it with `{receiver(value, run)}.{cast}`"
    if origin.op and origin.op.name == "Tensor":
        fix = "`torch.Tensor(...)` always makes floats; `torch.tensor(...)` keeps integers"
    return explain("dtype_mismatch", failure, run, problem, fix, origin, f"The {dtype_name(value.meta.dtype)}")


def _offender(op: Op) -> tuple[Value, str, str] | None:
    """The operand, what the op needs instead, and the cast that gives it."""
    name, first, rest = op.name.removesuffix("_"), op.inputs[0], op.inputs[1:]
    floating = [value.meta.dtype.is_floating_point for value in op.inputs]
    if name in ops.CLASS_LOSSES and rest and floating[0]:
        labels = rest[0]
        if labels.shape != first.shape and labels.meta.dtype not in (torch.int64, torch.uint8):
            return labels, "class indices of dtype int64", "long()"
        if labels.shape == first.shape and not floating[1]:
            return labels, "class indices, or float probabilities", "float()"
    if name in ("embedding", "one_hot", "bincount") and first.meta.dtype not in (torch.int64, torch.int32):
        return first, "int64 indices", "long()"
    if name in _INDEXERS and rest and floating[1] and (name != "setitem" or rest[0] is not op.args[2]):
        return rest[0], "integer indices", "long()"
    mask = first if name == "where" else None
    mask = rest[0] if name in ("masked_fill", "masked_select", "masked_scatter") and rest else mask
    if mask and not any(value.meta.dtype is torch.bool for value in (op.inputs if name == "where" else [mask])):
        return mask, "a bool mask", "bool()"
    if name in _NO_PROMOTION:
        data = [value for value in op.inputs if value.meta.dtype is not torch.bool or value is first]
        if len({value.meta.dtype for value in data}) > 1:
            odd = max(data, key=_oddness)
            usual = next(value.meta.dtype for value in data if value.meta.dtype != odd.meta.dtype)
            return odd, "one dtype", "float()" if usual is torch.float32 else f"to({usual})"
    if name in _FLOAT_ONLY and not all(floating[:2]) and not first.meta.dtype.is_complex:
        integer = op.inputs[floating.index(False)]
        return (
            (integer, "floating-point values", "float()") if name not in ops.CLASS_LOSSES or integer is first else None
        )
    takes_float = name == "div" or any(floating[1:]) or any(type(argument) is float for argument in op.args)
    if name != op.name and name in ops.ELEMENTWISE_PAIRS and not floating[0] and takes_float:
        return first, "a float tensor to write a float result into", "float()"
    if name in ("sub", "neg") and (flag := next((v for v in op.inputs if v.meta.dtype is torch.bool), None)):
        return flag, "numbers (`~mask` inverts a mask)", "float()"
    if name in ("and", "or", "xor", "invert") and any(floating):
        return op.inputs[floating.index(True)], "bool or integer values", "bool()"
    return None


def _oddness(value: Value) -> tuple[bool, bool, bool]:
    changed_here = origin_of_dtype(value).op is not None
    return (
        value.meta.dtype is not torch.get_default_dtype() and (changed_here or not value.is_parameter),
        not value.is_parameter,
        changed_here,
    )
