"""Small cached tensors, and tensors nested in lists and dicts."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


@functools.lru_cache(maxsize=1024)
@torch.inference_mode(False)
def constant(values: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a cached tensor of a number or of nested tuples. Do not write to it.

    It is cached because an upload in every attention call would stall a GPU.
    """
    return torch.tensor(values, dtype=dtype, device=device)


def index_of(positions: Iterable[int], device: torch.device) -> Tensor:
    """Return the positions as a cached int64 tensor on the device."""
    return constant(tuple(positions), device, torch.int64)


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return nested dicts, lists and tuples with `change` applied to each tensor in them."""
    again = functools.partial(map_tensors, change)
    if isinstance(value, dict):
        return {name: again(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(again, value))
    return change(value) if isinstance(value, Tensor) else value


def tensors_in(value: Any) -> list[Tensor]:
    """Return all tensors in nested dicts, lists and tuples."""
    if type(value) in (list, tuple) or isinstance(value, dict):
        items = value.values() if isinstance(value, dict) else value
        return [x for each in items for x in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []
