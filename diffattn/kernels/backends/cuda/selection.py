"""Launching the Triton programs that score block pairs and choose which get full attention."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from diffattn.kernels.backends.cuda import programs, tiling
from diffattn.kernels.backends.cuda.launching import launch, on_device, with_strides
from diffattn.kernels.backends.cuda.summaries import KeyBlocks
from diffattn.kernels.planning import density_budget
from diffattn.kernels.planning.plan import BlockedInputs, Sparsity
from diffattn.kernels.planning.selection import exact_block_count


class QueryBlocks(NamedTuple):
    """Holds statistics of a call's query blocks. Means and variances are padded to whole tiles."""

    means: Tensor
    variances: Tensor
    sizes: Tensor
    mass: Tensor  # of each mean query on each key block


@on_device
def best(scores: Tensor, count: int) -> Tensor:
    """Return a boolean mask of the `count` highest scores along the last axis."""
    scores, size = scores.contiguous(), scores.shape[-1]
    chosen = torch.empty_like(scores, dtype=torch.uint8)
    launch(programs.mark_best, scores.numel() // size)(
        scores, chosen, size, count, **tiling.for_selection(size)
    )
    return chosen.view(torch.bool)


def within_heads(
    queries: QueryBlocks, keys: KeyBlocks, sparsity: Sparsity
) -> tuple[Tensor, Tensor]:
    """Return a mask of the block pairs that get full attention, and the heads' equal densities."""
    scores, (count, blocks) = torch.empty_like(queries.mass), queries.mass.shape[2:]
    table_programs, sizes, options = _table(queries, keys, sparsity)
    launch(programs.rank_within_heads, table_programs)(
        queries.mass, queries.variances, keys.summaries.k_variances, scores, *sizes, **options
    )
    rows, columns = count - sparsity.text_blocks[0], blocks - sparsity.text_blocks[1]
    chosen = rows * exact_block_count(sparsity.density, columns)
    return _marked(programs.mark_for_count, scores, rows * columns, chosen)


def across_heads(
    inputs: BlockedInputs, queries: QueryBlocks, keys: KeyBlocks, sparsity: Sparsity
) -> tuple[Tensor, Tensor]:
    """Return a mask of the block pairs that get full attention, and each head's own density."""
    q, k, _, query_slots, key_slots, scale = inputs
    scores, (batch, heads, count, blocks) = torch.empty_like(queries.mass), queries.mass.shape
    k_means, k_variances, v_means, _, v_variances, _ = keys.summaries
    table_programs, sizes, options = _table(queries, keys, sparsity)
    histograms = query_slots.new_empty(
        batch * heads, table_programs // (batch * heads), density_budget.BINS
    )
    slots = (query_slots, key_slots, keys.slot_of_tokens, keys.filled)
    summaries = (queries.means, queries.variances, k_means, k_variances, v_means, v_variances)
    tokens = k.shape[2] if k.shape[2] == q.shape[2] else 0
    launch(programs.rank_across_heads, table_programs)(
        *with_strides(q, k),
        *slots,
        queries.mass,
        *summaries,
        scores,
        histograms,
        float(scale),
        heads,
        tokens,
        query_slots.shape[3],
        key_slots.shape[3],
        *sizes,
        DIM=q.shape[3],
        VALUE_WIDTH=v_means.shape[3],
        **options,
    )

    pairs = (count - sparsity.text_blocks[0]) * (blocks - sparsity.text_blocks[1])
    if sparsity.tolerance is not None:
        measured = _sampled_errors(inputs, queries, keys, scores, histograms, sparsity, pairs)
        return _marked(
            programs.mark_for_tolerance, scores, pairs, *measured, sparsity.tolerance, heads
        )
    density, tiles = sparsity.density, histograms.shape[1]
    # A copy is aligned, so that the layers do not need a variant of the program for each address.
    given = (density.clone(), 1.0) if isinstance(density, Tensor) else (None, float(density))
    return _marked(programs.mark_for_density, scores, pairs, histograms, *given, heads, tiles)


