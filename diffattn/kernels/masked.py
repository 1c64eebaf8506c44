"""Attention within a given bitmap of blocks, as an operator with a backward pass of its own."""

import math
from typing import Any

import torch
from torch import Tensor

from diffattn.kernels import backends
from diffattn.kernels.backends import selfcheck, torch_backend
from diffattn.kernels.planning import int8
from diffattn.kernels.planning.blocks import empty_results
from diffattn.kernels.planning.plan import Filter, Plan, Upstream


def attend(
    q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, backend: str, precision: str
) -> tuple[Tensor, Tensor]:
    """For a plan without a tail, and in 8 bits also without a filter."""
    blocks = (plan.queries, plan.keys, plan.exact)  # torch 2.8 cannot compile a slice of it
    return attention(q, k, v, *blocks, *(plan.filter or Filter()), scale, backend, precision)


def _plan(queries: Tensor, keys: Tensor, exact: Tensor, *filters: Tensor | None) -> Plan:
    is_filtered = any(each is not None for each in filters)
    return Plan(queries, keys, exact, filter=Filter(*filters) if is_filtered else None)


@torch.library.custom_op("diffattn::masked_attention", mutates_args=())
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Tensor,
    keys: Tensor,
    exact: Tensor,
    positions: Tensor | None,
    floors: Tensor | None,
    substitute: Tensor | None,
    scale: float,
    backend: str,
    precision: str,
) -> tuple[Tensor, Tensor]:
    plan, chosen = (
        _plan(queries, keys, exact, positions, floors, substitute),
        backends.named(backend),
    )
    with torch.autocast(q.device.type, enabled=False):
        return chosen.attend(q, k, v, int8.in_precision(plan, precision, k, chosen), scale)


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_results(q, v)


@torch.library.custom_op("diffattn::masked_attention_backward", mutates_args=())
def _gradients(
    out_gradient: Tensor,
    lse_gradient: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Tensor,
    keys: Tensor,
    exact: Tensor,
    positions: Tensor | None,
    floors: Tensor | None,
    substitute: Tensor | None,
    scale: float,
    backend: str,
) -> list[Tensor]:
    """Those of q, k and v, and of any substitute."""
    plan = _plan(queries, keys, exact, positions, floors, substitute)
    sizes = (queries.shape[3], keys.shape[3])
    with torch.autocast(q.device.type, enabled=False):
        if plan.filter is None:
            if selfcheck.failure(backend, q, v, sizes, "gradients"):
                backend = "torch"
            delta = (out_gradient.float() * out).sum(-1) - lse_gradient
            lse = lse.masked_fill(lse == -math.inf, math.inf)  # so that its shares are 0
            upstream = Upstream(out_gradient, lse, delta)
            return [*backends.named(backend).gradients(q, k, v, plan, scale, upstream)]

        def forward(q: Tensor, k: Tensor, v: Tensor, *value: Tensor) -> tuple[Tensor, Tensor]:
            return torch_backend.attend(
                q, k, v, plan._replace(filter=Filter(positions, floors, *value)), scale
            )

        inputs = [x for x in (q, k, v, substitute) if x is not None]
        pull_back = torch.func.vjp(forward, *(x.float() for x in inputs))[1]
        gradients = pull_back((out_gradient.float(), lse_gradient))
    return [each.to(x.dtype).contiguous() for each, x in zip(gradients, inputs, strict=True)]


@_gradients.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (*arguments[4:7], arguments[12]) if x is not None]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:9])
    ctx.settings = inputs[9:-1]  # gradients pass straight through any rounding


def _backward(ctx: Any, out_gradient: Tensor, lse_gradient: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, *rest = _gradients(out_gradient, lse_gradient, *ctx.saved_tensors, *ctx.settings)
    return q, k, v, *[None] * 5, next(iter(rest), None), *[None] * 3


attention.register_autograd(_backward, setup_context=_remember)
