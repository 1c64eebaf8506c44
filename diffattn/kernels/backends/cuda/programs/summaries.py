"""The Triton programs that pack blocks of tokens and compute their statistics in one pass."""

import triton
import triton.language as tl

from diffattn.kernels.backends.cuda.programs.common import finite, tile_at, token_rows


@triton.jit(do_not_specialize=["heads", "blocks", "rows"])
def summarise(
    x,
    strides,
    slots,
    packed,
    filled,
    means,
    variances,
    heads,
    blocks,
    rows,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Store one block's tokens, count, mean and variance, skipping any output that is None.

    `means` and `variances` have `rows` rows for each head. All padding gets zeros.
    """
    row = tl.program_id(0).to(tl.int64)
    head, is_block = row // rows, row % rows < blocks
    block = head * blocks + row % rows
    count = 0.0
    mean, squares = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
    if is_block:
        for part in range(PARTS):
            first = (block * PARTS + part) * TILE
            tokens = tl.load(slots + first + tl.arange(0, TILE))
            pointers, exists = token_rows(x, head, heads, tokens, strides, DIM, WIDTH)
            given = tl.load(pointers, exists, other=0.0)
            if packed is not None:
                tl.store(tile_at(packed, first, TILE, WIDTH), given)
            added = tl.sum((tokens >= 0).to(tl.float32), 0)
            if means is not None:  # tiles are merged by Chan's formula
                own_mean = tl.sum(finite(given), 0) / tl.maximum(added, 1.0)
                gap, share = own_mean - mean, added / tl.maximum(count + added, 1.0)
                mean += gap * share
                if variances is not None:
                    deviations = tl.where(exists, finite(given) - own_mean[None, :], 0.0)
                    squares += tl.sum(deviations * deviations, 0) + gap * gap * count * share
            count += added
        if filled is not None:
            tl.store(filled + block, tl.cast(count, tl.int32))
    if means is not None:
        tl.store(means + row * WIDTH + tl.arange(0, WIDTH), mean)
    if variances is not None:
        tl.store(variances + row * WIDTH + tl.arange(0, WIDTH), squares / tl.maximum(count, 1.0))


@triton.jit(do_not_specialize=["heads", "tiles", "chunks"])
def covariance(
    k,
    k_strides,
    v,
    v_strides,
    slots,
    means,
    sums_out,
    heads,
    tiles,
    chunks,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    SLICE: tl.constexpr,
):
    """Sum (k − k̄)ᵀ v over one chunk of the tiles, for one slice of k's channels."""
    program, first_channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * SLICE
    head, channels = program // chunks, first_channel + tl.arange(0, SLICE)
    start = k + first_channel.to(tl.int64) * k_strides[3]
    sums = tl.zeros([SLICE, VALUE_WIDTH], tl.float32)
    for tile in range(head * tiles + program % chunks, (head + 1) * tiles, chunks):
        tokens = tl.load(slots + tile * TILE + tl.arange(0, TILE))
        pointers, exists = token_rows(start, head, heads, tokens, k_strides, WIDTH, SLICE)
        keys = tl.load(pointers, exists & (channels < DIM)[None, :], other=0.0)
        mean = tl.load(means + tile // PARTS * DIM + channels, channels < DIM, other=0.0)
        places, wanted = token_rows(v, head, heads, tokens, v_strides, VALUE_DIM, VALUE_WIDTH)
        values = tl.load(places, wanted, other=0.0)
        deviations = (keys - mean[None, :]).to(values.dtype)
        sums = tl.dot(tl.trans(deviations), values, sums, input_precision="ieee")
    tl.store(tile_at(sums_out, program * WIDTH + first_channel, SLICE, VALUE_WIDTH), sums)
