"""The kernels as torch.library operators, so that they compile and have gradients."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from diffattn.kernels import backends
from diffattn.kernels.backends import torch_backend
from diffattn.kernels.planning import int8, token_grouping
from diffattn.kernels.planning.blocks import TokenOrder, both_into_blocks, empty_results
from diffattn.kernels.planning.plan import (
    BackwardInputs,
    BlockedInputs,
    Filter,
    Plan,
    PlanningBackend,
    Sparsity,
)
from diffattn.kernels.planning.selection import plan_piecewise
from diffattn.kernels.tail_gradients import tail_gradients


class PiecewiseArguments(NamedTuple):
    """The arguments of the operator `piecewise_attention`, which can only take a flat list."""

    q: Tensor
    k: Tensor
    v: Tensor
    queries: Tensor  # blocks of token numbers as in a Plan, like keys
    keys: Tensor
    densities: Tensor | None  # one for each row of the batch, in place of `density`
    text_blocks: Sequence[int]
    density: float
    tolerance: float | None
    scale: float
    variant: str
    backend: str
    precision: str

    def plan(self) -> Plan:
        """Return a Plan of which block pairs get full attention, and stand-ins for the rest."""
        density = self.density if self.densities is None else self.densities
        sparsity = Sparsity(self.variant, density, self.text_blocks, self.tolerance)
        return plan_piecewise(
            BlockedInputs(*self[:5], self.scale), sparsity, backends.get(self.backend)
        )


class MaskedArguments(NamedTuple):
    """The arguments of the operator `masked_attention`, which can only take a flat list."""

    q: Tensor
    k: Tensor
    v: Tensor
    queries: Tensor  # as in a Plan, like keys and exact
    keys: Tensor
    exact: Tensor
    positions: Tensor | None  # as in a Filter, like floors and substitute
    floors: Tensor | None
    substitute: Tensor | None
    scale: float
    backend: str
    precision: str

    def plan(self) -> Plan:
        """Return the Plan that these arguments describe."""
        filter = Filter(self.positions, self.floors, self.substitute)
        is_filtered = any(each is not None for each in filter)
        return Plan(self.queries, self.keys, self.exact, filter=filter if is_filtered else None)


_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    float | None: "float?",
    str: "str",
    Sequence[int]: "SymInt[]",
}


def _operator(name: str, arguments: type, returns: str, first: str = "") -> Any:
    """Return a decorator that defines an operator on `first` and then the fields of `arguments`."""
    fields = [f"{_SCHEMA_TYPES[kind]} {key}" for key, kind in arguments.__annotations__.items()]
    schema = f"({', '.join(filter(None, [first, *fields]))}) -> {returns}"
    return torch.library.custom_op(f"diffattn::{name}", mutates_args=(), schema=schema)


def _attend(a: PiecewiseArguments | MaskedArguments) -> tuple[Tensor, Tensor, Plan]:
    """Run attention with the operator arguments `a`. Return output, log-sum-exp and Plan."""
    backend = backends.get(a.backend)
    with torch.autocast(a.q.device.type, enabled=False):
        plan = int8.in_precision(a.plan(), a.precision, a.k, backend)
        return *backend.attend(a.q, a.k, a.v, plan, a.scale), plan


def _exact_gradients(
    a: PiecewiseArguments | MaskedArguments, plan: Plan, upstream: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return dq, dk, dv through fully computed blocks. `upstream` is (d_out, d_lse, out, lse)."""
    (d_out, d_lse, out, lse), sizes = upstream, (a.queries.shape[3], a.keys.shape[3])
    asked = None if a.backend == "cuda" and not a.q.is_cpu else a.backend  # so it may fall back
    backend = backends.get(backends.choose_or_warn(asked, a.q, a.v, sizes, "gradients"))
    delta = (d_out.float() * out).sum(-1) - d_lse
    lse = lse.masked_fill(lse == -math.inf, math.inf)  # so that its probabilities are 0
    return backend.gradients(a.q, a.k, a.v, plan, a.scale, BackwardInputs(d_out, lse, delta))


@_operator("piecewise_attention", PiecewiseArguments, "(Tensor, Tensor, Tensor, Tensor)")
def piecewise_attention(*arguments: Any) -> tuple[Tensor, ...]:
    """Return the output, log-sum-exp, each head's density and the mask of fully computed blocks."""
    out, lse, plan = _attend(PiecewiseArguments(*arguments))
    densities = lse.new_ones(lse.shape[:2]) if plan.densities is None else plan.densities
    return out, lse, densities, plan.exact.contiguous()


@piecewise_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, queries: Tensor, keys: Tensor, *_: Any) -> Any:
    exact = q.new_empty(*queries.shape[:3], keys.shape[2], dtype=torch.bool)
    return *empty_results(q, v), q.new_empty(q.shape[:2], dtype=torch.float32), exact


