"""The two public functions: `block_sparse_attention` and `piecewise_attention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffattn.kernels import backends, checks, operators, token_order
from diffattn.kernels.planning.blocks import into_blocks, without_masked
from diffattn.kernels.planning.plan import Filter
from diffattn.kernels.planning.selection import GROUPED, VARIANTS, resolve_variant


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_mask: Tensor,
    block_size: int | tuple[int, int] = 64,
    *,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    precision: str = "full",
) -> Any:
    """Return softmax attention over only the pairs of blocks where `block_mask` is True.

    Args:
        q, k, v: (batch, heads, tokens, dim), with any strides and a head size up to 256.
        block_mask: bool (batch, heads, query blocks, key blocks); batch and heads may be 1.
        block_size: tokens per block, or a (query, key) pair. The last block may be short.
        scale: the factor on q·k; dim ** -0.5 by default.
        key_mask: bool (batch, keys); False hides a key.
        return_lse: also return each query's log-sum-exp of logits, float32 (batch, heads, queries).
        backend: "cuda", "cpu" or "torch"; by default the fastest that works.
        precision: "int8" multiplies q and k in 8 bits. That is meant for speed on a GPU; the
            other backends give the same numbers, and are no faster for it.

    A query with no keys gives zeros, and a log-sum-exp of -inf.
    """
    scale, key_mask = checks.checked_inputs(q, k, v, scale, key_mask, precision)
    block_size = checks.checked_block_size(block_size)
    backend = backends.choose_or_warn(backend, q, v, block_size, "", precision)
    queries, keys = (
        into_blocks(torch.arange(x.shape[2], device=x.device), size).expand(*x.shape[:2], -1, -1)
        for x, size in zip((q, k), block_size, strict=True)
    )
    exact = checks.checked_mask("block_mask", block_mask, (*queries.shape[:3], keys.shape[2]), 2, q)
    keys = without_masked(keys, key_mask)
    plan = (queries, keys, exact, *Filter())
    out, lse = operators.masked_attention(q, k, v, *plan, scale, backend, precision)
    return (out, lse) if return_lse else out


def piecewise_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    density: float | Tensor = 0.125,
    *,
    tolerance: float | None = None,
    grid: Sequence[int] | None = None,
    variant: str = "grouped",
    block_size: int | tuple[int, int] | None = None,
    exact_keys: checks.Positions | None = None,
    exact_queries: checks.Positions | None = None,
    groups: dict[Any, Any] | None = None,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    precision: str = "full",
    refine: bool = True,
    adaptive: bool = True,
    return_density: bool = False,
) -> Any:
    """Return attention that is exact for the most important key blocks, and approximate elsewhere.

    Args:
        density: the share of block pairs that get full attention, as a mean over the heads. 1 gives
            dense attention. A tensor of shape (batch,) gives each row of the batch its own density.
        tolerance: the relative error allowed in each row of the batch, over all its heads. The
            lowest density that meets it on sampled queries is used in place of `density`.
        grid: (frames, height, width) or (height, width) of the picture's tokens, so that blocks
            start as tiles. It covers all tokens, or all but `exact_keys` and `exact_queries`.
        variant: "grouped" forms blocks by content, spends the budget where the error would be
            largest, and fits the approximation to each block's mean query. "pisa" is PISA (arXiv
            2602.01077), and "pisa-bias" adds its covariance term to the ranking.
        block_size: tokens per block, or a (query, key) pair. The default grows with the length.
        exact_keys, exact_queries: tokens that are never approximated, such as text: a slice, a
            list of positions or a boolean mask. They do not count towards the density.
        groups: a dict in which "grouped" keeps its blocks. Passing it again, for the same layer at
            a nearby step and with the same exact tokens, saves forming them anew.
        refine: for "grouped", weigh each block's summary by the head's mean query, and let its
            value follow the query to first order.
        adaptive: with `refine`, let heads share one budget, and choose between tiles and blocks by
            content by measuring both. Without it every head has the same density.
        return_density: also return, last, each head's density as float32 (batch, heads).

    The other arguments are those of `block_sparse_attention`.
    """
    scale, key_mask = checks.checked_inputs(q, k, v, scale, key_mask, precision)
    checks.check_choice("variant", variant, VARIANTS)
    variant = resolve_variant(variant, refine, adaptive)
    checks.check_budget(density, tolerance, variant, q)
    text_queries = checks.checked_positions("exact_queries", exact_queries, q.shape[2])
    text_keys = checks.checked_positions("exact_keys", exact_keys, k.shape[2])
    if block_size is None:
        block_size = token_order.piecewise_block_size(
            k.shape[2] - len(text_keys), q.device, variant
        )
    query_size, key_size = checks.checked_block_size(block_size)
    feature = variant if tolerance is None else "tolerance"
    backend = backends.choose_or_warn(backend, q, v, (query_size, key_size), feature, precision)
    queries = token_order.by_position(q, text_queries, text_queries or text_keys, grid, query_size)
    keys = token_order.by_position(k, text_keys, text_keys or text_queries, grid, key_size)
    if variant in GROUPED:
        queries, keys = token_order.by_content(
            q, k, queries, keys, key_mask, scale, backend, groups, variant == "adaptive"
        )
    slots = operators.blocks(*queries, *keys, key_mask, backend)
    text_blocks = (queries.exact_blocks(), keys.exact_blocks())
    densities, mean = (density.float(), 1.0) if isinstance(density, Tensor) else (None, density)
    out, lse, found, _ = operators.piecewise_attention(
        q, k, v, *slots, densities, text_blocks, mean, tolerance, scale, variant, backend, precision
    )
    extras = [lse] * return_lse + [found] * return_density
    return (out, *extras) if extras else out
