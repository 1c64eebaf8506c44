"""Counting the pairs of blocks that each head computes exactly, for a mean density or a tolerance.

Scores are counted in a histogram and never sorted, which a GPU can do in few launches.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.kernels.planning.blocks import gather, table_rows
from diffattn.kernels.planning.plan import (
    EMPTY,
    BlockedInputs,
    PlanningBackend,
    SampledQueries,
    Summaries,
)
from diffattn.kernels.planning.token_grouping import jitter

BINS, LOWEST_SCORE, BINS_PER_UNIT = 256, -96.0, 2.0  # the last bin is for infinite scores
LEVELS = 16  # densities at which errors are measured: the least, and from 1/128 to 1 in steps of √2
SAMPLED_BLOCKS, SAMPLED_QUERIES = 32, 64  # in each head
# A query is sampled in proportion to its squared distance from its block's mean, since the
# outliers hold most of the error, plus this share of the mean distance.
EVEN_SHARE = 0.5
MARGIN = 2.0  # standard errors, since a few rows hold most of the error and a sample may miss them
# The prices of density, in shares of the allowed squared error, that a search tries: 2^(n/4 − 20).
PRICES, PRICES_PER_OCTAVE, LOWEST_PRICE = 128, 4.0, -20.0
NEARLY_DENSE = 0.9  # above this density a head gains nothing from approximating


def for_density(scores: Tensor, density: float | Tensor) -> Tensor:
    """Return how many of each head's block pairs score in the top `density` of all heads.

    The result is (batch, heads). A tensor gives each row of the batch its own density.
    """
    counts = _counts_from_each_bin(scores)
    budget = density * scores.new_full(scores.shape[:1], scores.shape[1:].numel())
    return _at_limit(counts.sum(1), counts, budget)


def for_tolerance(
    inputs: BlockedInputs,
    probes: Tensor,
    q_variances: Tensor,
    summaries: Summaries,
    scores: Tensor,
    tolerance: float,
    backend: PlanningBackend,
) -> Tensor:
    """Return how many block pairs each head must compute exactly to meet `tolerance`.

    The result is (batch, heads). Sampled queries give each head's error at several densities. Each
    head takes the density that minimises error + λ × density, for the largest λ at which the
    relative error over all heads is within `tolerance`. `probes` holds each query block's scaled
    mean. `inputs` has all key blocks, while `summaries` and `scores` omit the leading text blocks.
    """
    counts, pairs = _counts_from_each_bin(scores), scores.shape[2:].numel()
    numbers = torch.arange(LEVELS, device=scores.device)
    least = pairs * torch.exp2((numbers - (LEVELS - 1)) / 2) * (numbers > 0)
    edges = (counts[:, :, None] >= least[:, None]).sum(-1) - 1
    edges[..., -1] = 0
    counts = counts.gather(-1, edges)
    level_of_bins = (edges[..., None] > torch.arange(BINS, device=scores.device)).sum(2)

    rows, queries, weights = _sample(inputs, q_variances)
    levels = _bins(scores.take_along_dim(rows[..., None], 2))
    levels = level_of_bins.gather(-1, levels.flatten(2)).view(levels.shape)
    text = inputs.keys.shape[2] - scores.shape[3]
    levels = F.pad(levels, (text, 0))
    k_means, v_means = (F.pad(x, (0, 0, text, 0)) for x in (summaries.k_means, summaries.v_means))
    summaries = summaries._replace(k_means=k_means, v_means=v_means)
    queries = backend.as_multiplied(inputs.scale * queries, inputs.k)
    sampled = SampledQueries(probes.take_along_dim(rows[..., None], 2), queries, levels)
    errors, norms = backend.sampled_errors(
        sampled, inputs.k, inputs.v, inputs.keys, summaries, LEVELS
    )

    # A row that is NaN in exact attention has no say.
    errors = (errors * weights[..., None]).where(norms.isfinite()[..., None], 0)
    errors = errors.sum(2) + MARGIN * errors.square().sum(2).sqrt()
    allowed = tolerance**2 * (norms * weights).nan_to_num(0, 0).sum((1, 2), keepdim=True)
    errors = (errors / allowed.clamp(min=1e-30)).nan_to_num(1e30).clamp(max=1e30)
    errors[..., -1] = 0
    numbers = torch.arange(PRICES, device=scores.device)
    prices = torch.exp2((PRICES - 1 - numbers) / PRICES_PER_OCTAVE + LOWEST_PRICE)
    prices = prices * (numbers < PRICES - 1)  # at the last, only exact attention will do
    chosen = (errors[:, :, None] + prices[:, None] * counts[:, :, None] / pairs).argmin(-1)
    totals = errors.gather(-1, chosen).sum(1)
    counts = _at_limit(totals, counts.gather(-1, chosen), torch.ones_like(totals[:, 0]))
    return counts.masked_fill(counts > NEARLY_DENSE * pairs, pairs)


def _bins(scores: Tensor) -> Tensor:
    bins = (scores - LOWEST_SCORE).mul_(BINS_PER_UNIT).clamp_(0, BINS - 2).long()
    return bins.masked_fill_(scores.isposinf(), BINS - 1)


def _counts_from_each_bin(scores: Tensor) -> Tensor:
    """Count each head's scores in or above each bin: (batch, heads, BINS)."""
    counts = scores.new_zeros(*scores.shape[:2], BINS, dtype=torch.int64)
    for rows in table_rows(scores):
        bins = _bins(scores[:, :, rows]).flatten(2)
        counts.scatter_add_(2, bins, bins.new_ones(()).expand_as(bins))
    return counts.flip(2).cumsum(2).flip(2).float()


