"""Forming the blocks of piecewise attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.kernels import operators
from diffattn.kernels.planning.blocks import Order, hide_masked

LONG = 16_384  # tokens, from which a CPU takes a GPU's blocks


def block_size_for(tokens: int) -> int:
    """Return the largest size that leaves at least 32 blocks to choose from."""
    return next((size for size in (64, 32, 16, 8) if tokens >= 32 * size), 4)


def piecewise_block_size(tokens: int, device: torch.device, method: str) -> tuple[int, int]:
    """Return the default sizes of query blocks and of key blocks.

    A GPU is fastest on 128 queries. A CPU gains less from that, so there it waits for LONG tokens.
    """
    size = block_size_for(tokens)
    is_wide = method in ("refined", "adaptive") and (device.type == "cuda" or tokens >= LONG)
    return (128, 64) if size == 64 and is_wide else (size, size)


def by_position(
    x: Tensor, exact: list[int], text: list[int], grid: Sequence[int] | None, block_size: int
) -> Order:
    tokens = x.shape[2]
    if grid is not None:
        text = [] if math.prod(grid) == tokens else text
        if not grid or min(grid) < 1 or math.prod(grid) != tokens - len(text):
            raise SettingError(
                f"grid={tuple(grid)} does not hold the {tokens - len(text)} tokens of the picture. "
                "Name any other tokens in exact_keys and exact_queries."
            )
    order = operators.shared_token_order(tokens, exact, text, grid or (), block_size, x.device)
    order = order.expand(x.shape[:3])
    return Order(order[..., : len(exact)], order[..., len(exact) :], block_size)


def by_content(
    q: Tensor,
    k: Tensor,
    queries: Order,
    keys: Order,
    key_mask: Tensor | None,
    scale: float,
    backend: str,
    groups: dict[Any, Any] | None,
    measure: bool,
) -> tuple[Order, Order]:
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
    return Order(queries.exact, new_queries, queries.block_size), Order(
        keys.exact, new_keys, keys.block_size
    )
