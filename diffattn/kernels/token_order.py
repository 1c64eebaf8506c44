"""Choosing the block sizes and the token order from which piecewise attention cuts its blocks."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.kernels import operators
from diffattn.kernels.planning.blocks import TokenOrder, hide_masked, tile_order

LONG = 16_384  # tokens, from which a CPU takes a GPU's blocks
Numbers = Sequence[int]


def block_size_for(tokens: int) -> int:
    """Return the largest block size, up to 64, that cuts the tokens into at least 32 blocks."""
    return max([4] + [size for size in (8, 16, 32, 64) if tokens >= 32 * size])


def piecewise_block_size(tokens: int, device: torch.device, variant: str) -> tuple[int, int]:
    """Return the default sizes of query blocks and of key blocks.

    Blocks of 128 queries are fastest on a GPU. A CPU gains less, and uses them from LONG tokens on.
    """
    size = block_size_for(tokens)
    is_wide = variant in ("refined", "adaptive") and (device.type == "cuda" or tokens >= LONG)
    return (128, 64) if size == 64 and is_wide else (size, size)


@functools.lru_cache(maxsize=32)  # copying it to a GPU in every call would stall that
@torch.inference_mode(False)
def _cached_order(
    tokens: int, exact: Numbers, text: Numbers, grid: Numbers, block_size: int, device: torch.device
) -> Tensor:
    """Return all token indices, with those in `exact` first.

    With a `grid`, the image or video tokens follow in patches of `block_size`, and then any `text`.
    """
    order = torch.arange(tokens)
    first, last = torch.tensor(exact, dtype=torch.int64), torch.tensor(text, dtype=torch.int64)
    if grid:
        order = torch.cat([order[~torch.isin(order, last)][tile_order(grid, block_size)], last])
    return torch.cat([first, order[~torch.isin(order, first)]]).to(device, torch.int32)


@torch.library.custom_op("diffattn::token_order", mutates_args=())
def _order_operator(
    tokens: int, exact: Numbers, text: Numbers, grid: Numbers, block_size: int, device: torch.device
) -> Tensor:
    return _cached_order(tokens, *map(tuple, (exact, text, grid)), block_size, device).clone()


@_order_operator.register_fake
def _(tokens: int, *others: Any) -> Tensor:
    return torch.empty(tokens, dtype=torch.int32, device=others[-1])


def cached_tile_order(grid: tuple[int, ...], block_size: int, device: torch.device) -> Tensor:
    """Return the grid's token numbers, tile by tile. The tensor is shared: do not write to it."""
    return _cached_order(math.prod(grid), (), (), grid, block_size, device)


def by_position(
    x: Tensor, exact: list[int], text: list[int], grid: Sequence[int] | None, block_size: int
) -> TokenOrder:
    """Return x's token indices, split into `exact` (never approximated) and the rest.

    With a `grid`, the rest are listed tile by tile. It covers all tokens, or all but `text`.
    """
    tokens = x.shape[2]
    if grid is not None:
        text = [] if math.prod(grid) == tokens else text
        if not grid or min(grid) < 1 or math.prod(grid) != tokens - len(text):
            raise SettingError(
                f"grid={tuple(grid)} does not hold the {tokens - len(text)} tokens of the picture. "
                "Name any other tokens in exact_keys and exact_queries."
            )
    make = _order_operator if torch.compiler.is_compiling() else _cached_order
    order = make(tokens, tuple(exact), tuple(text), tuple(grid or ()), block_size, x.device)
    order = order.expand(x.shape[:3])
    return TokenOrder(order[..., : len(exact)], order[..., len(exact) :], block_size)


def by_content(
    q: Tensor,
    k: Tensor,
    queries: TokenOrder,
    keys: TokenOrder,
    key_mask: Tensor | None,
    scale: float,
    backend: str,
    groups: dict[Any, Any] | None,
    measure: bool,
) -> tuple[TokenOrder, TokenOrder]:
    """Return `queries` and `keys` reordered so that similar tokens share a block.

    If the dict `groups` is given, the orders are stored in it and reused for calls of equal sizes.
    """
    if not (queries.rest.shape[2] and keys.rest.shape[2]):
        return queries, keys
    sizes = (queries.block_size, keys.block_size)
    problem = (*queries.rest.shape, keys.rest.shape[2], q.shape[2], k.shape[2], *sizes)
    if groups is not None and problem in groups:
        new_queries, new_keys = groups[problem]
    else:
        visible = hide_masked(keys.rest, key_mask)
        new_queries, new_keys = operators.group(
            q.detach(), k.detach(), queries.rest, visible, sizes, scale, backend, measure
        )
        if key_mask is not None:
            new_keys = new_keys.where(new_keys >= 0, ~new_keys)
        if groups is not None:
            # For all layers of a video model they can come to a gigabyte of a GPU's memory.
            fits = backend == "cuda" and max(q.shape[2], k.shape[2]) <= 2**16
            groups[problem] = [x.to(torch.uint16) if fits else x for x in (new_queries, new_keys)]
    # torch 2.8 cannot compile `_replace`.
    return TokenOrder(queries.exact, new_queries, sizes[0]), TokenOrder(
        keys.exact, new_keys, sizes[1]
    )
