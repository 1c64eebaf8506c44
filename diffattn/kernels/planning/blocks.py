"""Ordering tokens in tiles or along a curve, cutting them into blocks, and gathering those."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.kernels.dense import chunk_size
from diffattn.kernels.planning.plan import EMPTY

TABLE_ELEMENTS = 1 << 17  # for each head


class TokenOrder(NamedTuple):
    """Holds token indices (batch, heads, n): those that are never approximated, and the rest."""

    exact: Tensor
    rest: Tensor
    block_size: int

    def blocks(self) -> Tensor:
        """Return the indices as (batch, heads, blocks, size), with those of `self.exact` first."""
        rest = into_blocks(self.rest, self.block_size)
        if not self.exact.shape[2]:
            return rest
        return torch.cat([into_blocks(self.exact, self.block_size), rest], dim=2)

    def exact_blocks(self) -> int:
        """Return the number of blocks that hold `self.exact`, the tokens never approximated."""
        return -(-self.exact.shape[2] // self.block_size)

    def empty_blocks(self) -> Tensor:
        """Allocate an uninitialised tensor with the shape and dtype that `blocks` returns."""
        count = self.exact_blocks() + -(-self.rest.shape[2] // self.block_size)
        return self.rest.new_empty(*self.rest.shape[:2], count, self.block_size, dtype=torch.int32)


def into_blocks(tokens: Tensor, size: int) -> Tensor:
    """Cut (..., tokens) into (..., blocks, size), filling the last block with EMPTY."""
    blocks = -(-tokens.shape[-1] // size)
    padded = F.pad(tokens.int(), (0, blocks * size - tokens.shape[-1]), value=EMPTY)
    return padded.reshape(*tokens.shape[:-1], blocks, size)


def both_into_blocks(
    queries: TokenOrder, keys: TokenOrder, key_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return query and key indices as (batch, heads, blocks, size), leaving out masked keys."""
    return queries.blocks(), without_masked(keys.blocks(), key_mask)


def hide_masked(slots: Tensor, key_mask: Tensor | None) -> Tensor:
    """Return the token indices `slots` with each masked n as ~n, which is negative like padding."""
    if key_mask is None:
        return slots
    visible = key_mask.gather(1, slots.flatten(1).clamp(min=0).long()).view(slots.shape)
    return slots.where(visible | (slots < 0), ~slots)


def without_masked(blocks: Tensor, key_mask: Tensor | None) -> Tensor:
    """Return blocks of key indices with the masked keys removed, and EMPTY padding at the end."""
    return blocks if key_mask is None else without_empty(hide_masked(blocks, key_mask))


def without_empty(blocks: Tensor) -> Tensor:
    """Return blocks of token indices with each negative one moved to the end and set to EMPTY."""
    blocks = blocks.clamp(min=EMPTY)
    return blocks.gather(-1, (blocks == EMPTY).byte().argsort(dim=-1, stable=True))


def block_of_each_token(blocks: Tensor, tokens: int) -> Tensor:
    """Return the number of the block that holds each token, or EMPTY: (batch, heads, tokens)."""
    numbers = torch.arange(blocks.shape[2], dtype=torch.int32, device=blocks.device)
    slots = blocks.where(blocks >= 0, tokens).flatten(2).long()
    spare = numbers.new_full((*blocks.shape[:2], tokens + 1), EMPTY)  # the last takes empty slots
    return spare.scatter_(2, slots, numbers[:, None].expand_as(blocks).flatten(2))[..., :tokens]


def gather(x: Tensor, blocks: Tensor) -> Tensor:
    """Return x's tokens at the indices in `blocks`, or zeros: (batch, heads, blocks, size, dim)."""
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
    """Undo `gather`: return `rows` in token order, shaped as `like`. Tokens in no block get 0."""
    batch, heads, tokens, dim = like.shape
    slots = blocks.where(blocks != EMPTY, tokens).flatten(2)[..., None].long()
    rows = rows.reshape(batch, heads, -1, dim).to(like.dtype)
    spare = like.new_zeros(batch, heads, tokens + 1, dim)  # its last row takes the empty slots
    return spare.scatter_(2, slots.expand_as(rows), rows)[:, :, :tokens].contiguous()


def in_chunks(blocks: Tensor, per_slot: int) -> list[slice]:
    """Return slices of the blocks axis that bound the memory, at `per_slot` numbers per token."""
    step = chunk_size(blocks[:, :, 0].numel() * per_slot, blocks.device)
    return [slice(start, start + step) for start in range(0, blocks.shape[2], step)]


def table_rows(table: Tensor) -> list[slice]:
    """Return slices of a block-pair table's query axis, short enough to keep temporaries small."""
    step = max(1, TABLE_ELEMENTS // table.shape[3])
    return [slice(start, start + step) for start in range(0, table.shape[2], step)]


def empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Allocate an attention output and log-sum-exp, laid out so that merging heads is free."""
    batch, heads, tokens, _ = q.shape
    out = v.new_empty(batch, tokens, heads, v.shape[3]).transpose(1, 2)
    return out, q.new_empty(batch, heads, tokens, dtype=torch.float32)


def tile_shape(grid: Sequence[int], size: int) -> tuple[int, ...]:
    """Return the most cube-like tile of `size` tokens that fits the grid: 8×8 or 4×4×4 for 64."""
    tile = [1] * len(grid)
    for factor in reversed(_prime_factors(size)):
        axes = reversed(range(len(grid)))
        axis = min(axes, key=lambda a: (tile[a] * factor > grid[a], tile[a]))
        tile[axis] *= factor
    return tuple(tile)


def _prime_factors(n: int) -> list[int]:
    factor = next((f for f in range(2, n + 1) if n % f == 0), None)
    return [] if factor is None else [factor, *_prime_factors(n // factor)]


def tile_order(grid: Sequence[int], size: int) -> Tensor:
    """Return token indices tile by tile. Tiles cut by the edge come last, so others fill blocks."""
    tile_number = torch.zeros((), dtype=torch.int64)
    is_cut = torch.zeros((), dtype=torch.bool)
    for length, side in zip(grid, tile_shape(grid, size), strict=True):
        along = torch.arange(length) // side
        tile_number = tile_number[..., None] * math.ceil(length / side) + along
        is_cut = is_cut[..., None] | (along == length // side)
    return (tile_number + is_cut * math.prod(grid)).flatten().argsort(stable=True)


def hilbert_order(grid: tuple[int, ...]) -> Tensor:
    """List the grid's tokens along the Hilbert curve through the smallest 2ⁿ cube that holds it.

    Each token's place is found by Skilling's method ("Programming the Hilbert curve", 2004).
    """
    sides = [side for side in grid if side > 1] or [1]
    axes = [*torch.unravel_index(torch.arange(torch.Size(sides).numel()), sides)]
    bits = range((max(sides) - 1).bit_length() - 1, -1, -1)
    # From the coarsest level down, turn each sub-cube into the standard orientation.
    for bit in bits[:-1]:
        below = (1 << bit) - 1
        for n in range(len(axes)):
            is_upper = axes[n] >> bit & 1 == 1
            exchanged = torch.where(is_upper, 0, (axes[0] ^ axes[n]) & below)
            axes[0] = axes[0] ^ torch.where(is_upper, below, exchanged)
            axes[n] = axes[n] ^ exchanged
    # The interleaved bits are now the Gray code of the place.
    place, parity = torch.zeros_like(axes[0]), torch.zeros_like(axes[0])
    for bit in bits:
        for axis in axes:
            parity = parity ^ (axis >> bit & 1)
            place = place << 1 | parity
    return place.argsort()
