"""Launching the Triton programs that group queries and keys into blocks, both sides at once."""

import functools
import itertools
import math
from typing import Any

import torch
import triton
from torch import Tensor

from diffattn.kernels.backends.comparing import compared_with
from diffattn.kernels.backends.cuda import programs, tiling
from diffattn.kernels.backends.cuda.launching import launch, on_device, with_strides
from diffattn.kernels.planning import token_grouping
from diffattn.kernels.planning.blocks import TokenOrder, both_into_blocks


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _rounds(
    counts: tuple[int, int], block_size: tuple[int, int], device: torch.device
) -> list[tuple[Tensor, int]]:
    """Return a (table, largest group size) pair for each round of halving queries and keys.

    The table has one row per group of tokens: its start, its size, the size of its first half (0 if
    it stays whole), and 0 for queries or 1 for keys.
    """
    halvings = [
        list(token_grouping.halvings(*side)) for side in zip(counts, block_size, strict=True)
    ]
    rounds = []
    for sides in itertools.zip_longest(*halvings):
        tables = []
        for side, (count, size, halving) in enumerate(zip(counts, block_size, sides, strict=True)):
            if halving is None:  # it is finished, and its blocks are carried along
                sizes = (count - torch.arange(0, count, size)).clamp(max=size)
                halving = (sizes, torch.zeros_like(sizes))
            starts = side * counts[0] + halving[0].cumsum(0) - halving[0]
            tables.append(torch.stack([starts, *halving, torch.full_like(starts, side)], dim=1))
        parts = torch.cat(tables)
        rounds.append((parts.to(device, torch.int32), int(parts[:, 1].max())))
    return rounds


def _sampling(samples: int) -> dict[str, int]:
    return {"SAMPLES": samples, "JITTER": token_grouping.jitter(samples)}


