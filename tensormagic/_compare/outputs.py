"""Pick out what a run produced."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch

from .. import _torch_internals as internals
from .._capture.source import resolve
from .._describe.values import values_of
from .._faults import BadInput
from .._live.autograd import grad_fn_of, grad_of
from .._live.walk import best_names, is_module, is_tensor, tensors_in
from .._settings import unknown

_MOST_PER_VARIABLE = 1_000


def comparable(value: Any) -> torch.Tensor | None:
    """A tensor's, array's or number's values as a dense tensor. Call inside `unobserved()`."""
    if is_tensor(value):
        if "sparse" in str(value.layout):
            return value.detach().to_dense() if value.numel() <= 1 << 26 else None
        values = values_of(value)
        return values.pieces[0] if values.pieces and values.in_shape else None
    if isinstance(value, (numpy.ndarray, numpy.generic)):
        return torch.tensor(numpy.array(value), device="cpu") if value.dtype.kind in "fiubc" else None
    numbers = value if type(value) in (list, tuple) and value else [value]
    if all((isinstance(item, (float, int)) and abs(item) < 2**63) or isinstance(item, float) for item in numbers):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    return None


def members_of(name: str, value: Any, budget: int, numbers: tuple[type, ...] = (float,)) -> dict[str, Any]:
    """A value's own name, or the names of the tensors and numbers inside it."""
    is_floats = type(value) in (list, tuple) and value and all(isinstance(item, float) for item in value)
    if is_tensor(value) or is_floats or isinstance(value, (float, numpy.ndarray, numpy.floating)):
        return {name: value}
    members = {found.name: found.value for found in tensors_in(value, name, budget)[0][:_MOST_PER_VARIABLE]}
    if type(value) in (dict, tuple, list):
        items = value.items() if type(value) is dict else enumerate(value[:_MOST_PER_VARIABLE])
        members |= {f"{name}[{key!r}]".replace("'", '"'): item for key, item in items if type(item) in numbers}
    return members


def default_outputs(
    bound: Mapping[str, Any], inputs: Mapping[str, torch.Tensor], written: set[int], with_gradients: bool, budget: int
) -> dict[str, Any]:
    """What the code bound, the inputs whose memory it has `written`, and gradients."""
    outputs: dict[str, Any] = {
        name: tensor for name, tensor in inputs.items() if internals.memory_id(tensor) in written
    }
    seen = set(map(id, inputs.values()))
    for name, value in bound.items():
        if (is_module(value) and not with_gradients) or isinstance(value, torch.optim.Optimizer):
            continue
        for member_name, member in members_of(name, value, budget).items():
            if not is_tensor(member) or id(member) not in seen:
                seen.add(id(member))
                outputs[member_name] = member
    if with_gradients:
        made = {found.name: found.value for found in best_names(bound, budget).values() if is_tensor(found.value)}
        leaves = {id(t): (name, t) for name, t in [*made.items(), *inputs.items()]}
        for name, leaf in leaves.values():
            if grad_fn_of(leaf) is None and (grad := grad_of(leaf)) is not None and id(grad) not in seen:
                outputs[f"{name}.grad"] = grad
    return outputs


def chosen_outputs(names: Sequence[str], namespace: Mapping[str, Any], budget: int, strict: bool) -> dict[str, Any]:
    outputs: dict[str, Any] = {}
    for name in names:
        try:
            node = ast.parse(name, mode="eval").body
        except SyntaxError:
            raise BadInput(f"{name!r} is not the name of an output") from None
        owner = resolve(node.value, namespace) if isinstance(node, ast.Attribute) and node.attr == "grad" else None
        value: Any = grad_of(owner) if is_tensor(owner) else resolve(node, namespace)
        members = {name: value} if type(value) in (int, bool) else members_of(name, value, budget)
        if strict and value is None:
            known = [
                key for key, item in namespace.items() if key[:1] != "_" and (is_tensor(item) or type(item) is float)
            ]
            raise BadInput(unknown("output", name, known))
        if strict and not members:
            raise BadInput(f"the output `{name}` is of type {type(value).__name__} and holds no tensor or number")
        outputs |= members
    return outputs
