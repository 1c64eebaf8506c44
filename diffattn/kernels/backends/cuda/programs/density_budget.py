"""The Triton programs that choose how many and which block pairs get full attention in each head.

They follow `planning.density_budget`. `histograms` (heads, tiles, BINS) counts the pairs' scores.
Its lowest bin also counts padding, and is never read.
"""

import triton
import triton.language as tl

from diffattn.kernels.backends.cuda.programs.top_k import mark_highest
from diffattn.kernels.planning import density_budget

BINS, LEVELS = tl.constexpr(density_budget.BINS), tl.constexpr(density_budget.LEVELS)
LOWEST_SCORE, BINS_PER_UNIT = (
    tl.constexpr(density_budget.LOWEST_SCORE),
    tl.constexpr(density_budget.BINS_PER_UNIT),
)
SAMPLES, MARGIN = tl.constexpr(density_budget.SAMPLED_QUERIES), tl.constexpr(density_budget.MARGIN)
PRICES, LOWEST_PRICE = (
    tl.constexpr(density_budget.PRICES),
    tl.constexpr(density_budget.LOWEST_PRICE),
)
PRICES_PER_OCTAVE = tl.constexpr(density_budget.PRICES_PER_OCTAVE)
NEARLY_DENSE = tl.constexpr(density_budget.NEARLY_DENSE)


@triton.jit
def bins_of(scores):
    bins = tl.minimum(tl.maximum((scores - LOWEST_SCORE) * BINS_PER_UNIT, 0.0), BINS - 2.0)
    return tl.where(scores == float("inf"), BINS - 1, bins.to(tl.int32))


@triton.jit
def counts_from_each_bin(histograms, first, count, pairs):
    """Count the scores in or above each bin, over `count` histograms with `pairs` scores in all."""
    bins, sums = tl.arange(0, BINS), tl.zeros([BINS], tl.int32)
    for start in range(0, count, 16):
        rows = start + tl.arange(0, 16)[:, None]
        sums += tl.sum(tl.load(histograms + (first + rows) * BINS + bins, rows < count, other=0), 0)
    return tl.where(bins == 0, pairs, tl.cumsum(sums, 0, reverse=True)).to(tl.float32)


@triton.jit
def _at_limit(totals, counts, limit):
    """Return the count at which the decreasing `totals` fall to `limit`, as an integer.

    `counts[i]` belongs to `totals[i]`, and the result is interpolated linearly between entries.
    """
    places, over = tl.arange(0, totals.shape[0]), tl.sum((totals > limit).to(tl.int32), 0)
    is_before = places == tl.maximum(over - 1, 0)
    is_after = places == tl.minimum(over, totals.shape[0] - 1)
    above, below = tl.sum(tl.where(is_before, totals, 0.0)), tl.sum(tl.where(is_after, totals, 0.0))
    share = tl.minimum(tl.maximum((above - limit) / tl.maximum(above - below, 1e-30), 0.0), 1.0)
    before = tl.sum(tl.where(is_before, counts, 0.0))
    return (before + share * (tl.sum(tl.where(is_after, counts, 0.0)) - before) + 0.5).to(tl.int32)


@triton.jit
def _mark(scores, chosen, found_densities, size, pairs, count, STEP: tl.constexpr):
    """Set `chosen` to 1 for one head's best block pairs, and store the head's density.

    Of its `size` pairs, `pairs` involve no text, and the `count` best of those are chosen. The
    pairs with text are always chosen.
    """
    head = tl.program_id(0).to(tl.int64)
    tl.store(found_densities + head, count / pairs)
    mark_highest(scores + head * size, chosen + head * size, size, count + size - pairs, STEP)


@triton.jit(do_not_specialize=["count", "size", "pairs"])
def mark_for_count(scores, chosen, found_densities, count, size, pairs, STEP: tl.constexpr):
    """Set `chosen` to 1 for the `count` top-scoring block pairs of a head; store its density."""
    _mark(scores, chosen, found_densities, size, pairs, count, STEP)


@triton.jit(do_not_specialize=["heads", "tiles", "size", "pairs"])
def mark_for_density(
    scores,
    chosen,
    found_densities,
    histograms,
    densities,
    density,
    heads,
    tiles,
    size,
    pairs,
    STEP: tl.constexpr,
):
    """Set `chosen` to 1 for a head's block pairs that score in the top `density` of all heads."""
    row = tl.program_id(0) // heads
    if densities is not None:
        density = tl.load(densities + row)
    totals = counts_from_each_bin(histograms, row * heads * tiles, heads * tiles, heads * pairs)
    counts = counts_from_each_bin(histograms, tl.program_id(0) * tiles, tiles, pairs)
    count = _at_limit(totals, counts, density * (heads * pairs))
    _mark(scores, chosen, found_densities, size, pairs, count, STEP)


@triton.jit(do_not_specialize=["heads", "size", "pairs"])
def mark_for_tolerance(
    scores,
    chosen,
    found_densities,
    errors,
    norms,
    level_counts,
    tolerance,
    heads,
    size,
    pairs,
    STEP: tl.constexpr,
):
    """Set `chosen` to 1 for one head's best block pairs, as many as `tolerance` requires.

    `tolerance` bounds the relative error over all heads, as in `density_budget.for_tolerance`. The
    head's resulting density goes to `found_densities`.
    """
    first, samples = tl.program_id(0) // heads * heads, tl.arange(0, SAMPLES)
    allowed = 0.0
    for head in range(first, first + heads):
        allowed += tolerance * tolerance * tl.sum(tl.load(norms + head * SAMPLES + samples), 0)
    numbers, levels = tl.arange(0, PRICES), tl.arange(0, LEVELS)
    prices = tl.exp2((-numbers + PRICES - 1) / PRICES_PER_OCTAVE + LOWEST_PRICE)
    prices = tl.where(numbers < PRICES - 1, prices, 0.0)
    totals, counts = tl.zeros([PRICES], tl.float32), tl.zeros([PRICES], tl.float32)
    for head in range(first, first + heads):
        rows = tl.load(errors + (samples + head * SAMPLES)[:, None] * LEVELS + levels)
        rows /= tl.maximum(allowed, 1e-30)
        error = tl.sum(rows, 0) + tl.sqrt(tl.sum(rows * rows, 0)) * MARGIN
        error = tl.where(levels == LEVELS - 1, 0.0, tl.where(error < 1e30, error, 1e30))[None, :]
        own_counts = tl.load(level_counts + head * LEVELS + levels)[None, :]
        is_chosen = tl.argmin(error + prices[:, None] * own_counts / pairs, 1)[:, None] == levels
        totals += tl.sum(tl.where(is_chosen, error, 0.0), 1)
        counts += tl.sum(tl.where(is_chosen & (head == tl.program_id(0)), own_counts, 0.0), 1)
    count = _at_limit(totals, counts, 1.0)
    count = tl.where(count > pairs * NEARLY_DENSE, pairs, count)
    _mark(scores, chosen, found_densities, size, pairs, count, STEP)
