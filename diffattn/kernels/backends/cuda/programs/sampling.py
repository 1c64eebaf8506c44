"""The Triton programs that measure sampled queries' errors, as `torch_backend.sampled_errors` does.

Each head samples PROBES mean queries of blocks, and then SAMPLES single queries from those blocks.
"""

import triton
import triton.language as tl

from diffattn.kernels.backends.cuda.programs.common import (
    LENGTHS,
    empty_softmax,
    finite,
    mean_step,
    own_blocks,
    sliced_rows,
    tile_at,
)
from diffattn.kernels.backends.cuda.programs.density_budget import (
    LEVELS,
    SAMPLES,
    bins_of,
    counts_from_each_bin,
)
from diffattn.kernels.planning import density_budget, token_grouping

PROBES = tl.constexpr(density_budget.SAMPLED_BLOCKS)
ROWS = tl.constexpr(density_budget.SAMPLED_BLOCKS + density_budget.SAMPLED_QUERIES)
EVEN_SHARE = tl.constexpr(density_budget.EVEN_SHARE)
JITTER = tl.constexpr(token_grouping.jitter(density_budget.SAMPLED_QUERIES))
SIZES = [*LENGTHS, "heads"]


@triton.jit
def _block_distances(variances, sizes, start, end, WIDTH: tl.constexpr):
    """Return two vectors for the 16 query blocks from `start` on.

    They hold each block's sum of squared distances from its mean query, and its number of queries.
    """
    rows = start + tl.arange(0, 16)
    size = tl.load(sizes + rows, rows < end, other=0).to(tl.float32)
    variance = tl.load(tile_at(variances, start, 16, WIDTH), (rows < end)[:, None], other=0.0)
    return size * tl.sum(variance, 1), size


