"""Our stand-ins for the three functions through which diffusers' processors attend."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import attention_dispatch
from torch import Tensor

from diffattn.core.intercept.hook import Route, claim
from diffattn.core.vocabulary.attention import Attention
from diffattn.errors import ModelError
from diffattn.kernels.dense import needs_gradient
from diffattn.kernels.planning.blocks import empty_results

# The real function, for (batch, heads, tokens, dim): run(q, k, v, mask, **options).
Run = Callable[..., Tensor]
_OPERATOR_OPTIONS = ("scale", "backend", "parallel_config")


def swap(value: Any) -> Any:
    """What a private copy of a module holds in place of one of its globals."""
    if value is F.scaled_dot_product_attention:
        return _sdpa
    if value is attention_dispatch.dispatch_attention_fn:
        return _dispatch
    if value is F:
        return _FUNCTIONAL
    if isinstance(value, types.ModuleType) and value.__name__ == "xformers":
        return _xformers_view(value)
    return value


def _view(module: types.ModuleType, **replaced: Any) -> types.SimpleNamespace:
    return types.SimpleNamespace(**{**vars(module), **replaced})


def _run_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, **options)


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    options.update(dropout_p=dropout_p, is_causal=is_causal)
    return _attend(_run_sdpa, query, key, value, attn_mask, options)


_FUNCTIONAL = _view(F, scaled_dot_product_attention=_sdpa)


def _run_dispatch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    qkv = [x.transpose(1, 2) for x in (q, k, v)]
    return attention_dispatch.dispatch_attention_fn(*qkv, mask, **options).transpose(1, 2)


def _dispatch(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    q, k, v = [x.transpose(1, 2) for x in (query, key, value)]
    return _attend(_run_dispatch, q, k, v, attn_mask, options).transpose(1, 2)


@functools.cache
def _xformers_view(xformers: Any) -> types.SimpleNamespace:
    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
        flat = [x if x is None else x.flatten(0, 1) for x in (q, k, v, mask)]
        out = xformers.ops.memory_efficient_attention(*flat, **options)
        return out.unflatten(0, q.shape[:2])

    @torch.compiler.disable
    def attention(q: Tensor, k: Tensor, v: Tensor, attn_bias: Any = None, **options: Any) -> Tensor:
        """As diffusers' processors call it, with the heads folded into the batch."""
        route, row = claim()
        if route is None or not route.is_active():
            return xformers.ops.memory_efficient_attention(q, k, v, attn_bias, **options)
        _refuse(route, heads_in_an_axis_of_their_own=q.ndim != 3)
        shape = (-1, route.layer.module.heads)
        split = [x if x is None else x.unflatten(0, shape) for x in (q, k, v, attn_bias)]
        return _attend_eagerly(route, row, run, *split, options).flatten(0, 1)

    return _view(xformers, ops=_view(xformers.ops, memory_efficient_attention=attention))


def _attend(
    run: Run, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    route, row = claim()
    if route is None:
        return run(q, k, v, mask, **options)
    device = q.device.type
    if torch.is_autocast_enabled(device):  # as SDPA would
        q, k, v = [x.to(torch.get_autocast_dtype(device)) for x in (q, k, v)]
    has_others = [name for name in options if name not in _OPERATOR_OPTIONS and options[name]]
    if not torch.compiler.is_compiling() or has_others or needs_gradient(q, k, v):
        return _attend_eagerly(route, row, run, q, k, v, mask, options)
    backend = options.get("backend")
    return _operator(
        route.handle, row, run is _run_dispatch, q, k, v, mask, options.get("scale"),
        getattr(backend, "value", backend), options.get("parallel_config") is not None,
    )  # fmt: skip


# To torch.compile all our work is this one operator, so the graph neither breaks nor depends on
# the step. A CUDA graph would replay one step's edits for ever, hence the tag.
@torch.library.custom_op("diffattn::attend", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _operator(
    handle: Tensor, row: int | None, is_dispatched: bool,
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None,
    scale: float | None, backend: str | None, is_parallel: bool,
) -> Tensor:  # fmt: skip
    route, options = Route.of(handle), dict[str, Any](scale=scale)
    if is_dispatched:
        options.update(
            backend=backend, parallel_config=route.parallel_config() if is_parallel else None
        )
    run = _run_dispatch if is_dispatched else _run_sdpa
    out = _attend_eagerly(route, row, run, q, k, v, mask, options)
    return out.transpose(1, 2).contiguous().transpose(1, 2)


@_operator.register_fake
def _(
    handle: Tensor, row: Any, is_dispatched: bool, q: Tensor, k: Tensor, v: Tensor, *_: Any
) -> Tensor:
    return empty_results(q, v)[0]


@torch.compiler.disable
def _attend_eagerly(
    route: Route, row: int | None, run: Run,
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any],
) -> Tensor:  # fmt: skip
    if not route.is_active():
        return run(q, k, v, mask, **options)
    _refuse(
        route,
        dropout=options.get("dropout_p"),
        causal_attention=options.get("is_causal"),
        tensors_without_an_axis_of_heads=q.ndim != 4,
    )
    if k.shape[1] != q.shape[1]:  # grouped queries
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    given = mask
    if run is _run_dispatch and mask is not None and mask.shape == (len(k), k.shape[2]):
        mask = mask[:, None, None]
    options = dict(options)
    keys_are_sharded = options.pop("parallel_config", None) is not None

    def stock(q: Tensor, k: Tensor, v: Tensor, new_mask: Tensor | None) -> Tensor:
        return run(q, k, v, given if new_mask is mask else new_mask, **options)

    scale = options.get("scale") or q.shape[-1] ** -0.5
    attention = Attention(
        q, k, v, mask, scale, stock, _backend(run, options), row, keys_are_sharded
    )
    with torch.autocast(q.device.type, enabled=False):  # it would round our float32 statistics
        return route.attend(attention)


def _backend(run: Run, options: dict[str, Any]) -> str | None:
    if run is not _run_dispatch:
        return None if run is _run_sdpa else "xformers"
    return chosen_backend(options.get("backend"))


def chosen_backend(of_layer: str | None) -> str | None:
    """The one that the user chose, for this layer or for all, if any."""
    active = attention_dispatch._AttentionBackendRegistry.get_active_backend()[0]
    chosen = attention_dispatch.AttentionBackendName(of_layer or active).value
    return None if chosen == "native" else chosen


def _refuse(route: Route, **features: Any) -> None:
    for feature, is_used in features.items():
        if is_used:
            raise ModelError(
                f"{route.layer.name} uses {feature.replace('_', ' ')}, which diffattn does not "
                "support. Switch that off, or leave the layer out with `layers=`."
            )