@_operator("piecewise_attention_backward", PiecewiseArguments, "Tensor[]", "Tensor[] upstream")
def _piecewise_gradients(upstream: list[Tensor], *arguments: Any) -> list[Tensor]:
    """Return dq, dk and dv for the forward pass's choice of blocks, ignoring any int8 rounding."""
    a = PiecewiseArguments(*arguments)
    plan, how = Plan(a.queries, a.keys, upstream[4]), Sparsity(a.variant, a.density, a.text_blocks)
    if a.precision != "full":  # or the probabilities would not sum to 1
        upstream = [*upstream[:2], *_attend(a._replace(precision="full"))[:2]]
    with torch.autocast(a.q.device.type, enabled=False):
        *tail, d_out = tail_gradients(a[:3], upstream[:4], plan, how, a.scale)
        exact = _exact_gradients(a, plan, [d_out, *upstream[1:4]])
    return [x.add_(y) for x, y in zip(exact, tail, strict=True)]


@_piecewise_gradients.register_fake
def _(upstream: Any, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:3]]


def _save_piecewise(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*output[:2], output[3], *inputs[:6])
    ctx.mark_non_differentiable(output[2])
    ctx.settings = inputs[6:]


def _piecewise_backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, exact, *inputs = ctx.saved_tensors
    gradients = _piecewise_gradients([*upstream[:2], out, lse, exact], *inputs, *ctx.settings)
    return *gradients, *[None] * 10


piecewise_attention.register_autograd(_piecewise_backward, setup_context=_save_piecewise)


@_operator("masked_attention", MaskedArguments, "(Tensor, Tensor)")
def masked_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Return the output and log-sum-exp of attention over only the chosen pairs of blocks.

    The arguments are the fields of MaskedArguments. `positions`, `floors` and `substitute` cannot
    be combined with int8 precision.
    """
    return _attend(MaskedArguments(*arguments))[:2]


@masked_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_results(q, v)


@_operator("masked_attention_backward", MaskedArguments, "Tensor[]", "Tensor[] upstream")
def _masked_gradients(upstream: list[Tensor], *arguments: Any) -> list[Tensor]:
    """Return the gradients of `masked_attention` for q, k, v and, if it was given, `substitute`.

    They are computed as if there had been no int8 rounding.
    """
    a = MaskedArguments(*arguments)
    plan, inputs = a.plan(), [x for x in (*a[:3], a.substitute) if x is not None]

    def forward(q: Tensor, k: Tensor, v: Tensor, *substitute: Tensor) -> tuple[Tensor, Tensor]:
        filter = Filter(a.positions, a.floors, *substitute)
        return torch_backend.attend(q, k, v, plan._replace(filter=filter), a.scale)

    with torch.autocast(a.q.device.type, enabled=False):
        if not plan.filter:
            return [*_exact_gradients(a, plan, upstream)]
        pull_back = torch.func.vjp(forward, *(x.float() for x in inputs))[1]
        gradients = pull_back((upstream[0].float(), upstream[1]))
    return [each.to(x.dtype).contiguous() for each, x in zip(gradients, inputs, strict=True)]


@_masked_gradients.register_fake
def _(upstream: Any, *arguments: Any) -> list[Tensor]:
    a = MaskedArguments(*arguments)
    return [x.new_empty(x.shape) for x in (*a[:3], a.substitute) if x is not None]


def _save_masked(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:9])
    ctx.settings = inputs[9:]


def _masked_backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *inputs = ctx.saved_tensors
    dq, dk, dv, *rest = _masked_gradients([*upstream, out, lse], *inputs, *ctx.settings)
    return dq, dk, dv, *[None] * 5, next(iter(rest), None), *[None] * 3


masked_attention.register_autograd(_masked_backward, setup_context=_save_masked)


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
    """Return `queries` and `keys` (token indices) permuted so that similar ones share a block."""
    chosen, problem = backends.get(backend), (q, k, queries, keys, (block_size[0], block_size[1]))
    with torch.autocast(q.device.type, enabled=False):
        if hasattr(chosen, "by_content"):
            queries, keys = chosen.by_content(*problem, scale, measure)
        else:
            queries, keys = token_grouping.by_content(
                *problem, scale, cast(PlanningBackend, chosen), measure
            )
    return queries.contiguous(), keys.contiguous()


@group.register_fake
def _(q: Tensor, k: Tensor, queries: Tensor, keys: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return queries.new_empty(queries.shape), keys.new_empty(keys.shape)


@torch.library.custom_op("diffattn::blocks", mutates_args=())
def blocks(
    exact_queries: Tensor,
    queries: Tensor,
    query_size: int,
    exact_keys: Tensor,
    keys: Tensor,
    key_size: int,
    key_mask: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Cut the query indices and the key indices into blocks: two (batch, heads, blocks, size).

    The tokens in `exact_*`, which are never approximated, fill the first blocks. Keys that
    `key_mask` hides are left out.
    """
    sides = TokenOrder(exact_queries, queries, query_size), TokenOrder(exact_keys, keys, key_size)
    if hasattr(chosen := backends.get(backend), "into_blocks"):
        return chosen.into_blocks(*sides, key_mask)
    return both_into_blocks(*sides, key_mask)


@blocks.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    return TokenOrder(*arguments[:3]).empty_blocks(), TokenOrder(*arguments[3:6]).empty_blocks()
