"""Small cached tensors, the check of a processor's tensors, and tensors in lists and dicts."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from diffattn.errors import SettingError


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


def checked_tensor(x: Any, what: str, shape: Sequence[int], like: Tensor, exact: int) -> Tensor:
    """Return a processor's tensor on the device of `like`, or raise an error that names `what`.

    It must hold floating-point numbers and broadcast to `shape`, with its last `exact` axes equal.
    """
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise SettingError(f"{what} must be a floating-point tensor, and is {found}.")
    axes = enumerate(zip(reversed(x.shape), reversed(shape), strict=False))
    if not exact <= x.ndim <= len(shape) or any(
        a != b and (a != 1 or n < exact) for n, (a, b) in axes
    ):
        need = "be" if exact == len(shape) else "broadcast to"
        raise SettingError(
            f"{what} has the shape {tuple(x.shape)}, and must {need} {tuple(shape)}."
        )
    if x.device != like.device and x.device.type != "cpu":
        raise SettingError(f"{what} is on the device {x.device}. Make it on {like.device}.")
    x = x.float() if x.itemsize > max(4, like.itemsize) else x  # as from NumPy
    return x if x.device == like.device else x.to(like.device)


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
