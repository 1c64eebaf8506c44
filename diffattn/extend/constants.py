"""Small tensors made from Python values, once: an upload in every call would stall a GPU."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


@functools.lru_cache(maxsize=1024)
@torch.inference_mode(False)
def constant(values: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor of a number or of nested tuples. It is shared, so do not write to it."""
    return torch.tensor(values, dtype=dtype, device=device)


def index_of(positions: Iterable[int], device: torch.device) -> Tensor:
    return constant(tuple(positions), device, torch.int64)
