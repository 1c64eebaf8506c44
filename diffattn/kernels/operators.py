"""Piecewise attention as torch.library operators, so that it compiles and has gradients."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from diffattn.kernels import backends
from diffattn.kernels.backends import torch_backend
from diffattn.kernels.planning import grouping, int8
from diffattn.kernels.planning.blocks import Order, empty_results, tile_order, without_masked
from diffattn.kernels.planning.plan import Blocked, Plan, Probing, Sparsity
from diffattn.kernels.planning.selection import plan_piecewise


@torch.library.custom_op("diffattn::token_order", mutates_args=())
def token_order(
    tokens: int,
    exact: Sequence[int],
    text: Sequence[int],
    grid: Sequence[int],
    block_size: int,
    device: torch.device,
) -> Tensor:
    """The exact tokens, then the others: in tiles where a grid covers all that are not `text`."""
    return _token_order(tokens, tuple(exact), tuple(text), tuple(grid), block_size, device).clone()


@token_order.register_fake
def _(
    tokens: int, exact: Any, text: Any, grid: Any, block_size: int, device: torch.device
) -> Tensor:
    return torch.empty(tokens, dtype=torch.int32, device=device)


def shared_token_order(
    tokens: int,
    exact: Sequence[int],
    text: Sequence[int],
    grid: Sequence[int],
    block_size: int,
    device: torch.device,
) -> Tensor:
    """`token_order` without its copy, so not to be written to."""
    if torch.compiler.is_compiling():
        return token_order(tokens, exact, text, grid, block_size, device)
    return _token_order(tokens, tuple(exact), tuple(text), tuple(grid), block_size, device)


@functools.lru_cache(maxsize=32)  # copying it to a GPU in every call would stall that
@torch.inference_mode(False)
def _token_order(
    tokens: int,
    exact: tuple[int, ...],
    text: tuple[int, ...],
    grid: tuple[int, ...],
    block_size: int,
    device: torch.device,
) -> Tensor:
    order = torch.arange(tokens)
    first, last = torch.tensor(exact, dtype=torch.int64), torch.tensor(text, dtype=torch.int64)
    if grid:
        order = torch.cat([order[~torch.isin(order, last)][tile_order(grid, block_size)], last])
    return torch.cat([first, order[~torch.isin(order, first)]]).to(device, torch.int32)


@torch.library.custom_op("diffattn::group", mutates_args=())
def group(
    q: Tensor,
    k: Tensor,
    queries: Tensor,
    keys: Tensor,
    block_size: Sequence[int],
    scale: float,
    backend: str,
    measure: bool = False,
) -> tuple[Tensor, Tensor]:
    chosen, problem = backends.named(backend), (q, k, queries, keys, (block_size[0], block_size[1]))
    with torch.autocast(q.device.type, enabled=False):
        if hasattr(chosen, "by_content"):
            queries, keys = chosen.by_content(*problem, scale, measure)
        else:
            queries, keys = grouping.by_content(*problem, scale, cast(Probing, chosen), measure)
    return queries.contiguous(), keys.contiguous()


@group.register_fake
def _(q: Tensor, k: Tensor, queries: Tensor, keys: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return queries.new_empty(queries.shape), keys.new_empty(keys.shape)


@torch.library.custom_op("diffattn::blocks", mutates_args=())
def _blocks(
    exact_queries: Tensor,
    queries: Tensor,
    exact_keys: Tensor,
    keys: Tensor,
    block_size: Sequence[int],
    key_mask: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor]:
    sides = Order(exact_queries, queries, block_size[0]), Order(exact_keys, keys, block_size[1])
    if hasattr(chosen := backends.named(backend), "into_blocks"):
        return chosen.into_blocks(*sides, key_mask)
    return sides[0].blocks(), without_masked(sides[1].blocks(), key_mask)


@_blocks.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    exact_queries, queries, exact_keys, keys, block_size = arguments[:5]
    sides = Order(exact_queries, queries, block_size[0]), Order(exact_keys, keys, block_size[1])
    return sides[0].empty_blocks(), sides[1].empty_blocks()


def blocks(
    queries: Order, keys: Order, key_mask: Tensor | None, backend: str
) -> tuple[Tensor, Tensor]:
    """A Plan's blocks of queries, and of keys without the masked ones."""
    sizes = (queries.block_size, keys.block_size)
    return _blocks(queries.exact, queries.rest, keys.exact, keys.rest, sizes, key_mask, backend)


def planned(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Tensor,
    keys: Tensor,
    densities: Tensor | None,
    text_blocks: Sequence[int],
    density: float,
    tolerance: float | None,
    scale: float,
    variant: str,
    backend: str,
) -> Plan:
    """Make the Plan that `piecewise_attention` executes for the same arguments."""
    sparsity = Sparsity(
        variant, density if densities is None else densities, text_blocks, tolerance
    )
    return plan_piecewise(Blocked(q, k, v, queries, keys, scale), sparsity, backends.named(backend))


@torch.library.custom_op("diffattn::piecewise_attention", mutates_args=())
def piecewise_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Tensor,
    keys: Tensor,
    densities: Tensor | None,
    text_blocks: Sequence[int],
    density: float,
    tolerance: float | None,
    scale: float,
    variant: str,
    backend: str,
    precision: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the log-sum-exp and each head's density.

    `densities` gives each row of the batch its own, in place of `density`.
    """
    chosen, settings = backends.named(backend), (text_blocks, density, tolerance, scale, variant)
    with torch.autocast(q.device.type, enabled=False):
        plan = planned(q, k, v, queries, keys, densities, *settings, backend)
        out, lse = chosen.attend(q, k, v, int8.in_precision(plan, precision, k, chosen), scale)
    return out, lse, lse.new_ones(q.shape[:2]) if plan.densities is None else plan.densities


@piecewise_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return *empty_results(q, v), q.new_empty(q.shape[:2], dtype=torch.float32)


@torch.library.custom_op("diffattn::piecewise_attention_backward", mutates_args=())
def _gradients(
    out_gradient: Tensor,
    lse_gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Tensor,
    keys: Tensor,
    densities: Tensor | None,
    text_blocks: Sequence[int],
    density: float,
    tolerance: float | None,
    scale: float,
    variant: str,
    backend: str,
) -> list[Tensor]:
    """Differentiate the torch backend, on the blocks that the forward pass chose."""

    def forward(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        inputs = Blocked(q, k, v, queries, keys, scale)
        plan = plan_piecewise(inputs, Sparsity(variant, density, text_blocks), torch_backend, exact)
        return torch_backend.attend(q, k, v, plan, scale)

    with torch.autocast(q.device.type, enabled=False):
        settings = (text_blocks, density, tolerance, scale, variant, backend)
        exact = planned(q, k, v, queries, keys, densities, *settings).exact
        pull_back = torch.func.vjp(forward, q.float(), k.float(), v.float())[1]
        gradients = pull_back((out_gradient.float(), lse_gradient))
    return [each.to(q.dtype).contiguous() for each in gradients]


@_gradients.register_fake
def _(
    out_gradient: Tensor, lse_gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.mark_non_differentiable(output[2])
    ctx.settings = inputs[6:-1]  # gradients pass straight through any rounding


def _backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(*upstream[:2], *ctx.saved_tensors, *ctx.settings), *[None] * 10


piecewise_attention.register_autograd(_backward, setup_context=_remember)
