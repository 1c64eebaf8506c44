"""Grouping tokens by content: halve them, again and again, along their main axis.

Two keys are alike when the queries cannot tell them apart, so keys are compared in the metric of
the queries' covariance, and the other way round. Axes come from a few evenly spread samples.
group.inc is the same algorithm in C++.

Some heads are better served by tiles, and keep the order that they came in. They are found either
by measuring both orders on a few queries, or by how locally those queries attend.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from diffattn.kernels.planning.blocks import block_of_each_token, gather, into_blocks, without_empty
from diffattn.kernels.planning.plan import PlanningBackend

METRIC_SAMPLES = 256
AXIS_SAMPLES = 32
POWER_ITERATIONS = 2
# A head is local if sampled queries put this share of their attention on this share of the tiles.
LOCALITY_SAMPLES, LOCAL_MASS, LOCAL_TILES = 16, 0.7, 1 / 16
# Two orders are compared on this many queries, with this share of their key blocks exact.
COMPARED_SAMPLES, COMPARED_DENSITY = 16, 1 / 8
TIE = 1e-5  # a smaller difference between them may be rounding


def by_content(
    q: Tensor,
    k: Tensor,
    queries: Tensor,
    keys: Tensor,
    block_size: tuple[int, int],
    scale: float,
    backend: PlanningBackend,
    measure: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the token indices `queries` and `keys`, permuted so that similar ones share a block.

    Both are (batch, heads, n), and a negative index counts as a zero vector. Some heads keep their
    given order. With `measure`, they are those for which it gives a lower sampled error. Otherwise
    they are those whose attention already falls mostly on a few key blocks.
    """
    if measure:
        wanted = q.new_ones(q.shape[:2], dtype=torch.bool)
    else:
        wanted = _local_mass(q, k, queries, keys, block_size[1], scale, backend) < LOCAL_MASS
    grouped = (
        backend.group(q, _covariance(k, keys), queries, wanted, block_size[0]),
        backend.group(k, _covariance(q, queries), keys, wanted, block_size[1]),
    )
    if not measure:
        return grouped
    samples = cached_positions(COMPARED_SAMPLES, queries.shape[2], q.device, fine=True)
    tokens = queries.index_select(2, samples).long()
    rows = scale * q.take_along_dim(tokens[..., None], 2).float()

    def misplaced(*orders: Tensor) -> Tensor:
        """Return each head's approximation error under these orders of queries and keys.

        It sums the absolute errors in attention share over sampled queries and approximated blocks.
        """
        queries, keys = map(into_blocks, orders, block_size)
        keys = without_empty(keys)
        own = block_of_each_token(queries, q.shape[2]).gather(2, tokens).long()
        probes = scale * backend.moments(q, queries.take_along_dim(own[..., None], 2))[0]
        exact, probed = backend.probe_mass(torch.cat([rows, probes], 2), k, keys).chunk(2, dim=2)
        approximate = probed + (rows - probes) @ backend.moments(k, keys)[0].mT
        is_tail = ~backend.best(probed, math.ceil(COMPARED_DENSITY * keys.shape[2]))
        return ((exact.softmax(-1) - approximate.softmax(-1)).abs() * is_tail).nansum((2, 3))

    is_better = (misplaced(*grouped) <= misplaced(queries, keys) + TIE)[..., None]
    return grouped[0].where(is_better, queries), grouped[1].where(is_better, keys)


def _local_mass(
    q: Tensor,
    k: Tensor,
    queries: Tensor,
    keys: Tensor,
    size: int,
    scale: float,
    backend: PlanningBackend,
) -> Tensor:
    """Return how concentrated each head's attention is, from 0 to 1: (batch, heads).

    It is the mean share that a sampled query gives to its top LOCAL_TILES fraction of key blocks.
    """
    tiles = without_empty(into_blocks(keys, size)[..., :: tile_stride(size)])
    probes = scale * _samples(q, queries, LOCALITY_SAMPLES)
    shares = backend.probe_mass(probes, k, tiles).softmax(-1)
    nearby = shares.topk(math.ceil(LOCAL_TILES * tiles.shape[2]), sorted=False).values.sum(-1)
    return nearby.mean(-1)


def tile_stride(block_size: int) -> int:
    """Return the step for sampling a tile's keys. It is odd, so that samples span its columns."""
    return block_size // 12 | 1


def jitter(samples: int) -> int:
    """Return an odd number m near 0.618 · samples, so that i · m % samples looks random in i."""
    return int(0.618 * samples) | 1