def _marked(program: Any, scores: Tensor, pairs: int, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Run a `mark_for_*` program. Return its mask of chosen block pairs and each head's density."""
    exact, densities = (
        torch.empty_like(scores, dtype=torch.uint8),
        scores.new_empty(scores.shape[:2]),
    )
    size = scores.shape[2:].numel()
    launch(program, densities.numel())(
        scores, exact, densities, *arguments, size, pairs, **tiling.for_selection(size)
    )
    return exact.view(torch.bool), densities


def _table(
    queries: QueryBlocks, keys: KeyBlocks, sparsity: Sparsity
) -> tuple[int, tuple[int, ...], dict[str, Any]]:
    """Return (program count, size arguments, options) to launch a `rank_*_heads` program."""
    (batch, heads, count, blocks), means = queries.mass.shape, queries.means
    v_means = keys.summaries.v_means
    tiles = tiling.for_tables(means.itemsize, max(means.shape[3], v_means.shape[3]))
    sizes = (count, means.shape[2], blocks, v_means.shape[2], *sparsity.text_blocks)
    options: dict[str, Any] = {
        "WIDTH": means.shape[3],
        "TILE": tiles.query_tile,
        "STEP": tiles.key_tile,
    }
    options |= {"PRECISION": tiling.precision(means.itemsize), **tiles.options}
    return batch * heads * triton.cdiv(count, tiles.query_tile), sizes, options


def _sampled_errors(
    inputs: BlockedInputs,
    queries: QueryBlocks,
    keys: KeyBlocks,
    scores: Tensor,
    histograms: Tensor,
    sparsity: Sparsity,
    pairs: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Measure the approximation's error on sampled queries at several trial densities.

    Return each sample's weighted squared error per density, its weighted squared output norm, and
    each head's number of exact block pairs per density.
    """
    q, (batch, heads, count, blocks) = inputs.q, scores.shape
    k_means, _, v_means, slope, _, bounds = keys.summaries
    widths = {"DIM": q.shape[3], "WIDTH": k_means.shape[3], "VALUE_WIDTH": v_means.shape[3]}
    tiles = tiling.for_samples(q.itemsize, max(widths.values()), inputs.keys.shape[3])
    rows = batch * heads * (density_budget.SAMPLED_BLOCKS + density_budget.SAMPLED_QUERIES)
    masses, means = scores.new_empty(rows, blocks), q.new_empty(rows, blocks, v_means.shape[3])
    norms, weights = (
        scores.new_empty(batch * heads, density_budget.SAMPLED_QUERIES) for _ in range(2)
    )
    drawn = [torch.empty_like(weights, dtype=torch.int32) for _ in range(2)]
    blocks_of_queries = (inputs.queries, queries.sizes, queries.means, queries.variances)
    lengths = (count, queries.means.shape[2])
    launch(programs.draw_samples, weights.numel())(
        *with_strides(q),
        *blocks_of_queries,
        *drawn,
        weights,
        heads,
        inputs.queries.shape[3],
        sparsity.text_blocks[0],
        *lengths,
        DIM=q.shape[3],
        WIDTH=k_means.shape[3],
    )
    sampled = (*with_strides(q), *drawn, queries.means)
    sizes = (float(inputs.scale), heads, *lengths, blocks)
    own = rows // tiles.query_tile
    launch(programs.sample_blocks, own, tiling.chunks(own, blocks))(
        *sampled,
        *keys.packed,
        masses,
        means,
        *sizes,
        **widths,
        TILE=tiles.query_tile,
        KEY_TILE=tiles.key_tile,
        KEY_PARTS=inputs.keys.shape[3] // tiles.key_tile,
        **tiles.options,
    )
    errors = scores.new_empty(*norms.shape, density_budget.LEVELS)
    level_counts = scores.new_empty(batch * heads, density_budget.LEVELS)
    tables = (weights, masses, means, scores, histograms, k_means, v_means, slope, bounds)
    launch(programs.sample_errors, norms.numel())(
        *sampled,
        *tables,
        errors,
        norms,
        level_counts,
        *sizes,
        k_means.shape[2],
        histograms.shape[1],
        pairs,
        **widths,
        STEP=16 if q.itemsize == 4 else 32,
        num_stages=1,
    )
    return errors, norms, level_counts
