"""Planning the grouped variant in a few launches, on keys that are packed only once."""

import torch
import triton
from torch import Tensor

from diffattn.kernels.backends.cuda import programs, tiling
from diffattn.kernels.backends.cuda.launching import (
    in_tiles,
    launch,
    on_device,
    padded,
    rounded_up,
    tiled,
)
from diffattn.kernels.backends.cuda.summaries import per_block, summarise, summarise_keys
from diffattn.kernels.planning.plan import Blocked, Plan, Tail


@on_device
def plan_grouped(inputs: Blocked, text_blocks: tuple[int, int], budget: int, refine: bool) -> Plan:
    """`budget` counts each head's exact pairs, those of the text included."""
    q, k, v, queries, keys, scale = inputs
    tiles = tiling.for_attention(q, max(q.shape[3], v.shape[3]), queries.shape[3])
    queries, keys = in_tiles(queries, tiles.query_tile), in_tiles(keys, tiles.key_tile)
    heads, count, blocks = q.shape[0] * q.shape[1], queries.shape[2], keys.shape[2]
    probe_rows, block_rows = (rounded_up(n, tiling.LARGEST_TILE) for n in (count, blocks))

    probes, q_variances = per_block(q, probe_rows, q.dtype), per_block(q, probe_rows)
    summarise(q, queries, means=probes, variances=q_variances)
    tilt = probes[:, :, text_blocks[0] : count].mean(2, dtype=torch.float32) if refine else None
    packed, (k_means, k_variances, v_means, slope) = summarise_keys(
        k, v, keys, block_rows, tilt, text_blocks[1], scale
    )
    packed_k, packed_v, filled = packed
    mass = _probe_blocks(probes, count, packed_k, filled, scale)

    lengths, widths = (count, probe_rows, blocks), (probes.shape[3], v_means.shape[3])
    table = tiling.for_tables(q.itemsize, max(widths))
    table_programs = heads * triton.cdiv(count, table.query_tile)
    scores = torch.empty_like(mass)
    launch(programs.rank, table_programs)(
        mass,
        q_variances,
        k_variances,
        scores,
        *lengths,
        block_rows,
        *text_blocks,
        WIDTH=widths[0],
        TILE=table.query_tile,
        STEP=table.key_tile,
        PRECISION=tiling.precision(q.itemsize),
        **table.options,
    )
    exact = best(scores.flatten(2), budget).view(mass.shape)
    del scores  # tables of block pairs are large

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
    fitted = Tail(k_means, v_means, mass, slope, offsets=terms.flatten(0, 1))
    return Plan(queries, keys, exact, fitted, packed=packed)


@on_device
def best(scores: Tensor, count: int) -> Tensor:
    scores, size = scores.contiguous(), scores.shape[-1]
    chosen = torch.empty_like(scores, dtype=torch.uint8)
    launch(programs.mark_best, scores.numel() // size)(
        scores, chosen, size, count, **tiling.for_selection(size)
    )
    return chosen.view(torch.bool)


def probe_mass(probes: Tensor, k: Tensor, blocks: Tensor) -> Tensor:
    return _probe(probes, k, blocks, peaks=False)


def probe_peak(probes: Tensor, k: Tensor, blocks: Tensor) -> Tensor:
    return _probe(probes, k, blocks, peaks=True)


@on_device
def _probe(probes: Tensor, k: Tensor, blocks: Tensor, peaks: bool) -> Tensor:
    slots = in_tiles(blocks, tiling.SMALLEST_TILE)
    filled = slots.new_empty(slots.shape[:3])
    packed, count = summarise(k, slots, True, filled), probes.shape[2]
    probes = padded(probes.to(k.dtype), rounded_up(count, tiling.LARGEST_TILE), packed.shape[4])
    return _probe_blocks(probes, count, packed, filled, 1.0, peaks)


def _probe_blocks(
    probes: Tensor, count: int, packed: Tensor, filled: Tensor, scale: float, peaks: bool = False
) -> Tensor:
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
