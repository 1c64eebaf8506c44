"""The Triton programs that run a Plan, and that round its queries and keys to 8 bits."""

import triton
import triton.language as tl

from diffattn.kernels.backends.cuda.programs.common import (
    LOG2E,
    load_tile,
    sliced_rows,
    tile_at,
    token_rows,
)


@triton.jit(do_not_specialize=["query_blocks", "key_blocks", "slots"])
def list_exact_blocks(
    exact, filled, lists, lengths, query_blocks, key_blocks, slots, STEP: tl.constexpr
):
    """List the key blocks that one query block attends to fully, as `exact` says, and count them.

    Blocks with `slots` tokens are listed from the front, and shorter ones from the back.
    """
    row = tl.program_id(0).to(tl.int64)
    whole, partial = 0, 0
    for first in range(0, key_blocks, STEP):
        blocks = first + tl.arange(0, STEP)
        chosen = tl.load(exact + row * key_blocks + blocks, blocks < key_blocks, other=0) != 0
        if filled is not None:
            count = tl.load(filled + row // query_blocks * key_blocks + blocks, chosen, other=0)
            is_partial = chosen & (count != slots)
            chosen &= count == slots
            places = key_blocks - partial - tl.cumsum(is_partial.to(tl.int32), 0)
            tl.store(lists + row * key_blocks + places, blocks, is_partial)
            partial += tl.sum(is_partial.to(tl.int32), 0)
        places = whole + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(lists + row * key_blocks + places, blocks, chosen)
        whole += tl.sum(chosen.to(tl.int32), 0)
    tl.store(lengths + 2 * row, whole)
    tl.store(lengths + 2 * row + 1, partial)


@triton.jit
def _products(query, keys, key_steps, first):
    """Return q·k for one tile of keys. In 8 bits the caller must apply the queries' scales."""
    if key_steps is None:
        return tl.dot(query, tl.trans(keys), input_precision="ieee")
    else:
        steps = tl.load(key_steps + first + tl.arange(0, keys.shape[0]))
        return tl.dot(query, tl.trans(keys), out_dtype=tl.int32).to(tl.float32) * steps[None, :]


@triton.jit
def _softmax_tile(products, values, bias, floor, scale, peak, sums):
    """Add a tile of keys, given as q·k `products`, to a running softmax in base 2.

    Return the new top logit, the new weighted sum of values, the factor that rescales earlier
    weights, the tile's total weight, and the weight of its keys with logits below `floor`. Those
    keys add no value. `scale` must not be negative.
    """
    if bias is None:  # one multiply-add for each pair, which the tensor cores wait for
        new_peak = tl.maximum(peak, tl.max(products, 1) * scale)
        logits = products * scale[:, None]
    else:
        logits = products * scale[:, None] + bias
        new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights = tl.exp2(logits - new_peak[:, None])
    decay, added = tl.exp2(peak - new_peak), tl.sum(weights, 1)
    lost = added
    if floor is not None:
        weights = tl.where(logits < floor[:, None], 0.0, weights)
        lost = added - tl.sum(weights, 1)
    sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee")
    return new_peak, sums, decay, added, lost


@triton.jit(
    do_not_specialize=["heads", "tokens", "query_blocks", "key_blocks", "tail_rows", "terms"]
)
def attend(
    q,
    q_strides,
    query_slots,
    keys,
    values,
    filled,
    lists,
    lengths,
    tail_keys,
    tail_values,
    tail_log_weights,
    slope,
    offsets,
    bounds,
    positions,
    key_positions,
    floors,
    rounded_queries,
    query_notes,
    key_steps,
    out,
    out_strides,
    lse,
    scale,
    heads,
    tokens,
    query_blocks,
    key_blocks,
    tail_rows,
    terms,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    QUERY_PARTS: tl.constexpr,
    KEY_TILE: tl.constexpr,
    KEY_PARTS: tl.constexpr,
    FIXED_PEAK: tl.constexpr,
):
    """Store the attention output and log-sum-exp of one tile of queries in `out` and `lse`.

    Key blocks in `lists` are computed exactly. Any `tail_*` arguments approximate the others, as in
    `Tail`, whose offsets are the sum of the `terms` tables in `offsets`. If `key_steps` (the keys'
    quantisation scales) is given, q·k is computed in int8.
    """
    tile = tl.program_id(0).to(tl.int64)
    row = tile // QUERY_PARTS  # of the bitmap
    head = row // query_blocks
    own_slots = tile * QUERY_TILE + tl.arange(0, QUERY_TILE)
    query_tokens = tl.load(query_slots + own_slots)
    factor = tl.zeros([QUERY_TILE], tl.float32) + scale * LOG2E
    if key_steps is None:
        query = sliced_rows(q, head, heads, query_tokens, q_strides, 0, DIM, WIDTH)
    else:
        query = tl.load(tile_at(rounded_queries, tile * QUERY_TILE, QUERY_TILE, WIDTH))
        factor *= tl.load(query_notes + 3 * own_slots)

    peak = tl.full([QUERY_TILE], -3e38, tl.float32)  # finite, so that -inf logits give no NaN
    mass = tl.zeros([QUERY_TILE], tl.float32)
    tail_mass = tl.zeros([QUERY_TILE], tl.float32)
    sums = tl.zeros([QUERY_TILE, VALUE_WIDTH], tl.float32)
    floor = None
    if floors is not None:
        floor = tl.load(floors + head * tokens + query_tokens, query_tokens >= 0, other=0.0) * LOG2E
    if positions is not None:
        position = tl.load(positions + query_tokens, query_tokens >= 0, other=0.0)
    first_block = (head * key_blocks).to(tl.int32)
    own_list, whole = lists + row * key_blocks, tl.load(lengths + 2 * row)

    # Whole blocks need no mask. Each step reads the next one's block, so that its loads can be
    # issued early.
    if positions is None and floors is None:  # noqa: SIM102  (the first test is a constant)
        if whole > 0:
            block = first_block + tl.load(own_list)
            if FIXED_PEAK:
                # With float32's range, the first tile's peak can serve for all. Then nothing is
                # rescaled, which would keep the tensor cores waiting.
                k = load_tile(keys, block * KEY_PARTS * KEY_TILE, KEY_TILE, WIDTH)
                products = _products(query, k, key_steps, block * KEY_PARTS * KEY_TILE)
                peak = tl.max(products, 1) * factor
            for i in range(whole * KEY_PARTS):
                first = (block * KEY_PARTS + i % KEY_PARTS) * KEY_TILE
                k = load_tile(keys, first, KEY_TILE, WIDTH)
                v = load_tile(values, first, KEY_TILE, VALUE_WIDTH)
                block = first_block + tl.load(
                    own_list + tl.minimum((i + 1) // KEY_PARTS, whole - 1)
                )
                products = _products(query, k, key_steps, first)
                if FIXED_PEAK:
                    weights = tl.exp2(products * factor[:, None] - peak[:, None])
                    mass += tl.sum(weights, 1)
                    sums = tl.dot(weights.to(v.dtype), v, sums, input_precision="ieee")
                else:
                    peak, sums, decay, added, _lost = _softmax_tile(
                        products, v, None, None, factor, peak, sums
                    )
                    mass = mass * decay + added
    again = 0  # whole blocks for the next loop, if the fixed peak was too far off
    if FIXED_PEAK:
        is_safe = tl.min(((mass < 2.0**60) & ((mass > 0.5) | (whole == 0))).to(tl.int32), 0) != 0
        again = tl.where(is_safe, 0, whole)
        peak, mass = tl.where(is_safe, peak, -3e38), tl.where(is_safe, mass, 0.0)
        sums = tl.where(is_safe, sums, 0.0)

    for i in range((again + tl.load(lengths + 2 * row + 1)) * KEY_PARTS):
        entry = i // KEY_PARTS
        entry = tl.where(entry < again, entry, key_blocks - 1 - (entry - again))
        partial = first_block + tl.load(own_list + entry)
        first = (partial * KEY_PARTS + i % KEY_PARTS) * KEY_TILE
        places = tl.arange(0, KEY_TILE)
        is_seen = (i % KEY_PARTS * KEY_TILE + places < tl.load(filled + partial))[None, :]
        if positions is not None:
            key_position = tl.load(key_positions + first + places)
            is_seen = is_seen & (tl.abs(position[:, None] - key_position[None, :]) <= 1)
        bias = tl.where(is_seen, 0.0, -float("inf"))
        k = load_tile(keys, first, KEY_TILE, WIDTH)
        v = load_tile(values, first, KEY_TILE, VALUE_WIDTH)
        peak, sums, decay, added, lost = _softmax_tile(
            _products(query, k, key_steps, first), v, bias, floor, factor, peak, sums
        )
        mass = mass * decay + added
        if floors is not None:
            tail_mass = tail_mass * decay + lost

    lacking = 0.0  # what rounding the queries took from a row's logits
    if key_steps is not None:  # the mean key comes back, since the centroids hold it
        shared = tl.load(query_notes + 3 * own_slots + 1) * (scale * LOG2E)
        lacking = tl.load(query_notes + 3 * own_slots + 2) * (scale * LOG2E) - shared
        query, peak = query.to(q.dtype.element_ty), peak + shared

    if tail_keys is not None:
        for start in range(0, key_blocks, KEY_TILE):
            first = head.to(tl.int32) * tail_rows + start
            blocks = start + tl.arange(0, KEY_TILE)
            log_weights = tail_log_weights + row * key_blocks + blocks
            bias = tl.load(log_weights, blocks < key_blocks, other=-float("inf")) * LOG2E
            k = load_tile(tail_keys, first, KEY_TILE, WIDTH)
            v = load_tile(tail_values, first, KEY_TILE, VALUE_WIDTH)
            peak, sums, decay, added, _ = _softmax_tile(
                _products(query, k, None, first), v, bias[None, :], None, factor, peak, sums
            )
            mass = mass * decay + added
            tail_mass = tail_mass * decay + added

    inverse = 1 / tl.where(mass == 0, 1.0, mass)
    sums *= inverse[:, None]
    share = (tail_mass * inverse)[:, None]
    if offsets is not None:
        offset, all_rows = tl.zeros([1, VALUE_WIDTH], tl.float32), tl.num_programs(0) // QUERY_PARTS
        for term in range(terms):
            offset += tl.load(tile_at(offsets, row + term * all_rows, 1, VALUE_WIDTH))
        sums += share * offset
    if slope is not None:
        for channel in range(0, WIDTH, 16):  # in slices, to spare shared memory
            if key_steps is None:
                part = sliced_rows(q, head, heads, query_tokens, q_strides, channel, DIM, 16)
            else:
                places = own_slots[:, None] * WIDTH + channel + tl.arange(0, 16)
                step = tl.load(query_notes + 3 * own_slots)
                part = tl.load(rounded_queries + places) * step[:, None]
            rows = tl.load(tile_at(slope, head * WIDTH + channel, 16, VALUE_WIDTH))
            sums = tl.dot(
                (part * (scale * share)).to(rows.dtype), rows, sums, input_precision="ieee"
            )
    if bounds is not None:
        bound = tl.load(tile_at(bounds, head, 1, VALUE_WIDTH))
        sums = tl.where(sums > bound, bound, tl.where(sums < -bound, -bound, sums))

    targets, wanted = token_rows(
        out, head, heads, query_tokens, out_strides, VALUE_DIM, VALUE_WIDTH
    )
    tl.store(targets, sums.to(out.dtype.element_ty), wanted)
    total = (peak + tl.log2(mass) + lacking) / LOG2E
    tl.store(lse + head * tokens + query_tokens, total, query_tokens >= 0)


@triton.jit
def _rounded(rows):
    """Return the rows rounded to whole floats from −127 to 127, and each row's step size."""
    step = tl.maximum(tl.max(tl.abs(rows), 1), 1e-30) / 127
    return tl.floor(rows / step[:, None] + 0.5), step


@triton.jit(do_not_specialize=["tiles"])
def round_keys(keys, mean_key, rounded, steps, tiles, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """Subtract the head's mean key from one tile of packed keys, and round them to 8 bits."""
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
    """Quantise a tile of queries to int8, and store them in `rounded`.

    `notes` gets three numbers per query: its scale, (rounded q)·mean_key and q·mean_key.
    """
    tile = tl.program_id(0).to(tl.int64)
    head, places = tile // tiles, tile * TILE + tl.arange(0, TILE)
    tokens, mean = tl.load(slots + places), tl.load(tile_at(mean_key, head, 1, WIDTH))
    query = sliced_rows(q, head, heads, tokens, q_strides, 0, DIM, WIDTH).to(tl.float32)
    levels, step = _rounded(query)
    tl.store(tile_at(rounded, tile * TILE, TILE, WIDTH), levels.to(tl.int8))
    tl.store(notes + 3 * places, step)
    tl.store(notes + 3 * places + 1, tl.sum(levels * mean, 1) * step)
    tl.store(notes + 3 * places + 2, tl.sum(query * mean, 1))
