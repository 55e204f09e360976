"""The path of every module that the user holds, counted from its outermost model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import _torch_internals as internals
from .walk import Walk, is_module


def submodules(root: torch.nn.Module, path: str) -> Iterator[tuple[str, torch.nn.Module]]:
    """Like `named_modules`, without running an override."""
    stack, seen = [(path, root)], set()
    while stack:
        path, module = stack.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            children = internals.module_members(module)[2].items()
            stack += reversed([(f"{path}.{name}", child) for name, child in children if child is not None])


def module_paths(variables: Mapping[str, Any], budget: int) -> dict[str, torch.nn.Module]:
    """Modules by path. `model.h.0` wins over a variable `block` that holds the same module."""
    held = {id(found.value): found for found in reversed(list(Walk(variables, budget))) if is_module(found.value)}
    inner = {id(child) for found in held.values() for child in internals.module_members(found.value)[2].values()}
    paths: dict[int, tuple[str, torch.nn.Module]] = {}
    for key, found in reversed(held.items()):
        if key not in inner:
            for path, module in submodules(found.value, found.name):
                paths.setdefault(id(module), (path, module))
    return dict(paths.values())
