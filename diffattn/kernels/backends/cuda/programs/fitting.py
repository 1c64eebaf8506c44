"""Ranking blocks and fitting the tail, as `selection._probed` does.

Tables are (heads, probes, blocks). Probes and block summaries are padded to whole tiles.
"""

import triton
import triton.language as tl

from diffattn.kernels.backends.cuda.programs.pointers import LOG2E, load_tile, tile_at

LENGTHS = ["probe_count", "probe_rows", "blocks"]


@triton.jit
def _own_probes(probe_count, probe_rows, blocks, TILE: tl.constexpr):
    """This program's head, its first padded row, its rows of a table, and which of them exist."""
    tiles = tl.cdiv(probe_count, TILE)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    first = tl.program_id(0) % tiles * TILE
    rows = first + tl.arange(0, TILE)
    return head, head * probe_rows + first, (head * probe_count + rows) * blocks, rows


@triton.jit
def _own_blocks(blocks):
    share = tl.cdiv(blocks, tl.num_programs(1))
    return tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, blocks)


@triton.jit(do_not_specialize=LENGTHS)
def probe_blocks(
    probes,
    keys,
    filled,
    table,
    scale,
    probe_count,
    probe_rows,
    blocks,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    KEY_PARTS: tl.constexpr,
    PEAKS: tl.constexpr,
):
    """A tile of probes against one chunk of the blocks: each block's log mass, or its peak."""
    head, first, places, rows = _own_probes(probe_count, probe_rows, blocks, TILE)
    query = tl.load(tile_at(probes, first, TILE, WIDTH))
    start, stop = _own_blocks(blocks)
    first_block = (head * blocks).to(tl.int32)
    peak, mass = tl.full([TILE], -3e38, tl.float32), tl.zeros([TILE], tl.float32)
    for tile in range(start * KEY_PARTS, stop * KEY_PARTS):
        block, part = tile // KEY_PARTS, tile % KEY_PARTS
        k = load_tile(keys, (first_block * KEY_PARTS + tile) * KEY_TILE, KEY_TILE, WIDTH)
        is_seen = part * KEY_TILE + tl.arange(0, KEY_TILE) < tl.load(filled + first_block + block)
        logits = tl.dot(query, tl.trans(k), input_precision="ieee") * (scale * LOG2E)
        logits += tl.where(is_seen, 0.0, -float("inf"))[None, :]
        old_peak = tl.where(part == 0, -3e38, peak)
        peak = tl.maximum(old_peak, tl.max(logits, 1))
        result = peak
        if not PEAKS:
            mass = tl.where(part == 0, 0.0, mass * tl.exp2(old_peak - peak))
            mass += tl.sum(tl.exp2(logits - peak[:, None]), 1)
            result += tl.log2(mass)
        tl.store(table + places + block, result / LOG2E, rows < probe_count)


