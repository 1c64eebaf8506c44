"""Launching the Triton programs that plan the grouped variants of piecewise attention."""

import torch
import triton
from torch import Tensor

from diffattn.kernels.backends.cuda import programs, selection, tiling
from diffattn.kernels.backends.cuda.launching import (
    in_tiles,
    launch,
    on_device,
    padded,
    rounded_up,
    tiled,
)
from diffattn.kernels.backends.cuda.summaries import per_block, summarise, summarise_keys
from diffattn.kernels.planning.plan import BlockedInputs, Plan, Sparsity, Tail


@on_device
def plan_grouped(inputs: BlockedInputs, sparsity: Sparsity) -> Plan:
    """Return a Plan of the block pairs that get full attention, and of stand-ins for the rest."""
    q, k, v, queries, keys, scale = inputs
    tiles = tiling.for_attention(q, max(q.shape[3], v.shape[3]), queries.shape[3])
    queries, keys = in_tiles(queries, tiles.query_tile), in_tiles(keys, tiles.key_tile)
    heads, count, blocks = q.shape[0] * q.shape[1], queries.shape[2], keys.shape[2]
    probe_rows, block_rows = (rounded_up(n, tiling.LARGEST_TILE) for n in (count, blocks))

    probes, q_variances = per_block(q, probe_rows, q.dtype), per_block(q, probe_rows)
    sizes, (text_rows, text_blocks) = queries.new_empty(queries.shape[:3]), sparsity.text_blocks
    summarise(q, queries, False, sizes, probes, q_variances)
    is_refined = sparsity.variant != "grouped"
    tilt = probes[:, :, text_rows:count].mean(2, dtype=torch.float32) if is_refined else None
    key_blocks = summarise_keys(k, v, keys, block_rows, tilt, text_blocks, scale)
    packed_k, packed_v, filled = key_blocks.packed
    k_means, _, v_means, slope, _, bounds = key_blocks.summaries
    mass = _probe_blocks(probes, count, packed_k, filled, scale)
    query_blocks = selection.QueryBlocks(probes, q_variances, sizes, mass)
    if sparsity.variant == "adaptive":
        inputs = inputs._replace(queries=queries, keys=keys)
        exact, densities = selection.across_heads(inputs, query_blocks, key_blocks, sparsity)
    else:
        exact, densities = selection.within_heads(query_blocks, key_blocks, sparsity)

    lengths, widths = (count, probe_rows, blocks), (probes.shape[3], v_means.shape[3])
    table = tiling.for_tables(q.itemsize, max(widths))
    table_programs = heads * triton.cdiv(count, table.query_tile)
    tail = tiling.for_probes(q, max(widths), keys.shape[3])
    tail_programs = heads * triton.cdiv(count, tail.query_tile)
    chunks = tiling.chunks(tail_programs, blocks)
    totals = mass.new_empty(heads, probe_rows)
    terms = mass.new_empty(1 + chunks, *mass.shape[:3], widths[1])
    bitmap = exact.view(torch.uint8)
    tensors = (mass, bitmap, probes, k_means, v_means, slope, totals, terms)
    launch(programs.weigh_tail, table_programs)(
        *tensors,
        float(scale),
        *lengths,
        block_rows,
        WIDTH=widths[0],
        VALUE_WIDTH=widths[1],
        TILE=table.query_tile,
        STEP=table.key_tile,
        **table.options,
    )
    launch(programs.probe_tail, tail_programs, chunks)(
        probes,
        tiled(packed_k, tail.key_tile),
        tiled(packed_v, tail.key_tile),
        bitmap,
        totals,
        terms,
        float(scale),
        *lengths,
        WIDTH=widths[0],
        VALUE_WIDTH=widths[1],
        TILE=tail.query_tile,
        KEY_TILE=tail.key_tile,
        KEY_PARTS=keys.shape[3] // tail.key_tile,
        **tail.options,
    )
    fitted = Tail(k_means, v_means, mass, slope, terms.flatten(0, 1), bounds)
    return Plan(queries, keys, exact, fitted, packed=key_blocks.packed, densities=densities)


@on_device
def probe_peak(probes: Tensor, k: Tensor, blocks: Tensor) -> Tensor:
    """Return the top logit of each query in `probes` per key block: (batch, heads, n, blocks)."""
    slots = in_tiles(blocks, tiling.SMALLEST_TILE)
    filled = slots.new_empty(slots.shape[:3])
    packed, count = summarise(k, slots, True, filled), probes.shape[2]
    probes = padded(probes.to(k.dtype), rounded_up(count, tiling.LARGEST_TILE), packed.shape[4])
    return _probe_blocks(probes, count, packed, filled, 1.0, peaks=True)


def _probe_blocks(
    probes: Tensor, count: int, packed: Tensor, filled: Tensor, scale: float, peaks: bool = False
) -> Tensor:
    """Return each query's log-sum-exp in each key block, or with `peaks` its largest logit."""
    batch, heads, blocks, size, width = packed.shape
    tiles = tiling.for_probes(packed, width, size)
    table = probes.new_empty(batch, heads, count, blocks, dtype=torch.float32)
    own = batch * heads * triton.cdiv(count, tiles.query_tile)
    launch(programs.probe_blocks, own, tiling.chunks(own, blocks))(
        probes,
        tiled(packed, tiles.key_tile),
        filled,
        table,
        float(scale),
        count,
        probes.shape[2],
        blocks,
        WIDTH=width,
        TILE=tiles.query_tile,
        KEY_TILE=tiles.key_tile,
        KEY_PARTS=size // tiles.key_tile,
        PEAKS=peaks,
        **tiles.options,
    )
    return table
