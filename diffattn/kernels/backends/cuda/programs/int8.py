"""Rounding to 8 bits, as in `kernels.int8`."""

import triton
import triton.language as tl

from diffattn.kernels.backends.cuda.programs.pointers import sliced_rows, tile_at


@triton.jit
def _rounded(rows):
    """Whole numbers from −127 to 127, in float32, and the distance between each row's levels."""
    step = tl.maximum(tl.max(tl.abs(rows), 1), 1e-30) / 127
    return tl.floor(rows / step[:, None] + 0.5), step


@triton.jit(do_not_specialize=["tiles"])
def round_keys(keys, mean_key, rounded, steps, tiles, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """One of a head's `tiles` of packed keys, less its mean key."""
    tile = tl.program_id(0).to(tl.int64)
    mean = tl.load(tile_at(mean_key, tile // tiles, 1, WIDTH))
    levels, step = _rounded(tl.load(tile_at(keys, tile * TILE, TILE, WIDTH)) - mean)
    tl.store(tile_at(rounded, tile * TILE, TILE, WIDTH), levels.to(tl.int8))
    tl.store(steps + tile * TILE + tl.arange(0, TILE), step)


@triton.jit(do_not_specialize=["heads", "tiles"])
def round_queries(
    q,
    q_strides,
    slots,
    mean_key,
    rounded,
    notes,
    heads,
    tiles,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    """Pack one of a head's `tiles` of queries. Each one's notes are its step, [q]·μ and q·μ."""
    tile = tl.program_id(0).to(tl.int64)
    head, places = tile // tiles, tile * TILE + tl.arange(0, TILE)
    tokens, mean = tl.load(slots + places), tl.load(tile_at(mean_key, head, 1, WIDTH))
    query = sliced_rows(q, head, heads, tokens, q_strides, 0, DIM, WIDTH).to(tl.float32)
    levels, step = _rounded(query)
    tl.store(tile_at(rounded, tile * TILE, TILE, WIDTH), levels.to(tl.int8))
    tl.store(notes + 3 * places, step)
    tl.store(notes + 3 * places + 1, tl.sum(levels * mean, 1) * step)
    tl.store(notes + 3 * places + 2, tl.sum(query * mean, 1))
