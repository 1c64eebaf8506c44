"""The Triton programs that fit stand-ins for approximated key blocks, like `selection._grouped`."""

import triton
import triton.language as tl

from diffattn.kernels.backends.cuda.programs.common import (
    LENGTHS,
    LOG2E,
    empty_softmax,
    load_tile,
    mean_step,
    own_blocks,
    own_probes,
    tile_at,
)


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
    """Store in `table` some queries' log-sum-exp per key block, or with PEAKS their top logit."""
    head, first, places, rows = own_probes(probe_count, probe_rows, blocks, TILE)
    query = tl.load(tile_at(probes, first, TILE, WIDTH))
    start, stop = own_blocks(blocks)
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
    """Store the `Tail.log_weights` of some query blocks in `mass`, and begin their `Tail.offsets`.

    `probes` holds each block's mean query, and `mass` at first its log-sum-exp per key block.
    `totals` gets its log-sum-exp over all approximated key blocks. `terms[0]` gets minus its output
    over those blocks as predicted from `v_means` and `slope`; `probe_tail` stores the true output.
    """
    head, first, places, rows = own_probes(probe_count, probe_rows, blocks, TILE)
    query = tl.load(tile_at(probes, first, TILE, WIDTH))
    peak, total = empty_softmax(TILE)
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
        peak, total, sums = mean_step(logits, v, peak, total, sums)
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
    """Store in `terms` the exact attention output of `probes` over their approximated key blocks.

    `probes` holds query blocks' means. Each program covers one chunk of the key blocks and writes
    its own term, so the output is the sum of `terms[1:]`.
    """
    head, first, places, rows = own_probes(probe_count, probe_rows, blocks, TILE)
    query = tl.load(tile_at(probes, first, TILE, WIDTH))
    total = tl.load(totals + first + tl.arange(0, TILE), rows < probe_count, other=0.0) * LOG2E
    start, stop = own_blocks(blocks)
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
    """Write `term` to these `rows` of one head in the table `terms[number]`."""
    heads = tl.num_programs(0) // tl.cdiv(probe_count, TILE)
    places = ((number * heads + head) * probe_count + rows[:, None]) * WIDTH + tl.arange(0, WIDTH)
    tl.store(terms + places, term, (rows < probe_count)[:, None])
