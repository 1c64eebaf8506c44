"""Launching the Triton programs that copy blocks of tokens side by side and summarise them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from diffattn.kernels.backends.cuda import programs, tiling
from diffattn.kernels.backends.cuda.launching import in_tiles, launch, on_device, with_strides
from diffattn.kernels.planning.plan import Summaries


class KeyBlocks(NamedTuple):
    """Holds a call's keys and values block by block, and their summaries padded to whole tiles."""

    keys: Tensor
    values: Tensor
    filled: Tensor  # each block's number of tokens
    summaries: Summaries
    slot_of_tokens: Tensor | None = None  # (batch, heads, tokens); unset for a token in no block

    @property
    def packed(self) -> tuple[Tensor, ...]:
        return self.keys, self.values, self.filled


def summarise(
    x: Tensor,
    slots: Tensor,
    pack: bool = False,
    filled: Tensor | None = None,
    means: Tensor | None = None,
    variances: Tensor | None = None,
) -> Tensor:
    """Write each block's token count, mean and variance into `filled`, `means` and `variances`.

    `slots` lists each block's tokens. Return x gathered into blocks if `pack`, else an empty
    tensor.
    """
    width = tiling.width(x.shape[3])
    tile = tiling.streaming_tile(width, slots.shape[3])
    packed = x.new_empty(*slots.shape, width * pack)
    rows = slots.shape[2] if means is None else means.shape[2]
    tensors = (x, x.stride(), slots, packed if pack else None, filled, means, variances)
    sizes = (x.shape[1], slots.shape[2], rows)
    launch(programs.summarise, x.shape[0] * x.shape[1] * rows)(
        *tensors, *sizes, DIM=x.shape[3], WIDTH=width, TILE=tile, PARTS=slots.shape[3] // tile
    )
    return packed


def summarise_keys(
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    rows: int,
    tilt: Tensor | None,
    text_blocks: int,
    scale: float,
) -> KeyBlocks:
    """Return k and v laid out by block, with each block's statistics, padded to `rows` blocks.

    If the query `tilt` is given, each key is weighted by that query's attention to it.
    """
    k_means, k_variances = per_block(k, rows, k.dtype), per_block(k, rows)
    v_means, filled = per_block(v, rows, v.dtype), slots.new_empty(slots.shape[:3])
    if tilt is None:
        packed_k = summarise(k, slots, True, filled, k_means, k_variances)
        packed_v = summarise(v, slots, True, means=v_means)
        return KeyBlocks(packed_k, packed_v, filled, Summaries(k_means, k_variances, v_means))

    (batch, heads, blocks, size), width, value_width = slots.shape, tilt.shape[2], v_means.shape[3]
    packed_k, packed_v = k.new_empty(*slots.shape, width), v.new_empty(*slots.shape, value_width)
    logits, shifts = tilt.new_empty(slots.shape), tilt.new_empty(slots.shape[:3])
    tile = tiling.streaming_tile(2 * max(width, value_width), size)
    v_variances, v_peaks = tilt.new_empty(batch, heads, rows), torch.empty_like(v_means)
    inputs, slot_of_tokens = (*with_strides(k, v), slots, tilt), slots.new_empty(k.shape[:3])
    results = (packed_k, packed_v, filled, logits, shifts, k_means, k_variances, v_means)
    launch(programs.summarise_tilted, batch * heads * rows)(
        *inputs,
        *results,
        v_variances,
        v_peaks,
        slot_of_tokens,
        float(scale),
        heads,
        k.shape[2],
        blocks,
        rows,
        DIM=k.shape[3],
        WIDTH=width,
        VALUE_DIM=v.shape[3],
        VALUE_WIDTH=value_width,
        TILE=tile,
        PARTS=size // tile,
    )
    slope, tile = k.new_empty(batch, heads, width, value_width), math.gcd(size, 128 // k.itemsize)
    found = (packed_k, packed_v, logits, shifts, k_means, v_means, v_peaks)
    bounds = tilt.new_empty(batch, heads, 1, value_width)
    launch(programs.tilted_slope, batch * heads, width // 64, value_width // 64)(
        *found,
        slope,
        bounds,
        text_blocks,
        blocks,
        rows,
        WIDTH=width,
        VALUE_WIDTH=value_width,
        TILE=tile,
        PARTS=size // tile,
    )
    summaries = Summaries(k_means, k_variances, v_means, slope, v_variances, bounds)
    return KeyBlocks(packed_k, packed_v, filled, summaries, slot_of_tokens)


def per_block(x: Tensor, rows: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Allocate a tensor for one statistic of x's blocks: (batch, heads, rows, padded dim)."""
    return x.new_empty(*x.shape[:2], rows, tiling.width(x.shape[3]), dtype=dtype)


@on_device
def moments(x: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
    means, variances = (per_block(x, blocks.shape[2]) for _ in range(2))
    summarise(x, in_tiles(blocks, tiling.SMALLEST_TILE), means=means, variances=variances)
    return means[..., : x.shape[3]], variances[..., : x.shape[3]]


@on_device
def covariance(k: Tensor, v: Tensor, blocks: Tensor, k_means: Tensor) -> Tensor:
    (batch, heads, _, dim), value_dim = k.shape, v.shape[3]
    tiles = tiling.for_covariance(k.itemsize, value_dim)
    slots, width = in_tiles(blocks, tiles.key_tile), tiling.width(dim)
    parts, slices = slots.shape[3] // tiles.key_tile, width // tiles.query_tile
    chunks = tiling.chunks(batch * heads * slices, blocks.shape[2])
    sums = k_means.new_empty(batch, heads, chunks, width, tiling.width(value_dim))
    tensors = (*with_strides(k, v), slots, k_means.contiguous(), sums)
    launch(programs.covariance, batch * heads * chunks, slices)(
        *tensors,
        heads,
        blocks.shape[2] * parts,
        chunks,
        DIM=dim,
        WIDTH=width,
        VALUE_DIM=value_dim,
        VALUE_WIDTH=sums.shape[4],
        TILE=tiles.key_tile,
        PARTS=parts,
        SLICE=tiles.query_tile,
        **tiles.options,
    )
    return sums.sum(2)[..., :dim, :value_dim]
