"""Arranging tokens into blocks."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.kernels.dense import CHUNK_ELEMENTS
from diffattn.kernels.planning.plan import EMPTY

TABLE_ELEMENTS = 1 << 17  # for each head


class Order(NamedTuple):
    """One side's token numbers, each (batch, heads, n): the always exact ones, and the rest."""

    exact: Tensor
    rest: Tensor
    block_size: int

    def blocks(self) -> Tensor:
        rest = into_blocks(self.rest, self.block_size)
        if not self.exact.shape[2]:
            return rest
        return torch.cat([into_blocks(self.exact, self.block_size), rest], dim=2)

    def exact_blocks(self) -> int:
        return -(-self.exact.shape[2] // self.block_size)

    def empty_blocks(self) -> Tensor:
        """Room for `blocks`."""
        count = self.exact_blocks() + -(-self.rest.shape[2] // self.block_size)
        return self.rest.new_empty(*self.rest.shape[:2], count, self.block_size, dtype=torch.int32)


def into_blocks(tokens: Tensor, size: int) -> Tensor:
    """Cut (..., tokens) into (..., blocks, size), filling the last block with EMPTY."""
    blocks = -(-tokens.shape[-1] // size)
    padded = F.pad(tokens.int(), (0, blocks * size - tokens.shape[-1]), value=EMPTY)
    return padded.reshape(*tokens.shape[:-1], blocks, size)


def hide_masked(slots: Tensor, key_mask: Tensor | None) -> Tensor:
    """Token numbers (batch, ...) with each masked one n as ~n: negative, and so read as empty."""
    if key_mask is None:
        return slots
    visible = key_mask.gather(1, slots.flatten(1).clamp(min=0).long()).view(slots.shape)
    return slots.where(visible | (slots < 0), ~slots)


def without_masked(blocks: Tensor, key_mask: Tensor | None) -> Tensor:
    """Take the masked keys out of (batch, heads, blocks, size); the rest stay in their block."""
    return blocks if key_mask is None else without_empty(hide_masked(blocks, key_mask))


def without_empty(blocks: Tensor) -> Tensor:
    """Move each block's negative slots to its end, as EMPTY."""
    blocks = blocks.clamp(min=EMPTY)
    return blocks.gather(-1, (blocks == EMPTY).byte().argsort(dim=-1, stable=True))


def block_of_each_token(blocks: Tensor, tokens: int) -> Tensor:
    """Return the number of the block that holds each token, or EMPTY: (batch, heads, tokens)."""
    numbers = torch.arange(blocks.shape[2], dtype=torch.int32, device=blocks.device)
    slots = blocks.where(blocks >= 0, tokens).flatten(2).long()
    spare = numbers.new_full((*blocks.shape[:2], tokens + 1), EMPTY)  # the last takes empty slots
    return spare.scatter_(2, slots, numbers[:, None].expand_as(blocks).flatten(2))[..., :tokens]


def gather(x: Tensor, blocks: Tensor) -> Tensor:
    """The rows of x (batch, heads, tokens, dim) in each slot of `blocks`; zeros if negative."""
    _, heads, tokens, dim = x.shape
    b, h = (torch.arange(n, device=x.device) for n in x.shape[:2])
    b, h, n = b[:, None, None, None], h[:, None, None], blocks.clamp(min=0).long()
    # Whole rows copy faster than indexed elements, so use a flat view where there is one.
    if x.is_contiguous():
        rows = F.embedding((b * heads + h) * tokens + n, x.view(-1, dim))
    elif x.transpose(1, 2).is_contiguous():
        rows = F.embedding((b * tokens + n) * heads + h, x.transpose(1, 2).view(-1, dim))
    else:
        rows = x[b, h, n]
    return rows.masked_fill_((blocks < 0)[..., None], 0)


def scatter(rows: Tensor, blocks: Tensor, like: Tensor) -> Tensor:
    """The reverse of `gather`, into a tensor like the given one. Tokens in no slot get zeros."""
    batch, heads, tokens, dim = like.shape
    slots = blocks.where(blocks != EMPTY, tokens).flatten(2)[..., None].long()
    rows = rows.reshape(batch, heads, -1, dim).to(like.dtype)
    spare = like.new_zeros(batch, heads, tokens + 1, dim)  # its last row takes the empty slots
    return spare.scatter_(2, slots.expand_as(rows), rows)[:, :, :tokens].contiguous()


def in_chunks(blocks: Tensor, per_slot: int) -> list[slice]:
    """Runs of blocks small enough to hold `per_slot` numbers for each of their slots."""
    step = max(1, CHUNK_ELEMENTS // (blocks[:, :, 0].numel() * per_slot))
    return [slice(start, start + step) for start in range(0, blocks.shape[2], step)]


def table_rows(table: Tensor) -> list[slice]:
    """Cut a table of block pairs into runs of rows, so that its temporaries stay small."""
    step = max(1, TABLE_ELEMENTS // table.shape[3])
    return [slice(start, start + step) for start in range(0, table.shape[2], step)]


def empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Output and log-sum-exp. Tokens come before heads in memory, so merging heads is free."""
    batch, heads, tokens, _ = q.shape
    out = v.new_empty(batch, tokens, heads, v.shape[3]).transpose(1, 2)
    return out, q.new_empty(batch, heads, tokens, dtype=torch.float32)


def tile_shape(grid: tuple[int, ...], size: int) -> tuple[int, ...]:
    """The most cube-like tile of `size` tokens that fits the grid: 8×8 or 4×4×4 for 64."""
    tile = [1] * len(grid)
    for factor in reversed(_prime_factors(size)):
        axes = reversed(range(len(grid)))
        axis = min(axes, key=lambda a: (tile[a] * factor > grid[a], tile[a]))
        tile[axis] *= factor
    return tuple(tile)


def _prime_factors(n: int) -> list[int]:
    factor = next((f for f in range(2, n + 1) if n % f == 0), None)
    return [] if factor is None else [factor, *_prime_factors(n // factor)]


def tile_order(grid: tuple[int, ...], size: int) -> Tensor:
    """The grid's tokens tile by tile. Tiles cut by the edge come last, so the rest align."""
    tile_number = torch.zeros((), dtype=torch.int64)
    is_cut = torch.zeros((), dtype=torch.bool)
    for length, side in zip(grid, tile_shape(grid, size), strict=True):
        along = torch.arange(length) // side
        tile_number = tile_number[..., None] * math.ceil(length / side) + along
        is_cut = is_cut[..., None] | (along == length // side)
    return (tile_number + is_cut * math.prod(grid)).flatten().argsort(stable=True)
