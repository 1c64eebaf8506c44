"""Replacements for SDPA, `dispatch_attention_fn` and xformers, which hand calls to the hook."""

import functools
import types
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import attention_dispatch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffattn import compat
from diffattn.core.intercept.dispatch import StockCall, attend, run_dispatch, run_sdpa
from diffattn.core.intercept.hook import current


class CatchSDPA(TorchFunctionMode):
    """Redirects every call of SDPA within this context, under whichever name it was imported."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.unflatten:  # torch.compile cannot follow the method from here
            func = torch.unflatten
        return (_sdpa if func is compat.SDPA else func)(*args, **(kwargs or {}))


def swap(value: Any) -> Any:
    """Return an intercepting stand-in for an attention function or its module, else `value`."""
    if value is F.scaled_dot_product_attention:
        return _sdpa
    if value is attention_dispatch.dispatch_attention_fn:
        return _dispatch
    if value is F:
        return _FUNCTIONAL
    if value is attention_dispatch:
        return _view(value, dispatch_attention_fn=_dispatch)
    if isinstance(value, types.ModuleType) and value.__name__ == "xformers":
        return _xformers_view(value)
    return value


def may_bypass_torch(namespace: Mapping[str, Any]) -> bool:
    """Return whether these module globals hold an attention function other than torch's SDPA.

    `CatchSDPA` would miss calls of such a function.
    """
    seen = (F, compat.SDPA) if F.scaled_dot_product_attention is compat.SDPA else ()
    swapped = (value for value in namespace.values() if swap(value) is not value)
    return any(value not in seen for value in swapped)


def _view(module: types.ModuleType, **replaced: Any) -> types.SimpleNamespace:
    return types.SimpleNamespace(**{**vars(module), **replaced})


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
    return attend(StockCall(run_sdpa, query, key, value, attn_mask, options))


_FUNCTIONAL = _view(F, scaled_dot_product_attention=_sdpa)
# In the order in which each function takes them after the mask.
_DISPATCH_OPTIONS = ("dropout_p", "is_causal", "scale", "enable_gqa", "attention_kwargs")
_XFORMERS_OPTIONS = ("p", "scale")


def _dispatch(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *more: Any, **options: Any
) -> Tensor:
    options |= {_DISPATCH_OPTIONS[n]: each for n, each in enumerate(more)}
    q, k, v = [x.transpose(1, 2) for x in (query, key, value)]
    return attend(StockCall(run_dispatch, q, k, v, attn_mask, options)).transpose(1, 2)


@functools.cache
def _xformers_view(xformers: Any) -> types.SimpleNamespace:
    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
        flat = [x if x is None else x.flatten(0, 1) for x in (q, k, v, mask)]
        out = xformers.ops.memory_efficient_attention(*flat, **options)
        return out.unflatten(0, q.shape[:2])

    def run_unfolded(q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        qkv = [x.transpose(1, 2) for x in (q, k, v)]
        return xformers.ops.memory_efficient_attention(*qkv, mask, **options).transpose(1, 2)

    @torch.compiler.disable
    def attention(
        query: Tensor, key: Tensor, value: Tensor, attn_bias: Any = None, *more: Any, **options: Any
    ) -> Tensor:
        options |= {_XFORMERS_OPTIONS[n]: each for n, each in enumerate(more)}
        if current.call is None:
            return xformers.ops.memory_efficient_attention(query, key, value, attn_bias, **options)
        if query.ndim == 4:
            q, k, v = [x.transpose(1, 2) for x in (query, key, value)]
            return attend(StockCall(run_unfolded, q, k, v, attn_bias, options)).transpose(1, 2)
        # diffusers' processors fold the heads into the batch.
        shape = (-1, current.call.hook.layer.module.heads)
        q, k, v = [x.unflatten(0, shape) for x in (query, key, value)]
        mask = None if attn_bias is None else attn_bias.unflatten(0, shape)
        return attend(StockCall(run, q, k, v, mask, options)).flatten(0, 1)

    return _view(xformers, ops=_view(xformers.ops, memory_efficient_attention=attention))
