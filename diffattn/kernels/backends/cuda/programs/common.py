"""Helpers of the Triton programs: addressing tokens, tiles and tables, and a running softmax.

A probe is the mean query of a block, and a table is (heads, query blocks, key blocks). Probes and
block summaries are padded to whole tiles.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LENGTHS = ["probe_count", "probe_rows", "blocks"]


@triton.jit
def token_rows(x, head, heads, tokens, strides, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Return pointers to the given tokens of one head, and a mask of those that exist."""
    channels = tl.arange(0, WIDTH)[None, :]
    start = x + head // heads * strides[0] + head % heads * strides[1]
    pointers = (
        start + tokens.to(tl.int64)[:, None] * strides[2] + channels.to(tl.int64) * strides[3]
    )
    return pointers, (tokens >= 0)[:, None] & (channels < DIM)


@triton.jit
def sliced_rows(x, head, heads, tokens, strides, first, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Load WIDTH channels of the given tokens from channel `first` on, or 0 where absent."""
    start = x + tl.cast(first, tl.int64) * strides[3]
    pointers, exists = token_rows(start, head, heads, tokens, strides, WIDTH, WIDTH)
    return tl.load(pointers, exists & (first + tl.arange(0, WIDTH) < DIM)[None, :], other=0.0)


@triton.jit
def tile_at(x, first_row, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Return pointers to ROWS contiguous rows of x, starting at `first_row`."""
    return x + first_row * WIDTH + (tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH))


@triton.jit
def load_tile(source, first_row, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Load ROWS rows from a tensor descriptor or a pointer, whichever `launching.tiled` gave."""
    if isinstance(source, tl.tensor_descriptor):
        return source.load([first_row, 0])
    else:
        return tl.load(tile_at(source, first_row.to(tl.int64), ROWS, WIDTH))


@triton.jit
def finite(x):
    """Convert x to float32, with zeros in place of NaN and infinities."""
    x = x.to(tl.float32)
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)


@triton.jit
def own_probes(probe_count, probe_rows, blocks, TILE: tl.constexpr):
    """Locate the TILE query blocks that this program handles, each represented by its mean query.

    Return the head, the first block's row in the tensor of means, each block's offset in a table of
    block pairs, and each block's index within the head.
    """
    tiles = tl.cdiv(probe_count, TILE)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    first = tl.program_id(0) % tiles * TILE
    rows = first + tl.arange(0, TILE)
    return head, head * probe_rows + first, (head * probe_count + rows) * blocks, rows


@triton.jit
def own_blocks(blocks):
    """Return the start and the end of this program's chunk of the key blocks."""
    share = tl.cdiv(blocks, tl.num_programs(1))
    return tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, blocks)


@triton.jit
def empty_softmax(ROWS: tl.constexpr):
    """Return a running softmax's first peaks and totals. Finite peaks keep -inf from giving NaN."""
    return tl.full([ROWS], -3e38, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def softmax_step(logits, peak, total):
    """Add columns to a running softmax. Return their weights, the decay, the peak and the total."""
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights, decay = tl.exp(logits - new_peak[:, None]), tl.exp(peak - new_peak)
    return weights, decay[:, None], new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def mean_step(logits, values, peak, total, sums):
    """Add keys to a running softmax. Return its new peak, total and weighted sum of `values`."""
    weights, decay, peak, total = softmax_step(logits, peak, total)
    sums = tl.dot(weights.to(values.dtype), values, sums * decay, input_precision="ieee")
    return peak, total, sums
