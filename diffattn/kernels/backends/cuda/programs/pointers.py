"""Addressing tokens and tiles."""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def token_rows(x, head, heads, tokens, strides, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to the given tokens of one head, and which of them exist."""
    channels = tl.arange(0, WIDTH)[None, :]
    start = x + head // heads * strides[0] + head % heads * strides[1]
    pointers = (
        start + tokens.to(tl.int64)[:, None] * strides[2] + channels.to(tl.int64) * strides[3]
    )
    return pointers, (tokens >= 0)[:, None] & (channels < DIM)


@triton.jit
def sliced_rows(x, head, heads, tokens, strides, first, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """WIDTH channels of the given tokens from channel `first` on, with zeros for what is absent."""
    start = x + tl.cast(first, tl.int64) * strides[3]
    pointers, exists = token_rows(start, head, heads, tokens, strides, WIDTH, WIDTH)
    return tl.load(pointers, exists & (first + tl.arange(0, WIDTH) < DIM)[None, :], other=0.0)


@triton.jit
def tile_at(x, first_row, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return x + first_row * WIDTH + (tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH))


@triton.jit
def load_tile(source, first_row, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """From what `launching.tiled` gives."""
    if isinstance(source, tl.tensor_descriptor):
        return source.load([first_row, 0])
    else:
        return tl.load(tile_at(source, first_row.to(tl.int64), ROWS, WIDTH))


@triton.jit
def finite(x):
    """x in float32, with zeros for NaN and infinities."""
    x = x.to(tl.float32)
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)
