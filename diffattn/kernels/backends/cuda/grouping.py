"""Forming blocks: queries and keys share every launch, of which a round of halving takes two."""

import functools
import itertools
import math
from typing import Any

import torch
import triton
from torch import Tensor

from diffattn.kernels.backends.cuda import programs, tiling
from diffattn.kernels.backends.cuda.launching import launch, on_device, with_strides
from diffattn.kernels.planning import grouping
from diffattn.kernels.planning.blocks import Order


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _rounds(
    counts: tuple[int, int], block_size: tuple[int, int], device: torch.device
) -> list[tuple[Tensor, int]]:
    """For each round, the table of parts that the programs read, and the largest part's size."""
    halvings = [list(grouping.halvings(*side)) for side in zip(counts, block_size, strict=True)]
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
    return {"SAMPLES": samples, "JITTER": grouping.jitter(samples)}


@on_device
def by_content(
    q: Tensor, k: Tensor, queries: Tensor, keys: Tensor, block_size: tuple[int, int], scale: float
) -> tuple[Tensor, Tensor]:
    """As `grouping.by_content`."""
    (batch, heads, _, dim), counts = q.shape, (queries.shape[2], keys.shape[2])
    order = torch.cat([queries, keys], dim=2)
    spare, heights = torch.empty_like(order), torch.empty_like(order, dtype=torch.float32)
    inputs, width = with_strides(q, k), tiling.width(dim)
    channels, precision = {"DIM": dim, "WIDTH": width}, tiling.precision(q.itemsize)

    tiles, stride = triton.cdiv(counts[1], block_size[1]), grouping.tile_stride(block_size[1])
    mass = heights.new_empty(batch * heads * grouping.LOCALITY_SAMPLES, tiles)
    launch(programs.probe_tiles, batch * heads * tiles)(
        *inputs,
        order,
        mass,
        float(scale),
        heads,
        *counts,
        tiles,
        block_size[1],
        stride,
        **channels,
        **_sampling(grouping.LOCALITY_SAMPLES),
        KEYS=32,
    )
    shares = mass.new_empty(len(mass))
    launch(programs.share_of_best, len(mass))(
        mass, shares, tiles, math.ceil(grouping.LOCAL_TILES * tiles), **tiling.for_selection(tiles)
    )
    metrics = mass.new_empty(batch * heads, 2, width, width)
    launch(programs.metrics, batch * heads, 2, width // 16)(
        *inputs,
        order,
        metrics,
        heads,
        *counts,
        **channels,
        **_sampling(grouping.METRIC_SAMPLES),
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
            grouping.LOCAL_MASS,
            heads,
            *sizes,
            **channels,
            **_sampling(grouping.AXIS_SAMPLES),
            SHARES=grouping.LOCALITY_SAMPLES,
            ITERATIONS=grouping.POWER_ITERATIONS,
            PIECE=pieces.query_tile,
            TILE=pieces.key_tile,
            PRECISION=precision,
            **pieces.options,
        )
        launch(programs.split, count)(
            heights,
            shares,
            order,
            spare,
            parts,
            grouping.LOCAL_MASS,
            *sizes,
            SHARES=grouping.LOCALITY_SAMPLES,
            **tiling.for_selection(longest),
        )
        order, spare = spare, order
    return order[..., : counts[0]], order[..., counts[0] :]


def into_blocks(queries: Order, keys: Order, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The `blocks` of both sides, without the masked keys."""
    slots = queries.empty_blocks(), keys.empty_blocks()
    sides: list[Any] = []
    for (exact, rest, size), own in zip((queries, keys), slots, strict=True):
        lengths = (exact.shape[2], rest.shape[2], *rest.stride()[:2], own.shape[2], size)
        sides += [exact, rest, own, *lengths]
    mask = None if key_mask is None else key_mask.view(torch.uint8)
    fill = launch(programs.fill_blocks, sum(own.shape[:3].numel() for own in slots))
    on_device(fill)(*sides, *with_strides(mask), slots[0].shape[1], STEP=128)
    return slots
