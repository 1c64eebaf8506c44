"""Grouping tokens by content: halve them, again and again, along their main axis.

Two keys are alike when the queries cannot tell them apart, so keys are compared in the metric of
the queries' covariance, and the other way round. Axes come from a few evenly spread samples.
group.inc is the same algorithm in C++.

Heads that attend locally are better served by tiles, and keep the order that they came in.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from diffattn.kernels.planning.blocks import gather, into_blocks, without_empty
from diffattn.kernels.planning.plan import Probing

METRIC_SAMPLES = 256
AXIS_SAMPLES = 32
POWER_ITERATIONS = 2
# A head is local if sampled queries put this share of their attention on this share of the tiles.
LOCALITY_SAMPLES, LOCAL_MASS, LOCAL_TILES = 16, 0.7, 1 / 16


def by_content(
    q: Tensor,
    k: Tensor,
    queries: Tensor,
    keys: Tensor,
    block_size: tuple[int, int],
    scale: float,
    backend: Probing,
) -> tuple[Tensor, Tensor]:
    """New orders for the token numbers (batch, heads, n). Negative ones count as zero vectors."""
    tiles = without_empty(into_blocks(keys, block_size[1])[..., :: tile_stride(block_size[1])])
    probes = scale * _samples(q, queries, LOCALITY_SAMPLES)
    shares = backend.probe_mass(probes, k, tiles).softmax(-1)
    nearby = shares.topk(math.ceil(LOCAL_TILES * tiles.shape[2]), sorted=False).values.sum(-1)
    wanted = nearby.mean(-1) < LOCAL_MASS
    return (
        backend.group(q, _covariance(k, keys), queries, wanted, block_size[0]),
        backend.group(k, _covariance(q, queries), keys, wanted, block_size[1]),
    )


def tile_stride(block_size: int) -> int:
    """A few keys of each tile are enough, at an odd step so that they do not form a column."""
    return block_size // 12 | 1


def jitter(samples: int) -> int:
    return int(0.618 * samples) | 1


def spread_out(samples: int, count: int | Tensor, device: torch.device | None = None) -> Tensor:
    """Positions below `count`, one in each equal stretch, jittered so as to miss any pattern."""
    stretch = torch.arange(samples, device=device)
    return (samples * stretch + stretch * jitter(samples) % samples) * count // samples**2


@functools.lru_cache(maxsize=32)
@torch.inference_mode(False)
def sample_places(samples: int, count: int, device: torch.device) -> Tensor:
    return spread_out(samples, count, device)


def _samples(x: Tensor, order: Tensor, count: int) -> Tensor:
    tokens = order.index_select(2, sample_places(count, order.shape[2], x.device))[..., None]
    rows = x.gather(2, tokens.clamp(min=0).long().expand(-1, -1, -1, x.shape[3]))
    return rows.float().masked_fill_(tokens < 0, 0)


def _covariance(x: Tensor, order: Tensor) -> Tensor:
    """Up to a factor: (batch, heads, dim, dim)."""
    samples = _samples(x, order, METRIC_SAMPLES)
    samples = samples - samples.mean(2, keepdim=True)
    return samples.mT @ samples


class _Level(NamedTuple):
    """One round of halving. A part is a run of slots, padded to the length of the longest."""

    slots: Tensor  # (parts, longest)
    is_padding: Tensor
    samples: Tensor  # (parts, AXIS_SAMPLES)
    left_sizes: Tensor  # (parts, 1)
    unpadded: Tensor  # (tokens,): where each slot lies in the flattened parts


def halvings(tokens: int, block_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each round, the sizes of its parts and of their left halves."""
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
        samples = starts + spread_out(AXIS_SAMPLES, sizes[:, None])
        unpadded = (~is_padding).flatten().nonzero()[:, 0]
        parts = (slots, is_padding, samples, left_sizes[:, None], unpadded)
        levels.append(_Level(*(part.to(device) for part in parts)))
    return levels


def group(x: Tensor, metric: Tensor, order: Tensor, wanted: Tensor, block_size: int) -> Tensor:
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
    """For samples (batch, heads, parts, n, dim), the direction in which each part varies most."""

    def in_metric(direction: Tensor) -> Tensor:
        axis = direction @ metric
        return axis / axis.abs().amax(-1, keepdim=True).clamp(min=1e-30)

    samples = samples - samples.mean(3, keepdim=True)
    axes = in_metric(samples[..., : AXIS_SAMPLES // 2, :].sum(3))
    for _ in range(POWER_ITERATIONS):
        axes = in_metric(((samples @ axes[..., None]).mT @ samples)[..., 0, :])
    return axes
