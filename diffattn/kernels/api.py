"""The two public kernels."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffattn.errors import SettingError, suggest
from diffattn.kernels import backends, checks, masked, operators, ordering
from diffattn.kernels.backends import selfcheck
from diffattn.kernels.planning.blocks import into_blocks, without_masked
from diffattn.kernels.planning.int8 import PRECISIONS
from diffattn.kernels.planning.plan import Plan
from diffattn.kernels.planning.selection import VARIANTS, method_of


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
    """Softmax attention over the chosen blocks alone.

    Args:
        q, k, v: (batch, heads, tokens, dim), with any strides and a head size up to 256.
        block_mask: bool (batch, heads, query blocks, key blocks); batch and heads may be 1.
        block_size: tokens per block, or a (query, key) pair. The last block may be short.
        scale: the factor on q·k; dim ** -0.5 by default.
        key_mask: bool (batch, keys); False hides a key.
        return_lse: also return the log of each row's denominator, float32 (batch, heads, queries).
        backend: "cuda", "cpu" or "torch"; by default the fastest that works.
        precision: "int8" multiplies q and k in 8 bits. That is meant for speed on a GPU; the
            other backends give the same numbers, and are no faster for it.

    A query with no keys gives zeros, and a log-sum-exp of -inf.
    """
    scale, key_mask = _checked(q, k, v, scale, key_mask, precision)
    block_size = checks.checked_block_size(block_size)
    backend = _working_backend(backend, q, v, block_size, "", precision)
    queries, keys = (
        into_blocks(torch.arange(x.shape[2], device=x.device), size).expand(*x.shape[:2], -1, -1)
        for x, size in zip((q, k), block_size, strict=True)
    )
    exact = checks.checked_mask("block_mask", block_mask, (*queries.shape[:3], keys.shape[2]), 2, q)
    keys = without_masked(keys, key_mask)
    out, lse = masked.attend(q, k, v, Plan(queries, keys, exact), scale, backend, precision)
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
    """Exact attention to the most important key blocks, and an approximation of all the others.

    Args:
        density: the share of block pairs that is exact, as a mean over the heads. 1 gives dense
            attention. A tensor of shape (batch,) gives each row of the batch its own.
        tolerance: the relative error to hold in each row of the batch, over all its heads, at the
            lowest density that does. It replaces `density`, and is checked on sampled queries.
        grid: (frames, height, width) or (height, width) of the picture's tokens, which then start
            out in tiles. It covers all tokens, or all but the exact ones.
        variant: "grouped" forms blocks by content, spends the budget where the error would be
            largest, and fits the approximation to one exact row per block. "pisa" is PISA as
            published, and "pisa-bias" adds its covariance term to the ranking.
        block_size: tokens per block, or a (query, key) pair. By default it follows the length.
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
    scale, key_mask = _checked(q, k, v, scale, key_mask, precision)
    if variant not in VARIANTS:
        raise SettingError(f"There is no variant {variant!r}. {suggest(str(variant), VARIANTS)}")
    method = method_of(variant, refine, adaptive)
    checks.check_budget(density, tolerance, method, q)
    text_queries = checks.checked_positions("exact_queries", exact_queries, q.shape[2])
    text_keys = checks.checked_positions("exact_keys", exact_keys, k.shape[2])
    if block_size is None:
        block_size = ordering.piecewise_block_size(k.shape[2] - len(text_keys), q.device, method)
    query_size, key_size = checks.checked_block_size(block_size)
    feature = method if tolerance is None else "tolerance"
    backend = _working_backend(backend, q, v, (query_size, key_size), feature, precision)
    queries = ordering.by_position(q, text_queries, text_queries or text_keys, grid, query_size)
    keys = ordering.by_position(k, text_keys, text_keys or text_queries, grid, key_size)
    if variant == "grouped":
        queries, keys = ordering.by_content(
            q, k, queries, keys, key_mask, scale, backend, groups, method == "adaptive"
        )
    slots = operators.blocks(queries, keys, key_mask, backend)
    text_blocks = (queries.exact_blocks(), keys.exact_blocks())
    densities, mean = (density.float(), 1.0) if isinstance(density, Tensor) else (None, density)
    out, lse, found = operators.piecewise_attention(
        q, k, v, *slots, densities, text_blocks, mean, tolerance, scale, method, backend, precision
    )
    extras = [lse] * return_lse + [found] * return_density
    return (out, *extras) if extras else out


def _checked(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, key_mask: Tensor | None, precision: str
) -> tuple[float, Tensor | None]:
    checks.check_qkv(q, k, v)
    if precision not in PRECISIONS:
        hint = suggest(str(precision), PRECISIONS)
        raise SettingError(f"There is no precision {precision!r}. {hint}")
    if key_mask is not None:
        key_mask = checks.checked_mask("key_mask", key_mask, (k.shape[0], k.shape[2]), 1, q)
    return checks.checked_scale(scale, q), key_mask


def _working_backend(
    asked: str | None,
    q: Tensor,
    v: Tensor,
    block_size: tuple[int, int],
    variant: str,
    precision: str,
) -> str:
    backend = backends.choose(asked, q.device)
    if (failure := selfcheck.failure(backend, q, v, block_size, variant, precision)) is None:
        return backend
    if asked:
        raise SettingError(
            f"backend={asked!r} cannot be used here: {failure}. Try backend='torch'."
        )
    warnings.warn(f"The Triton kernel is set aside for the torch backend: {failure}.", stacklevel=3)
    return "torch"
