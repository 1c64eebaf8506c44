"""The Triton programs that score pairs of blocks, as `planning.ranking` does.

Pairs with text, and each query block's top pair, score +inf, so that they get full attention.
"""

import triton
import triton.language as tl

from diffattn.kernels.backends.cuda.programs.common import (
    LENGTHS,
    empty_softmax,
    own_probes,
    sliced_rows,
    softmax_step,
    tile_at,
)
from diffattn.kernels.backends.cuda.programs.density_budget import BINS, bins_of
from diffattn.kernels.planning import ranking

TEMPERING = tl.constexpr(ranking.TEMPERING)
SIZES = [*LENGTHS, "block_rows", "text_rows", "text_blocks"]


@triton.jit
def _store_scores(
    targets, score, inside, is_text_row, start, text_blocks, best, best_block, STEP: tl.constexpr
):
    """Store one tile of scores. Return each query block's top score so far, and its key block."""
    columns = start + tl.arange(0, STEP)[None, :]
    score = tl.where((score == score) & (columns >= text_blocks), score, -float("inf"))
    top, at = tl.max(score, 1, return_indices=True)
    is_text = is_text_row[:, None] | (columns < text_blocks)
    tl.store(targets, tl.where(is_text, float("inf"), score), inside)
    return tl.maximum(best, top), tl.where(top > best, start + at, best_block)


