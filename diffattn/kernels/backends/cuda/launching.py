"""Helpers for launching Triton programs: selecting the device, and padding to whole tiles."""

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
from diffattn.kernels.planning.plan import EMPTY, BlockedInputs

INTERPRETED = triton.knobs.runtime.interpret

P = ParamSpec("P")
R = TypeVar("R")


def on_device(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function launch on its tensors' GPU, since Triton uses the current device."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        tensors = [
            x
            for x in (args[0] if isinstance(args[0], BlockedInputs) else args)
            if isinstance(x, Tensor)
        ]
        if INTERPRETED and any(x.dtype == torch.bfloat16 for x in tensors):
            raise SettingError("Triton's interpreter multiplies bfloat16 wrongly. Use float16.")
        with (
            torch.cuda.device(tensors[0].device) if tensors[0].is_cuda else contextlib.nullcontext()
        ):
            return function(*args, **kwargs)

    return wrapper


def launch(program: Any, *grid: int) -> Callable[..., None]:
    """Return a function that runs the Triton program on this grid."""
    # Triton is changing its default for fused multiply-adds, and warns unless it is told.
    return functools.partial(program[grid], enable_fp_fusion=True)


def with_strides(*tensors: Tensor | None) -> list[Any]:
    """List each tensor followed by its strides, as the Triton programs take them."""
    return [part for x in tensors for part in (x, None if x is None else x.stride())]


def rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def in_tiles(blocks: Tensor, tile: int) -> Tensor:
    """Pad blocks (batch, heads, blocks, size) with EMPTY slots to a multiple of the tile size."""
    spare = -blocks.shape[3] % tile
    return (F.pad(blocks, (0, spare), value=EMPTY) if spare else blocks).contiguous()


def padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """Pad x's last two axes with zeros to these sizes, and make it contiguous."""
    if x.shape[2:] != (rows, columns):
        x = F.pad(x, (0, columns - x.shape[3], 0, rows - x.shape[2]))
    return x.contiguous()


def tiled(x: Tensor, tile: int) -> Any:
    """Return a tensor descriptor with which a Triton program loads `tile` rows of x at a time.

    Float32 rows wider than 128 would spill registers that way, so for those return x itself.
    """
    width = x.shape[-1]
    if x.itemsize == 4 and width > 128:  # copied that way, these spill registers
        return x
    return TensorDescriptor(x, [x.numel() // width, width], [width, 1], [tile, width])
