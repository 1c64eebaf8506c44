"""Passing an intercepted attention call to its generation, with or without torch.compile."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models import attention_dispatch
from torch import Tensor

from diffattn import compat
from diffattn.core.intercept.hook import AttentionHook, current
from diffattn.errors import ModelError
from diffattn.extend import AttentionInputs
from diffattn.kernels.dense import needs_gradient
from diffattn.kernels.planning.blocks import empty_results

_OPERATOR_OPTIONS = ("scale", "backend", "parallel_config")


class StockCall(NamedTuple):
    """Holds a call of the model's own attention function, on (batch, heads, tokens, dim)."""

    run: Callable[..., Tensor]  # run(q, k, v, mask, **options)
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    options: dict[str, Any]


def run_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, **options)


def run_dispatch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """Call diffusers' `dispatch_attention_fn` on tensors of (batch, heads, tokens, dim)."""
    qkv = [x.transpose(1, 2) for x in (q, k, v)]
    return attention_dispatch.dispatch_attention_fn(*qkv, mask, **options).transpose(1, 2)


def attend(stock: StockCall) -> Tensor:
    """Run an intercepted call with the current layer's edits: (batch, heads, queries, dim)."""
    call = current.call
    is_ours, row = (False, None) if call is None else call.count()
    try:
        current.call = None  # attention within this one is not the processor's
        if call is not None and is_ours:
            return _attend_with_edits(call.hook, row, stock)
        return stock.run(stock.q, stock.k, stock.v, stock.mask, **stock.options)
    finally:
        current.call = call


def _attend_with_edits(hook: AttentionHook, row: int | None, stock: StockCall) -> Tensor:
    run, q, k, v, mask, options = stock
    device = q.device.type
    if torch.is_autocast_enabled(device):  # as SDPA would
        q, k, v = [x.to(torch.get_autocast_dtype(device)) for x in (q, k, v)]
    has_others = [name for name in options if name not in _OPERATOR_OPTIONS and options[name]]
    is_plain = not has_others and (mask is None or isinstance(mask, Tensor))
    if not (torch.compiler.is_compiling() and is_plain) or needs_gradient(q, k, v):
        return _attend_eagerly(hook, row, StockCall(run, q, k, v, mask, options))
    backend, is_parallel = options.get("backend"), options.get("parallel_config") is not None
    settings = (options.get("scale"), getattr(backend, "value", backend), is_parallel)
    return _operator(hook.handle, row, run is run_dispatch, q, k, v, mask, *settings)


# To torch.compile all our work is this one operator, so the graph neither breaks nor depends on
# the step. A CUDA graph would replay one step's edits for ever, hence the tag.
@torch.library.custom_op("diffattn::attend", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _operator(
    handle: Tensor,
    row: int | None,
    is_dispatched: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    backend: str | None,
    is_parallel: bool,
) -> Tensor:
    hook, options = AttentionHook.of(handle), dict[str, Any](scale=scale)
    if is_dispatched:
        config = (
            compat.parallel_config(hook.layer.module.processor) if hook and is_parallel else None
        )
        options.update(backend=backend, parallel_config=config)
    run = run_dispatch if is_dispatched else run_sdpa
    out = _attend_eagerly(hook, row, StockCall(run, q, k, v, mask, options))
    return out.transpose(1, 2).contiguous().transpose(1, 2)


@_operator.register_fake
def _(
    handle: Tensor, row: Any, is_dispatched: bool, q: Tensor, k: Tensor, v: Tensor, *_: Any
) -> Tensor:
    return empty_results(q, v)[0]


@torch.compiler.disable
def _attend_eagerly(hook: AttentionHook | None, row: int | None, stock: StockCall) -> Tensor:
    if hook is None or (receiver := hook.receiver()) is None:
        return stock.run(stock.q, stock.k, stock.v, stock.mask, **stock.options)
    unsupported = {
        "dropout": stock.options.get("dropout_p") or stock.options.get("p"),
        "causal attention": stock.options.get("is_causal"),
        "flex attention": not isinstance(stock.mask, Tensor | None),
        "tensors without an axis of heads": stock.q.ndim != 4,
    }
    for feature in filter(unsupported.get, unsupported):
        raise ModelError(
            f"{hook.layer.name} uses {feature}, which diffattn does not support. Switch that off, "
            "or leave the layer out with `layers=`."
        )
    parallel_config = compat.parallel_config(hook.layer.module.processor)
    with torch.autocast(stock.q.device.type, enabled=False):  # it would round our statistics
        return receiver.attend(hook.layer, _inputs_of(stock, row), parallel_config)


def _inputs_of(stock: StockCall, row: int | None) -> AttentionInputs:
    """Convert a stock call to AttentionInputs, with as many key heads as query heads."""
    run, q, k, v, mask, options = stock
    if k.shape[1] != q.shape[1]:  # grouped queries
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    if run is run_dispatch and mask is not None and mask.shape == (len(k), k.shape[2]):
        mask = mask[:, None, None]
    options = dict(options)
    keys_are_sharded = options.pop("parallel_config", None) is not None

    def run_stock(q: Tensor, k: Tensor, v: Tensor, new_mask: Tensor | None) -> Tensor:
        return run(q, k, v, stock.mask if new_mask is mask else new_mask, **options)

    backend = None if run is run_sdpa else "xformers"
    if run is run_dispatch:
        backend = compat.chosen_backend(options.get("backend"))
    scale = options.get("scale") or q.shape[-1] ** -0.5
    return AttentionInputs(q, k, v, mask, scale, run_stock, backend, row, keys_are_sharded)
