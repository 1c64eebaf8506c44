"""Tile sizes. They depend on chip, dtype, head size and block size, never on the sequence length.

The set is kept small, so that every member can be compiled for every chip in CI. Smaller heads and
blocks are padded, and larger blocks are cut into tiles. The tiles for multiplying queries with
keys are tuned on an H200; the others are chosen to fit the registers.
"""

import functools
import math
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

WIDTHS = (64, 128, 256)
SMALLEST_TILE, LARGEST_TILE = 16, 128
ENOUGH_PROGRAMS = 1024  # to fill a large chip several times
SELECTIONS = {0: (256, 1), 1025: (2048, 8), 8193: (8192, 32)}  # step and warps, from a length on
least_selection = ContextVar("least_selection", default=0)  # for the self-check's short inputs


class Tiling(NamedTuple):
    """Holds the tile sizes and launch options of one Triton program."""

    query_tile: int
    key_tile: int
    num_warps: int
    num_stages: int
    maxnreg: int | None = None

    @property
    def options(self) -> dict[str, Any]:
        return dict(zip(self._fields[2:], self[2:], strict=True))


def width(head_size: int) -> int:
    """Return the compiled width to which a head of this size is padded."""
    return next(each for each in WIDTHS if each >= head_size)


def precision(item_size: int) -> str:
    """Return tl.dot's input precision for statistics that only serve to rank blocks or tokens."""
    return "ieee" if item_size == 4 else "tf32"


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def for_attention(x: Tensor, head_size: int, query_block: int) -> Tiling:
    """Return the tiling of the main attention program, for x's dtype and device."""
    if x.itemsize == 4:  # without tensor cores, every operand passes through registers
        return Tiling(16, 16, 4 if head_size <= 64 else 8, 1)
    if head_size > 128:
        return Tiling(64, 32, 8, 2)
    if query_block <= 64:
        return Tiling(64, 64, 4, 2)
    if not is_hopper(x.device):
        return Tiling(128, 32, 8, 2)  # wider tiles spill on sm_80, 89 and 120
    # With 128 registers two programs share a core: one multiplies while the other exponentiates.
    return Tiling(128, 64, 8, 2, 128)


def in_8_bits(tiles: Tiling, device: torch.device) -> Tiling:
    """Return `tiles` adjusted for int8, which needs more registers to hold the keys' scales."""
    key_tile = tiles.key_tile if is_hopper(device) else min(tiles.key_tile, 32)
    return tiles._replace(key_tile=key_tile, maxnreg=None)


def for_probes(x: Tensor, head_size: int, slots: int) -> Tiling:
    """Return tile sizes for the programs that multiply each query block's mean with all keys.

    The key tile divides `slots`, the padded size of a key block.
    """
    tiles = for_attention(x, head_size, LARGEST_TILE)
    return tiles._replace(key_tile=math.gcd(slots, tiles.key_tile))


def for_tables(item_size: int, head_size: int) -> Tiling:
    """Return how many rows and columns of a table of block pairs a program takes at a time."""
    return Tiling(16, 16 if item_size == 4 or head_size > 128 else 64, 4, 1)


def for_samples(item_size: int, head_size: int, slots: int) -> Tiling:
    """Return how many sampled queries and keys a program takes at a time."""
    if item_size == 4 or head_size > 128:
        return Tiling(16, 16, 4, 1)
    return Tiling(32, math.gcd(slots, 64), 4, 2)


def for_covariance(item_size: int, value_size: int) -> Tiling:
    """Return how many channels of k and tokens the covariance program takes at a time."""
    return Tiling(16, 16, 4, 1) if item_size == 4 else Tiling(64, 32, 4 + 4 * (value_size > 128), 3)


def for_gradients(item_size: int, head_size: int) -> Tiling:
    """Return the tile sizes of the side whose gradient is summed, and of the other side."""
    if item_size == 4:
        return Tiling(16, 16, 8 if head_size <= 128 else 16, 1)
    return Tiling(64, 32, 4, 2) if head_size <= 128 else Tiling(64, 16, 8, 1)


def for_projection(width: int) -> Tiling:
    """Return the Tiling of the `project` program: tokens per program, then tokens per loop step."""
    return Tiling(1024, 8192 // width, 4, 1)


def for_selection(longest: int) -> dict[str, int]:
    """Return the launch options of a program that picks the highest of `longest` numbers."""
    step, warps = SELECTIONS[max(n for n in SELECTIONS if n <= max(longest, least_selection.get()))]
    return {"STEP": step, "num_warps": warps}


def for_explicit(item_size: int, head_size: int) -> Tiling:
    """Return how many queries and keys the programs for edited logits take at a time."""
    return Tiling(16, 16, 4, 1) if item_size == 4 else Tiling(64, 32, 4 + 4 * (head_size > 128), 2)


def streaming_tile(width: int, slots: int) -> int:
    """Return how many rows to take at a time in a program that reads each token only once."""
    return math.gcd(8192 // width, slots)


def chunks(programs: int, blocks: int) -> int:
    """Return into how many chunks to cut the key blocks, so that enough programs fill the GPU."""
    return max(1, min(blocks // 8, ENOUGH_PROGRAMS // programs, 16))