def _at_limit(totals: Tensor, counts: Tensor, limit: Tensor) -> Tensor:
    """Return each head's count at the point where the decreasing `totals` fall to `limit`.

    `counts` is (batch, heads, n) and `totals` (batch, n). It interpolates linearly, then rounds.
    """
    over = (totals > limit[:, None]).sum(-1, keepdim=True)
    sides = torch.cat([over - 1, over], dim=-1).clamp(0, totals.shape[1] - 1)
    above, below = totals.gather(-1, sides).split(1, -1)
    share = ((above - limit[:, None]) / (above - below).clamp(min=1e-30)).clamp(0, 1)
    before, after = counts.take_along_dim(sides[:, None], -1).unbind(-1)
    return (before + share * (after - before) + 0.5).int()


def _sample(inputs: BlockedInputs, q_variances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sample query blocks and then queries in them, favouring those far from their block's mean.

    Returns the blocks' numbers, the queries, and weights that undo the uneven odds.
    """
    sizes = (inputs.queries != EMPTY).sum(-1)
    distances = sizes * q_variances.sum(-1)
    usual = (distances.sum(-1, keepdim=True) / sizes.sum(-1, keepdim=True)).clamp(min=1e-30)
    numbers = torch.arange(SAMPLED_QUERIES, device=sizes.device)
    steps = (numbers[:SAMPLED_BLOCKS] + 0.5) / SAMPLED_BLOCKS
    rows = _drawn(distances / usual + EVEN_SHARE * sizes, steps)

    slots = inputs.queries.take_along_dim(rows[..., None], 2)
    gaps, is_filled = gather(inputs.q, slots).float().nan_to_num_(0, 0, 0), slots != EMPTY
    gaps -= gaps.sum(3, keepdim=True) / is_filled.sum(-1)[..., None, None]
    odds = (gaps.square_().sum(-1) / usual[..., None] + EVEN_SHARE) * is_filled
    steps = (numbers * jitter(SAMPLED_QUERIES) % SAMPLED_QUERIES + 0.5) / SAMPLED_QUERIES
    places = _drawn(odds, steps.view(SAMPLED_BLOCKS, -1))
    queries = gather(inputs.q, slots.gather(-1, places)).flatten(2, 3).float()
    return rows, queries, 1 / odds.gather(-1, places).flatten(2)


def _drawn(odds: Tensor, steps: Tensor) -> Tensor:
    """Return one index into `odds` for each number between 0 and 1 in `steps`.

    It is the first index at which the running sum of `odds` reaches that fraction of their total.
    """
    sums = odds.cumsum(-1)
    return (sums[..., None, :] < steps[..., None] * sums[..., -1:, None]).sum(-1)
