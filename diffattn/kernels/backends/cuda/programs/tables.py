"""Addressing tables of block pairs, and averaging over their rows.

Tables are (heads, probes, blocks). Probes and block summaries are padded to whole tiles.
"""

import triton
import triton.language as tl

LENGTHS = ["probe_count", "probe_rows", "blocks"]


@triton.jit
def own_probes(probe_count, probe_rows, blocks, TILE: tl.constexpr):
    """This program's head, its first padded row, its rows of a table, and their numbers."""
    tiles = tl.cdiv(probe_count, TILE)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    first = tl.program_id(0) % tiles * TILE
    rows = first + tl.arange(0, TILE)
    return head, head * probe_rows + first, (head * probe_count + rows) * blocks, rows


@triton.jit
def own_blocks(blocks):
    """The first and the end of this program's chunk of the key blocks."""
    share = tl.cdiv(blocks, tl.num_programs(1))
    return tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, blocks)


@triton.jit
def empty_softmax(ROWS: tl.constexpr):
    """The peaks and totals of no logits. A finite peak keeps -inf logits from giving NaN."""
    return tl.full([ROWS], -3e38, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def softmax_step(logits, peak, total):
    """Add columns to a running softmax. Gives their weights, the old terms' decay and the state."""
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights, decay = tl.exp(logits - new_peak[:, None]), tl.exp(peak - new_peak)
    return weights, decay[:, None], new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def mean_step(logits, values, peak, total, sums):
    """Add columns to a running softmax-weighted sum of their values."""
    weights, decay, peak, total = softmax_step(logits, peak, total)
    sums = tl.dot(weights.to(values.dtype), values, sums * decay, input_precision="ieee")
    return peak, total, sums