@triton.jit(do_not_specialize=[*LENGTHS, "block_rows", "text_rows", "text_blocks"])
def rank(
    mass,
    q_variances,
    k_variances,
    scores,
    probe_count,
    probe_rows,
    blocks,
    block_rows,
    text_rows,
    text_blocks,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """ln (share × variance) of each pair. Text, and each row's best block, get +inf."""
    head, first, places, rows = _own_probes(probe_count, probe_rows, blocks, TILE)
    peak, total = tl.full([TILE], -3e38, tl.float32), tl.zeros([TILE], tl.float32)
    for start in range(text_blocks, blocks, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        inside = (rows < probe_count)[:, None] & (columns < blocks)
        logits = tl.load(mass + places[:, None] + columns, inside, other=-float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak[:, None]), 1)
        peak = new_peak
    log_total = peak + tl.log(tl.maximum(total, 1.0))

    own = tl.load(tile_at(q_variances, first, TILE, WIDTH))
    best, best_block = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.int32)
    best_block += text_blocks
    for start in range(0, blocks, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        inside = (rows < probe_count)[:, None] & (columns < blocks)
        others = tl.load(tile_at(k_variances, head * block_rows + start, STEP, WIDTH))
        score = tl.log(tl.dot(own, tl.trans(others), input_precision=PRECISION) + 1e-30)
        logits = tl.load(mass + places[:, None] + columns, inside, other=-float("inf"))
        score += logits - log_total[:, None]
        score = tl.where((score == score) & (columns >= text_blocks), score, -float("inf"))
        top, at = tl.max(score, 1, return_indices=True)
        best, best_block = tl.maximum(best, top), tl.where(top > best, start + at, best_block)
        is_text = (rows < text_rows)[:, None] | (columns < text_blocks)
        tl.store(scores + places[:, None] + columns, tl.where(is_text, float("inf"), score), inside)
    tl.debug_barrier()  # another thread has written the same place
    tl.store(scores + places + best_block, float("inf"), rows < probe_count)


@triton.jit(do_not_specialize=[*LENGTHS, "block_rows"])
def weigh_tail(
    mass,
    exact,
    probes,
    k_means,
    v_means,
    slope,
    totals,
    terms,
    scale,
    probe_count,
    probe_rows,
    blocks,
    block_rows,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
):
    """Turn `mass` into the tail's log weights.

    Gives its log total, and minus the value that the centroids and the slope give the probe.
    """
    head, first, places, rows = _own_probes(probe_count, probe_rows, blocks, TILE)
    query = tl.load(tile_at(probes, first, TILE, WIDTH))
    peak, total = tl.full([TILE], -3e38, tl.float32), tl.zeros([TILE], tl.float32)
    sums = tl.zeros([TILE, VALUE_WIDTH], tl.float32)
    for start in range(0, blocks, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        inside = (rows < probe_count)[:, None] & (columns < blocks)
        pairs = places[:, None] + columns
        is_tail = tl.load(exact + pairs, inside, other=1) == 0
        logits = tl.where(is_tail, tl.load(mass + pairs, inside, other=0.0), -float("inf"))
        k = tl.load(tile_at(k_means, head * block_rows + start, STEP, WIDTH))
        v = tl.load(tile_at(v_means, head * block_rows + start, STEP, VALUE_WIDTH))
        own = scale * tl.dot(query, tl.trans(k), input_precision="ieee")
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp(logits - new_peak[:, None]), tl.exp(peak - new_peak)
        sums = tl.dot(weights.to(v.dtype), v, sums * decay[:, None], input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        tl.debug_barrier()  # all threads have read what is now overwritten
        tl.store(mass + pairs, logits - own, inside)
    total = tl.maximum(total, 1.0)
    tl.store(totals + first + tl.arange(0, TILE), peak + tl.log(total))
    sums /= total[:, None]
    if slope is not None:
        for channel in range(0, WIDTH, 16):  # in slices, to spare shared memory
            some = (first + tl.arange(0, TILE))[:, None] * WIDTH + channel + tl.arange(0, 16)
            slice_of_slope = tl.load(tile_at(slope, head * WIDTH + channel, 16, VALUE_WIDTH))
            sums += scale * tl.dot(tl.load(probes + some), slice_of_slope, input_precision="ieee")
    _store_term(terms, 0, -sums, head, rows, probe_count, TILE, VALUE_WIDTH)


@triton.jit(do_not_specialize=LENGTHS)
def probe_tail(
    probes,
    keys,
    values,
    exact,
    totals,
    terms,
    scale,
    probe_count,
    probe_rows,
    blocks,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    KEY_PARTS: tl.constexpr,
):
    """What one chunk of the blocks adds to the exact mean value of each probe's tail."""
    head, first, places, rows = _own_probes(probe_count, probe_rows, blocks, TILE)
    query = tl.load(tile_at(probes, first, TILE, WIDTH))
    total = tl.load(totals + first + tl.arange(0, TILE), rows < probe_count, other=0.0) * LOG2E
    start, stop = _own_blocks(blocks)
    first_tile = (head * blocks * KEY_PARTS).to(tl.int32)
    sums = tl.zeros([TILE, VALUE_WIDTH], tl.float32)
    for tile in range(start * KEY_PARTS, stop * KEY_PARTS):
        place = (first_tile + tile) * KEY_TILE
        k = load_tile(keys, place, KEY_TILE, WIDTH)
        v = load_tile(values, place, KEY_TILE, VALUE_WIDTH)
        is_tail = tl.load(exact + places + tile // KEY_PARTS, rows < probe_count, other=1) == 0
        shift = tl.where(is_tail, -total, -float("inf"))
        logits = tl.dot(query, tl.trans(k), input_precision="ieee") * (scale * LOG2E)
        weights = tl.exp2(tl.minimum(logits + shift[:, None], 0.0))  # empty slots have no value
        sums = tl.dot(weights.to(v.dtype), v, sums, input_precision="ieee")
    _store_term(terms, 1 + tl.program_id(1), sums, head, rows, probe_count, TILE, VALUE_WIDTH)


@triton.jit
def _store_term(
    terms, number, term, head, rows, probe_count, TILE: tl.constexpr, WIDTH: tl.constexpr
):
    """`terms` is (terms, heads, probes, width), and its sum is the tail's offsets."""
    heads = tl.num_programs(0) // tl.cdiv(probe_count, TILE)
    places = ((number * heads + head) * probe_count + rows[:, None]) * WIDTH + tl.arange(0, WIDTH)
    tl.store(terms + places, term, (rows < probe_count)[:, None])
