"""The Triton programs that summarise key blocks, weighing keys by the mean query's attention."""

import triton
import triton.language as tl

from diffattn.kernels.backends.cuda.programs.common import tile_at, token_rows


@triton.jit(do_not_specialize=["heads", "tokens", "blocks", "rows"])
def summarise_tilted(
    k,
    k_strides,
    v,
    v_strides,
    slots,
    probe,
    packed_k,
    packed_v,
    filled,
    logits,
    shifts,
    k_means,
    k_variances,
    v_means,
    v_variances,
    v_peaks,
    slot_of_tokens,
    scale,
    heads,
    tokens,
    blocks,
    rows,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Copy one block's keys and values to `packed_*`, and store their weighted means and variances.

    The weights are the softmax of scale · probe·k in the block, where `probe` is the head's mean
    query. `logits` and `shifts` record them as exp(logit + shift), scaled to average 1 per block.
    """
    row = tl.program_id(0).to(tl.int64)
    head, channels = row // rows, tl.arange(0, WIDTH)
    block = head * blocks + row % rows
    peak, total = tl.full([], -3e38, tl.float32), 0.0
    mean, squares = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
    value_mean, value_peak = (
        tl.zeros([VALUE_WIDTH], tl.float32),
        tl.zeros([VALUE_WIDTH], tl.float32),
    )
    value_squares = 0.0
    if row % rows < blocks:
        query, count = scale * tl.load(probe + head * WIDTH + channels), 0
        for part in range(PARTS):
            first = (block * PARTS + part) * TILE
            own_tokens = tl.load(slots + first + tl.arange(0, TILE))
            own_slots = ((row % rows * PARTS + part) * TILE + tl.arange(0, TILE)).to(tl.int32)
            tl.store(slot_of_tokens + head * tokens + own_tokens, own_slots, own_tokens >= 0)
            pointers, exists = token_rows(k, head, heads, own_tokens, k_strides, DIM, WIDTH)
            keys = tl.load(pointers, exists, other=0.0)
            tl.store(tile_at(packed_k, first, TILE, WIDTH), keys)
            own = tl.where(own_tokens >= 0, tl.sum(keys * query[None, :], 1), -float("inf"))
            tl.store(logits + first + tl.arange(0, TILE), own)
            new_peak = tl.maximum(peak, tl.max(own, 0))
            weights, decay = tl.exp(own - new_peak)[:, None], tl.exp(peak - new_peak)

            # Tiles are merged by Chan's formula.
            added, before = tl.sum(weights), total * decay
            peak, total = new_peak, before + added
            share, inverse = added / tl.maximum(total, 1.0), 1 / tl.maximum(added, 1e-30)
            own_mean = tl.sum(weights * keys, 0) * inverse
            gap, deviations = own_mean - mean, keys - own_mean[None, :]
            squares = squares * decay + tl.sum(weights * deviations * deviations, 0)
            squares += gap * gap * before * share
            mean += gap * share

            rows_of_v, wanted = token_rows(
                v, head, heads, own_tokens, v_strides, VALUE_DIM, VALUE_WIDTH
            )
            values = tl.load(rows_of_v, wanted, other=0.0)
            tl.store(tile_at(packed_v, first, TILE, VALUE_WIDTH), values)
            value_peak = tl.maximum(value_peak, tl.max(tl.abs(values.to(tl.float32)), 0))
            own_value = tl.sum(weights * values, 0) * inverse
            value_gap, spread = own_value - value_mean, values - own_value[None, :]
            value_squares = value_squares * decay + tl.sum(weights * spread * spread)
            value_squares += tl.sum(value_gap * value_gap, 0) * before * share
            value_mean += value_gap * share
            count += tl.sum((own_tokens >= 0).to(tl.int32), 0)
        tl.store(filled + block, count)
        tl.store(shifts + block, tl.log(tl.maximum(count, 1) / tl.maximum(total, 1.0)) - peak)
    tl.store(k_means + row * WIDTH + channels, mean)
    tl.store(k_variances + row * WIDTH + channels, squares / tl.maximum(total, 1.0))
    tl.store(v_means + row * VALUE_WIDTH + tl.arange(0, VALUE_WIDTH), value_mean)
    tl.store(v_peaks + row * VALUE_WIDTH + tl.arange(0, VALUE_WIDTH), value_peak)
    tl.store(v_variances + row, value_squares / tl.maximum(total, 1.0))


@triton.jit
def _deviations(packed, means, tile, row, first, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """Load 64 channels of a tile of tokens, and subtract their block's mean."""
    channels = first + tl.arange(0, 64)
    tokens = tl.load(packed + (tile * TILE + tl.arange(0, TILE))[:, None] * WIDTH + channels)
    return tokens.to(tl.float32) - tl.load(means + row * WIDTH + channels).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["text_blocks", "blocks", "rows"])
def tilted_slope(
    keys,
    values,
    logits,
    shifts,
    k_means,
    v_means,
    v_peaks,
    slope,
    bounds,
    text_blocks,
    blocks,
    rows,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Store in `slope` a 64 × 64 piece of one head's covariance between key and value channels.

    Tokens are centred on their block's mean and weighted by exp(logits + shifts); text is left out.
    `bounds` gets the largest absolute value in each of the 64 value channels, text included.
    """
    head = tl.program_id(0).to(tl.int64)
    first, first_value = 64 * tl.program_id(1), 64 * tl.program_id(2)
    sums, totals = tl.zeros([64, 64], tl.float32), tl.zeros([TILE], tl.float32)
    for number in range(text_blocks * PARTS, blocks * PARTS):
        tile, row = head * blocks * PARTS + number, head * rows + number // PARTS
        shift = tl.load(shifts + head * blocks + number // PARTS)
        weights = tl.exp(tl.load(logits + tile * TILE + tl.arange(0, TILE)) + shift)
        k = _deviations(keys, k_means, tile, row, first, WIDTH, TILE) * weights[:, None]
        v = _deviations(values, v_means, tile, row, first_value, VALUE_WIDTH, TILE)
        dtype = keys.dtype.element_ty
        sums = tl.dot(tl.trans(k.to(dtype)), v.to(dtype), sums, input_precision="ieee")
        totals += weights
    places = (head * WIDTH + first + tl.arange(0, 64))[:, None] * VALUE_WIDTH + first_value
    tl.store(slope + places + tl.arange(0, 64), sums / tl.maximum(tl.sum(totals, 0), 1.0))
    if first == 0:
        channels, bound = first_value + tl.arange(0, 64), tl.zeros([64], tl.float32)
        for start in range(head * rows, (head + 1) * rows, 16):
            peaks = tl.load(v_peaks + (start + tl.arange(0, 16))[:, None] * VALUE_WIDTH + channels)
            bound = tl.maximum(bound, tl.max(peaks.to(tl.float32), 0))
        tl.store(bounds + head * VALUE_WIDTH + channels, bound)