@triton.jit(do_not_specialize=SIZES)
def rank_within_heads(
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
    """Store ln (attention share × variance of logits) for the block pairs of some query blocks."""
    head, first, places, rows = own_probes(probe_count, probe_rows, blocks, TILE)
    peak, total = empty_softmax(TILE)
    for start in range(text_blocks, blocks, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        inside = (rows < probe_count)[:, None] & (columns < blocks)
        logits = tl.load(mass + places[:, None] + columns, inside, other=-float("inf"))
        _weights, _decay, peak, total = softmax_step(logits, peak, total)
    log_total = peak + tl.log(tl.maximum(total, 1.0))

    own = tl.load(tile_at(q_variances, first, TILE, WIDTH))
    best, best_block = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.int32)
    best_block += text_blocks
    for start in range(0, blocks, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        inside = (rows < probe_count)[:, None] & (columns < blocks)
        others = tl.load(tile_at(k_variances, head * block_rows + start, STEP, WIDTH))
        score = tl.log(tl.dot(own, tl.trans(others), input_precision=PRECISION) + 1e-30)
        pairs = places[:, None] + columns
        score += tl.load(mass + pairs, inside, other=-float("inf")) - log_total[:, None]
        best, best_block = _store_scores(
            scores + pairs,
            score,
            inside,
            rows < text_rows,
            start,
            text_blocks,
            best,
            best_block,
            STEP,
        )
    tl.debug_barrier()  # another thread has written the same place
    tl.store(scores + places + best_block, float("inf"), rows < probe_count)


@triton.jit
def _variance_of_keys(
    k_means, k_variances, filled, text_blocks, blocks, WIDTH: tl.constexpr, STEP: tl.constexpr
):
    """Return each channel's variance over all of one head's picture keys."""
    count, sums, squares = 0.0, tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
    for start in range(0, blocks, STEP):
        columns = start + tl.arange(0, STEP)
        is_picture = (columns >= text_blocks) & (columns < blocks)
        sizes = tl.load(filled + columns, is_picture, other=0).to(tl.float32)[:, None]
        means = tl.load(tile_at(k_means, start, STEP, WIDTH)).to(tl.float32)
        squares += tl.sum(
            sizes * (tl.load(tile_at(k_variances, start, STEP, WIDTH)) + means * means), 0
        )
        count, sums = count + tl.sum(sizes), sums + tl.sum(sizes * means, 0)
    mean = sums / tl.maximum(count, 1.0)
    return tl.maximum(squares / tl.maximum(count, 1.0) - mean * mean, 0.0)


@triton.jit(do_not_specialize=[*SIZES, "heads", "tokens", "query_size", "key_size"])
def rank_across_heads(
    q,
    q_strides,
    k,
    k_strides,
    query_slots,
    key_slots,
    slot_of_keys,
    filled,
    mass,
    probes,
    q_variances,
    k_means,
    k_variances,
    v_means,
    v_variances,
    scores,
    histograms,
    scale,
    heads,
    tokens,
    query_size,
    key_size,
    probe_count,
    probe_rows,
    blocks,
    block_rows,
    text_rows,
    text_blocks,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Store in `scores` the log squared error expected from approximating each of some block pairs.

    `histograms` gets a histogram of the scores, without the pairs that involve text. `tokens` is
    the sequence length in self-attention, and otherwise 0.
    """
    head, first, places, rows = own_probes(probe_count, probe_rows, blocks, TILE)
    exists, summary = rows < probe_count, head * block_rows
    k_means, k_variances = k_means + summary * WIDTH, k_variances + summary * WIDTH
    v_means, v_variances = v_means + summary * VALUE_WIDTH, v_variances + summary
    q_variance = scale * scale * tl.load(tile_at(q_variances, first, TILE, WIDTH))
    all_keys = _variance_of_keys(
        k_means, k_variances, filled + head * blocks, text_blocks, blocks, WIDTH, STEP
    )
    cooling = tl.rsqrt(1 + tl.sum(q_variance * all_keys[None, :], 1) * TEMPERING)[:, None]

    peak, total = empty_softmax(TILE)
    flat_peak, flat_total = empty_softmax(TILE)
    centres = tl.zeros([TILE, WIDTH], tl.float32)
    outputs = tl.zeros([TILE, VALUE_WIDTH], tl.float32)
    for start in range(0, blocks, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        pairs, inside = places[:, None] + columns, exists[:, None] & (columns < blocks)
        logits = tl.load(mass + pairs, inside & (columns >= text_blocks), other=-float("inf"))
        _weights, _decay, peak, total = softmax_step(logits, peak, total)
        weights, decay, flat_peak, flat_total = softmax_step(
            logits * cooling, flat_peak, flat_total
        )
        keys = tl.load(tile_at(k_means, start, STEP, WIDTH))
        values = tl.load(tile_at(v_means, start, STEP, VALUE_WIDTH))
        centres = tl.dot(weights.to(keys.dtype), keys, centres * decay, input_precision="ieee")
        outputs = tl.dot(weights.to(keys.dtype), values, outputs * decay, input_precision="ieee")
        tl.store(scores + pairs, -float("inf"), inside)
    flat_total = tl.maximum(flat_total, 1.0)
    centres, outputs = centres / flat_total[:, None], outputs / flat_total[:, None]
    flat_totals = (flat_peak + tl.log(flat_total))[:, None]
    totals = peak + tl.log(tl.maximum(total, 1.0))
    totals -= scale * tl.sum(tl.load(tile_at(probes, first, TILE, WIDTH)) * centres, 1)

    # The table of scores holds `own_logits` for a while. A maximum does not depend on the order.
    tl.debug_barrier()
    first_row = tl.min(rows, 0)
    for row in range(first_row, tl.where(tokens > 0, tl.minimum(first_row + TILE, probe_count), 0)):
        centre = tl.sum(tl.where((rows == row)[:, None], centres, 0.0), 0)
        for start in range(0, query_size, STEP):
            slots = start + tl.arange(0, STEP)
            own = query_slots + (head * probe_count + row) * query_size + slots
            token = tl.load(own, slots < query_size, other=-1)
            # A masked key's slot was never written, so a slot counts only if it holds the token.
            slot = tl.load(slot_of_keys + head * tokens + token, token >= 0, other=-1)
            is_slot = (slot >= 0) & (slot < blocks * key_size)
            held = tl.load(key_slots + head * blocks * key_size + slot, is_slot, other=-2)
            token = tl.where(held == token, token, -1)
            query = sliced_rows(q, head, heads, token, q_strides, 0, DIM, WIDTH)
            key = sliced_rows(k, head, heads, token, k_strides, 0, DIM, WIDTH)
            logit = scale * tl.sum(query * (key - centre[None, :]), 1)
            targets = scores + (head * probe_count + row) * blocks + slot // key_size
            tl.atomic_max(targets, logit, (token >= 0) & (logit == logit))
    tl.debug_barrier()

    best, best_block = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.int32)
    best_block += text_blocks
    for start in range(0, blocks, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        pairs, inside = places[:, None] + columns, exists[:, None] & (columns < blocks)
        own_logits = tl.load(scores + pairs, inside, other=-float("inf"), volatile=True)
        log_shares = tl.load(mass + pairs, inside, other=-float("inf")) * cooling - flat_totals
        log_shares = tl.maximum(log_shares, tl.minimum(own_logits - totals[:, None], 0.0))
        means = tl.load(tile_at(v_means, start, STEP, VALUE_WIDTH)).to(tl.float32)
        spreads = tl.sum(outputs * outputs, 1)[:, None] + tl.sum(means * means, 1)[None, :]
        spreads -= 2 * tl.dot(outputs, tl.trans(means), input_precision=PRECISION)
        spreads = tl.maximum(spreads, 0.0) + tl.load(v_variances + columns)
        others = tl.load(tile_at(k_variances, start, STEP, WIDTH))
        spreads *= tl.dot(q_variance, tl.trans(others), input_precision=PRECISION)
        score = tl.log(spreads + 1e-30) + 2 * log_shares
        tl.debug_barrier()  # all threads have read what is now overwritten
        best, best_block = _store_scores(
            scores + pairs,
            score,
            inside,
            rows < text_rows,
            start,
            text_blocks,
            best,
            best_block,
            STEP,
        )
    tl.debug_barrier()
    tl.store(scores + places + best_block, float("inf"), exists)
    tl.debug_barrier()

    histogram = tl.zeros([BINS], tl.int32)
    for start in range(text_blocks, blocks, STEP):
        columns = start + tl.arange(0, STEP)[None, :]
        inside = (exists & (rows >= text_rows))[:, None] & (columns < blocks)
        score = tl.load(scores + places[:, None] + columns, inside, -float("inf"), volatile=True)
        histogram += tl.histogram(tl.reshape(bins_of(score), [TILE * STEP]), BINS)
    tl.store(histograms + tl.program_id(0) * BINS + tl.arange(0, BINS), histogram)