@triton.jit(do_not_specialize=["heads", "query_size", "text_rows", "probe_count", "probe_rows"])
def draw_samples(
    q,
    q_strides,
    query_slots,
    query_sizes,
    probes,
    q_variances,
    sampled_rows,
    sampled_tokens,
    weights,
    heads,
    query_size,
    text_rows,
    probe_count,
    probe_rows,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Draw one query for estimating the error, favouring those far from their block's mean.

    Store its block in `sampled_rows`, its token index in `sampled_tokens`, and in `weights` a
    factor that undoes the uneven odds.
    """
    head, sample = (tl.program_id(0) // SAMPLES).to(tl.int64), tl.program_id(0) % SAMPLES
    variances, sizes = q_variances + head * probe_rows * WIDTH, query_sizes + head * probe_count
    total, count = 0.0, 0.0
    for start in range(text_rows, probe_count, 16):
        distance, size = _block_distances(variances, sizes, start, probe_count, WIDTH)
        total, count = total + tl.sum(distance, 0), count + tl.sum(size, 0)
    usual = tl.maximum(total / count, 1e-30)
    goal = (sample // (SAMPLES // PROBES) + 0.5) / PROBES * (total / usual + count * EVEN_SHARE)
    row, so_far = text_rows, 0.0
    for start in range(text_rows, probe_count, 16):
        distance, size = _block_distances(variances, sizes, start, probe_count, WIDTH)
        odds = distance / usual + size * EVEN_SHARE
        row += tl.sum((so_far + tl.cumsum(odds, 0) < goal).to(tl.int32), 0)
        so_far += tl.sum(odds, 0)
    row = tl.minimum(row, probe_count - 1)

    distance, size = _block_distances(variances, sizes, row, row + 1, WIDTH)
    goal = (
        (sample * JITTER % SAMPLES + 0.5) / SAMPLES * tl.sum(distance / usual + size * EVEN_SHARE)
    )
    mean = tl.load(tile_at(probes, head * probe_rows + row, 1, WIDTH))
    token, weight, so_far = 0, 0.0, 0.0
    for start in range(0, query_size, 16):
        tokens = tl.load(
            query_slots + (head * probe_count + row) * query_size + start + tl.arange(0, 16)
        )
        gaps = finite(sliced_rows(q, head, heads, tokens, q_strides, 0, DIM, WIDTH)) - mean
        odds = tl.where(tokens >= 0, tl.sum(gaps * gaps, 1) / usual + EVEN_SHARE, 0.0)
        # The last query that starts below the goal.
        is_below = (tokens >= 0) & (so_far + tl.cumsum(odds, 0) - odds < goal)
        last = tl.max(tl.where(is_below, tl.arange(0, 16), -1), 0)
        token = tl.where(last >= 0, tl.sum(tl.where(tl.arange(0, 16) == last, tokens, 0)), token)
        weight = tl.where(
            last >= 0, 1 / tl.sum(tl.where(tl.arange(0, 16) == last, odds, 0.0)), weight
        )
        so_far += tl.sum(odds, 0)
    tl.store(sampled_rows + tl.program_id(0), row)
    tl.store(sampled_tokens + tl.program_id(0), token)
    tl.store(weights + tl.program_id(0), weight)


@triton.jit(do_not_specialize=SIZES)
def sample_blocks(
    q,
    q_strides,
    sampled_rows,
    sampled_tokens,
    probes,
    keys,
    values,
    filled,
    masses,
    means,
    scale,
    heads,
    probe_count,
    probe_rows,
    blocks,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    KEY_PARTS: tl.constexpr,
):
    """Store some sampled queries' log-sum-exp and attention output within each key block."""
    head = (tl.program_id(0) // (ROWS // TILE)).to(tl.int64)
    rows = tl.program_id(0) % (ROWS // TILE) * TILE + tl.arange(0, TILE)
    sample = head * SAMPLES + tl.where(rows < PROBES, rows * (SAMPLES // PROBES), rows - PROBES)
    own, tokens = tl.load(sampled_rows + sample), tl.load(sampled_tokens + sample)
    query = tl.where(
        (rows < PROBES)[:, None],
        tl.load(probes + (head * probe_rows + own)[:, None] * WIDTH + tl.arange(0, WIDTH)),
        sliced_rows(q, head, heads, tokens, q_strides, 0, DIM, WIDTH),
    )
    start, stop = own_blocks(blocks)
    for block in range(start, stop):
        peak, total = empty_softmax(TILE)
        sums, count = (
            tl.zeros([TILE, VALUE_WIDTH], tl.float32),
            tl.load(filled + head * blocks + block),
        )
        for part in range(KEY_PARTS):
            first = ((head * blocks + block) * KEY_PARTS + part) * KEY_TILE
            k = tl.load(tile_at(keys, first, KEY_TILE, WIDTH))
            v = tl.load(tile_at(values, first, KEY_TILE, VALUE_WIDTH))
            logits = scale * tl.dot(query, tl.trans(k), input_precision="ieee")
            is_seen = (part * KEY_TILE + tl.arange(0, KEY_TILE) < count)[None, :]
            logits = tl.where(is_seen, logits, -float("inf"))
            peak, total, sums = mean_step(logits, v, peak, total, sums)
        places = (head * ROWS + rows) * blocks + block
        tl.store(masses + places, peak + tl.log(total))
        targets = means + places[:, None] * VALUE_WIDTH + tl.arange(0, VALUE_WIDTH)
        tl.store(targets, sums / tl.maximum(total, 1.0)[:, None])


@triton.jit(do_not_specialize=[*SIZES, "block_rows", "tiles", "pairs"])
def sample_errors(
    q,
    q_strides,
    sampled_rows,
    sampled_tokens,
    probes,
    weights,
    masses,
    means,
    scores,
    histograms,
    k_means,
    v_means,
    slope,
    bounds,
    errors,
    norms,
    level_counts,
    scale,
    heads,
    probe_count,
    probe_rows,
    blocks,
    block_rows,
    tiles,
    pairs,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    STEP: tl.constexpr,
):
    """Store a sampled query's weighted squared error per trial density, and its squared output."""
    head, sample = (tl.program_id(0) // SAMPLES).to(tl.int64), tl.program_id(0) % SAMPLES
    probe, levels = sample // (SAMPLES // PROBES), tl.arange(0, LEVELS)
    counts = counts_from_each_bin(histograms, head * tiles, tiles, pairs)[None, :]
    least = tl.where(levels > 0, pairs * tl.exp2((levels - (LEVELS - 1)) / 2), 0.0)
    edges = tl.sum((counts >= least[:, None]).to(tl.int32), 1) - 1
    edges = tl.where(levels == LEVELS - 1, 0, edges)
    if sample == 0:
        is_edge = edges[:, None] == tl.arange(0, counts.shape[1])
        tl.store(level_counts + head * LEVELS + levels, tl.sum(tl.where(is_edge, counts, 0.0), 1))

    own, weight = tl.load(sampled_rows + tl.program_id(0)), tl.load(weights + tl.program_id(0))
    token = tl.load(sampled_tokens + tl.program_id(0) + tl.arange(0, 1))
    mean_query = probes + (head * probe_rows + own) * WIDTH
    step = sliced_rows(q, head, heads, token, q_strides, 0, DIM, WIDTH).to(tl.float32)
    step = scale * (step - tl.load(tile_at(mean_query, 0, 1, WIDTH)))

    exact_peak, exact_total = empty_softmax(LEVELS)
    tail_peak, tail_total = empty_softmax(LEVELS)
    probe_peak, probe_total = empty_softmax(LEVELS)
    exact = tl.zeros([LEVELS, VALUE_WIDTH], tl.float32)
    tail, missed = tl.zeros_like(exact), tl.zeros_like(exact)
    of_probe, of_query = (head * ROWS + probe) * blocks, (head * ROWS + PROBES + sample) * blocks
    for start in range(0, blocks, STEP):
        columns = start + tl.arange(0, STEP)
        inside, nothing = columns < blocks, -float("inf")
        score = tl.load(scores + (head * probe_count + own) * blocks + columns, inside, other=0.0)
        is_exact = bins_of(score)[None, :] >= edges[:, None]

        mass = tl.load(masses + of_query + columns, inside, other=nothing)[None, :]
        values = tl.load(tile_at(means, of_query + start, STEP, VALUE_WIDTH), inside[:, None], 0.0)
        exact_peak, exact_total, exact = mean_step(
            tl.where(is_exact, mass, nothing), values, exact_peak, exact_total, exact
        )
        mass = tl.load(masses + of_probe + columns, inside, other=nothing)
        values = tl.load(tile_at(means, of_probe + start, STEP, VALUE_WIDTH), inside[:, None], 0.0)
        centroids = tl.load(tile_at(v_means, head * block_rows + start, STEP, VALUE_WIDTH))
        probe_peak, probe_total, missed = mean_step(
            tl.where(is_exact, nothing, mass), values - centroids, probe_peak, probe_total, missed
        )
        mass += tl.sum(tl.load(tile_at(k_means, head * block_rows + start, STEP, WIDTH)) * step, 1)
        tail_peak, tail_total, tail = mean_step(
            tl.where(is_exact, nothing, mass), centroids, tail_peak, tail_total, tail
        )

    exact /= tl.maximum(exact_total, 1.0)[:, None]
    tail = (
        tail / tl.maximum(tail_total, 1.0)[:, None] + missed / tl.maximum(probe_total, 1.0)[:, None]
    )
    for channel in range(0, WIDTH, 16):  # in slices, to spare registers
        part = sliced_rows(q, head, heads, token, q_strides, channel, DIM, 16).to(tl.float32)
        part = scale * (part - tl.load(tile_at(mean_query + channel, 0, 1, 16)))
        rows = tl.load(tile_at(slope, head * WIDTH + channel, 16, VALUE_WIDTH))
        tail += tl.sum(tl.trans(part) * rows, 0)[None, :]
    odds = tl.exp(exact_peak - tail_peak) * exact_total / tl.maximum(tail_total, 1.0)
    share = tl.where(tail_total > 0, 1 / (1 + odds), 0.0)[:, None]
    bound = tl.load(tile_at(bounds, head, 1, VALUE_WIDTH))
    out = tl.minimum(tl.maximum((1 - share) * exact + share * tail, -bound), bound)
    truth = tl.sum(tl.where((levels == LEVELS - 1)[:, None], exact, 0.0), 0)
    out -= truth[None, :]
    norm = weight * tl.sum(truth * truth, 0)
    is_sound = norm < float("inf")  # a row that is NaN in exact attention has no say
    tl.store(norms + tl.program_id(0), tl.where(is_sound, norm, 0.0))
    targets = errors + tl.program_id(0) * LEVELS + levels
    tl.store(targets, tl.where(is_sound, weight * tl.sum(out * out, 1), 0.0))