@on_device
def by_content(
    q: Tensor,
    k: Tensor,
    queries: Tensor,
    keys: Tensor,
    block_size: tuple[int, int],
    scale: float,
    measure: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `queries` and `keys` (token indices) permuted so that similar ones share a block."""
    (batch, heads, _, dim), counts = q.shape, (queries.shape[2], keys.shape[2])
    order = given = torch.cat([queries, keys], dim=2)
    heights = torch.empty_like(order, dtype=torch.float32)
    inputs, width = with_strides(q, k), tiling.width(dim)
    channels, precision = {"DIM": dim, "WIDTH": width}, tiling.precision(q.itemsize)

    shares = None if measure else _local_shares(q, k, given, counts, block_size[1], scale)
    metrics = heights.new_empty(batch * heads, 2, width, width)
    launch(programs.metrics, batch * heads, 2, width // 16)(
        *inputs,
        order,
        metrics,
        heads,
        *counts,
        **channels,
        **_sampling(token_grouping.METRIC_SAMPLES),
        PRECISION=precision,
    )

    pieces = tiling.for_projection(width)
    for parts, longest in _rounds(counts, block_size, q.device):
        count, sizes = batch * heads * len(parts), (sum(counts), len(parts))
        launch(programs.project, count, triton.cdiv(longest, pieces.query_tile))(
            *inputs,
            metrics,
            shares,
            order,
            parts,
            heights,
            token_grouping.LOCAL_MASS,
            heads,
            *sizes,
            **channels,
            **_sampling(token_grouping.AXIS_SAMPLES),
            SHARES=token_grouping.LOCALITY_SAMPLES,
            ITERATIONS=token_grouping.POWER_ITERATIONS,
            PIECE=pieces.query_tile,
            TILE=pieces.key_tile,
            PRECISION=precision,
            **pieces.options,
        )
        spare = torch.empty_like(order)
        launch(programs.split, count)(
            heights,
            shares,
            order,
            spare,
            parts,
            token_grouping.LOCAL_MASS,
            *sizes,
            SHARES=token_grouping.LOCALITY_SAMPLES,
            **tiling.for_selection(longest),
        )
        order = spare
    if measure:
        return _better(q, k, given, order, counts, block_size, scale)
    return order[..., : counts[0]].clone(), order[..., counts[0] :].clone()


def _local_shares(
    q: Tensor, k: Tensor, order: Tensor, counts: tuple[int, int], size: int, scale: float
) -> Tensor:
    """Return the share of each sampled query's attention on the key tiles that it attends most."""
    (batch, heads, _, dim), tiles = q.shape, triton.cdiv(counts[1], size)
    mass = q.new_empty(batch * heads * token_grouping.LOCALITY_SAMPLES, tiles, dtype=torch.float32)
    launch(programs.probe_tiles, batch * heads * tiles)(
        *with_strides(q, k),
        order,
        mass,
        float(scale),
        heads,
        *counts,
        tiles,
        size,
        token_grouping.tile_stride(size),
        DIM=dim,
        WIDTH=tiling.width(dim),
        **_sampling(token_grouping.LOCALITY_SAMPLES),
        KEYS=32,
    )
    shares = mass.new_empty(len(mass))
    launch(programs.share_of_best, len(mass))(
        mass,
        shares,
        tiles,
        math.ceil(token_grouping.LOCAL_TILES * tiles),
        **tiling.for_selection(tiles),
    )
    return shares


def _better(
    q: Tensor,
    k: Tensor,
    given: Tensor,
    grouped: Tensor,
    counts: tuple[int, int],
    block_size: tuple[int, int],
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Return per head the `given` or `grouped` token order, whichever approximates better."""
    (batch, heads, _, dim), blocks = q.shape, triton.cdiv(counts[1], block_size[1])
    channels = {"DIM": dim, "WIDTH": tiling.width(dim), "TILE": 16 if q.itemsize == 4 else 32}
    samples = batch * heads * 2 * token_grouping.COMPARED_SAMPLES
    places = token_grouping.cached_positions(
        token_grouping.COMPARED_SAMPLES, counts[0], q.device, fine=True
    )
    rows, orders = q.new_empty(2 * samples, channels["WIDTH"]), (given, grouped)
    launch(programs.sample_probes, samples)(
        *with_strides(q),
        *orders,
        places,
        rows,
        heads,
        *counts,
        block_size[0],
        **channels,
        STEP=2048,
    )
    tables = q.new_empty(samples, 3, blocks, dtype=torch.float32)
    sizes = (heads, *counts, block_size[1], blocks)
    launch(programs.compare_blocks, batch * heads * 2 * blocks)(
        *with_strides(k), *orders, rows, tables, float(scale), *sizes, **channels
    )
    misplaced, exact = (
        tables.new_empty(samples),
        math.ceil(token_grouping.COMPARED_DENSITY * blocks),
    )
    launch(programs.misplaced_share, samples)(
        tables, misplaced, blocks, exact, **tiling.for_selection(blocks)
    )
    queries, keys = (given.new_empty(batch, heads, count) for count in counts)
    launch(programs.keep_better, batch * heads, triton.cdiv(sum(counts), 2048))(
        *orders, misplaced, queries, keys, *counts, STEP=2048
    )
    return queries, keys


@compared_with(both_into_blocks)
def into_blocks(
    queries: TokenOrder, keys: TokenOrder, key_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    slots = queries.empty_blocks(), keys.empty_blocks()
    sides: list[Any] = []
    for (exact, rest, size), own in zip((queries, keys), slots, strict=True):
        lengths = (exact.shape[2], rest.shape[2], *rest.stride()[:2], own.shape[2], size)
        sides += [exact, rest, own, *lengths]
    mask = None if key_mask is None else key_mask.view(torch.uint8)
    fill = launch(programs.fill_blocks, sum(own.shape[:3].numel() for own in slots))
    on_device(fill)(*sides, *with_strides(mask), slots[0].shape[1], STEP=128)
    return slots
