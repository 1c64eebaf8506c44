"""What every launch needs: the right device, and tensors in whole tiles."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from diffattn.errors import SettingError
from diffattn.kernels.planning.plan import EMPTY, Blocked

INTERPRETED = triton.knobs.runtime.interpret

P = ParamSpec("P")
R = TypeVar("R")


def on_device(function: Callable[P, R]) -> Callable[P, R]:
    """Triton launches on the current device, which need not be that of the tensors."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        tensors = [
            x for x in (args[0] if isinstance(args[0], Blocked) else args) if isinstance(x, Tensor)
        ]
        if INTERPRETED and any(x.dtype == torch.bfloat16 for x in tensors):
            raise SettingError("Triton's interpreter multiplies bfloat16 wrongly. Use float16.")
        with (
            torch.cuda.device(tensors[0].device) if tensors[0].is_cuda else contextlib.nullcontext()
        ):
            return function(*args, **kwargs)

    return wrapper


def launch(program: Any, *grid: int) -> Callable[..., None]:
    # Triton is changing its default for fused multiply-adds, and warns unless it is told.
    return functools.partial(program[grid], enable_fp_fusion=True)


def with_strides(*tensors: Tensor | None) -> list[Any]:
    """As the programs take them: each tensor, and then its strides."""
    return [part for x in tensors for part in (x, None if x is None else x.stride())]


def rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def in_tiles(blocks: Tensor, tile: int) -> Tensor:
    """(batch, heads, blocks, size), with the size a multiple of the tile's."""
    spare = -blocks.shape[3] % tile
    return (F.pad(blocks, (0, spare), value=EMPTY) if spare else blocks).contiguous()


def padded(x: Tensor, rows: int, columns: int) -> Tensor:
    if x.shape[2:] != (rows, columns):
        x = F.pad(x, (0, columns - x.shape[3], 0, rows - x.shape[2]))
    return x.contiguous()


def tiled(x: Tensor, tile: int) -> Any:
    """Contiguous rows, to be read a tile at a time: from sm_90 on, by the chip's copy engine."""
    width = x.shape[-1]
    if x.itemsize == 4 and width > 128:  # copied that way, these spill registers
        return x
    return TensorDescriptor(x, [x.numel() // width, width], [width, 1], [tile, width])