def sample_positions(
    samples: int, count: int | Tensor, device: torch.device | None = None, fine: bool = False
) -> Tensor:
    """Return `samples` indices below `count`: one from each equal interval, at a varying offset.

    An offset is a multiple of 1/`samples` of the interval, or with `fine` of 1/1021 of it.
    """
    interval, steps = torch.arange(samples, device=device), 1021 if fine else samples
    return (steps * interval + interval * jitter(steps) % steps) * count // (steps * samples)


cached_positions = functools.lru_cache(maxsize=64)(torch.inference_mode(False)(sample_positions))


def _samples(x: Tensor, order: Tensor, count: int) -> Tensor:
    tokens = order.index_select(2, cached_positions(count, order.shape[2], x.device))[..., None]
    rows = x.gather(2, tokens.clamp(min=0).long().expand(-1, -1, -1, x.shape[3]))
    return rows.float().nan_to_num_(0, 0, 0).masked_fill_(tokens < 0, 0)


def _covariance(x: Tensor, order: Tensor) -> Tensor:
    """Estimate the tokens' covariance from samples, up to a factor: (batch, heads, dim, dim)."""
    samples = _samples(x, order, METRIC_SAMPLES)
    samples = samples - samples.mean(2, keepdim=True)
    return samples.mT @ samples


class _Level(NamedTuple):
    """Holds the index tensors that cut every group of tokens in two, for one round of grouping.

    Each group, or part, is one row, padded to the length of the longest.
    """

    slots: Tensor  # (parts, longest)
    is_padding: Tensor
    samples: Tensor  # (parts, AXIS_SAMPLES)
    left_sizes: Tensor  # (parts, 1)
    unpadded: Tensor  # (tokens,): where each slot lies in the flattened parts


def halvings(tokens: int, block_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield for each round of halving the sizes of its token groups, and of their left halves."""
    sizes = torch.tensor([tokens])
    while sizes.max() > block_size:
        left_sizes = (sizes + block_size - 1) // block_size // 2 * block_size
        yield sizes, left_sizes
        sizes = torch.stack([left_sizes, sizes - left_sizes], dim=1).flatten()
        sizes = sizes[sizes > 0]


@functools.lru_cache(maxsize=8)
def _levels(tokens: int, block_size: int, device: torch.device) -> list[_Level]:
    levels = []
    for sizes, left_sizes in halvings(tokens, block_size):
        starts, places = (sizes.cumsum(0) - sizes)[:, None], torch.arange(int(sizes.max()))
        is_padding = places >= sizes[:, None]
        slots = (starts + places).masked_fill(is_padding, 0)
        samples = starts + sample_positions(AXIS_SAMPLES, sizes[:, None])
        unpadded = (~is_padding).flatten().nonzero()[:, 0]
        parts = (slots, is_padding, samples, left_sizes[:, None], unpadded)
        levels.append(_Level(*(part.to(device) for part in parts)))
    return levels


def group(x: Tensor, metric: Tensor, order: Tensor, wanted: Tensor, block_size: int) -> Tensor:
    """Return `order` with similar tokens of x sharing a block, in the heads where `wanted` is True.

    Tokens are halved repeatedly along the axis of most variance, as the matrix `metric` weighs it.
    """
    given = order
    for level in _levels(order.shape[-1], block_size, x.device):
        axes = _main_axes(gather(x, order[..., level.samples]).float(), metric)
        parts = order[..., level.slots]
        heights = (gather(x, parts).float() @ axes[..., None])[..., 0].nan_to_num()
        by_height = heights.masked_fill(level.is_padding, math.inf).argsort(dim=-1, stable=True)
        ranks = torch.arange(parts.shape[-1], device=x.device)
        goes_right = (ranks >= level.left_sizes).expand_as(parts)
        is_right = torch.empty_like(goes_right).scatter_(-1, by_height, goes_right)
        # Each half keeps its order, so that later samples stay spread over the picture.
        rights = is_right.cumsum(-1)
        places = torch.where(is_right, level.left_sizes + rights - 1, ranks - rights)
        order = torch.empty_like(parts).scatter_(-1, places, parts).flatten(2)[..., level.unpadded]
    return order.where(wanted[..., None], given)


def _main_axes(samples: Tensor, metric: Tensor) -> Tensor:
    """Return the direction of most variance for each group in (batch, heads, groups, n, dim)."""

    def in_metric(direction: Tensor) -> Tensor:
        axis = direction @ metric
        return axis / axis.abs().amax(-1, keepdim=True).clamp(min=1e-30)

    samples = samples - samples.mean(3, keepdim=True)
    axes = in_metric(samples[..., : AXIS_SAMPLES // 2, :].sum(3))
    for _ in range(POWER_ITERATIONS):
        axes = in_metric(((samples @ axes[..., None]).mT @ samples)[..., 0, :])
    return axes
