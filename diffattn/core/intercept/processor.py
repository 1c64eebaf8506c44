"""Taking over the core call of an attention processor, and nothing else.

Its code runs unchanged, so projections, norms, RoPE and adapters stay its own, and nothing global
is patched. Torch tells us when it calls SDPA. It cannot tell us of diffusers' other backends or of
xformers, so code that may use those runs in a private copy of its module, where they are ours.
diffusers' own processors always do, which spares all their other operations a trip through Python.
"""

import copy
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import (
    AttnProcessor,
    AttnProcessor2_0,
    SlicedAttnProcessor,
)

from diffattn import compat
from diffattn.core.intercept import stock_calls
from diffattn.core.intercept.hook import AttentionHook, ProcessorCall, current
from diffattn.core.intercept.patched_globals import PrivateCopies
from diffattn.errors import ModelError


def _is_diffusers(namespace: Mapping[str, Any]) -> bool:
    return namespace.get("__name__", "").startswith("diffusers.")


copies = PrivateCopies(
    stock_calls.swap, lambda module: _is_diffusers(module) or stock_calls.may_bypass_torch(module)
)


class Intercepted:
    """The base of every wrapped processor."""

    __slots__ = ("diffattn_hook", "diffattn_stock")
    diffattn_hook: AttentionHook
    diffattn_stock: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        return stock_copy(self.diffattn_stock)


def stock_copy(stock: object) -> Any:
    """What `__reduce_ex__` returns so that copies and pickles are of `stock`."""
    warnings.warn(
        "A copy or a pickle of an attached model is the stock model, without diffattn's "
        "processors. Attach them to the copy too.",
        stacklevel=1,
    )
    return copy.copy, (stock,)


def intercepted(stock: Any, hook: AttentionHook) -> Intercepted:
    """A processor like `stock` whose attention goes to `hook`."""
    body = AttnProcessor2_0 if _has_sdpa_twin(stock, hook.layer.module) else stock.__class__
    cls = _intercepting_class(stock.__class__, body, F.scaled_dot_product_attention)
    wrapped: Any = object.__new__(cls)
    # One shared state, so that a backend or adapter scale set meanwhile outlives the wrapper.
    attributes = {"__dict__": stock.__dict__, "diffattn_hook": hook, "diffattn_stock": stock}
    for name, value in attributes.items():
        object.__setattr__(wrapped, name, value)
    return wrapped


def _has_sdpa_twin(stock: Any, module: Any) -> bool:
    """Whether it multiplies matrices by hand, for a result that AttnProcessor2_0 gives too."""
    if type(stock) not in (AttnProcessor, SlicedAttnProcessor):
        return False
    return module.scale_qk and module.norm_q is None and module.spatial_norm is None


@functools.cache
def _intercepting_class(stock: type, body: type, sdpa: object) -> type:
    """`sdpa` only keys the cache: a patched one changes what is copied."""
    run, is_twin = copies.of_class(body).__call__, body is not stock
    is_foreign = not (
        stock.__module__.startswith("diffusers.")
        and _is_diffusers(getattr(stock.__call__, "__globals__", {}))
    )

    @functools.wraps(stock.__call__)  # attention modules filter their keywords by this signature
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        hook = getattr(self, "diffattn_hook", None)  # diffusers may construct a new one
        if is_twin and not torch.compiler.is_compiling() and not _needs_twin(hook, stock):
            return stock.__call__(self, *args, **kwargs)
        outer, call = current.call, None if hook is None else ProcessorCall(hook)
        try:
            current.call = call
            if is_foreign:
                with stock_calls.CatchSDPA():
                    result = run(self, *args, **kwargs)
            else:
                result = run(self, *args, **kwargs)
        finally:
            current.call = outer
        if call is not None and call.attention_calls <= max(0, call.hook.main_call or 0):
            _refuse(call.hook, stock)
        return result

    cls = type(stock.__name__, (copies.of_class(stock), Intercepted), {"__call__": __call__})
    compat.register_like(stock, cls)
    return cls


def _needs_twin(hook: AttentionHook | None, stock: type) -> bool:
    if not (hook and (generation := hook.running()) and generation.active(hook.layer)):
        return False
    generation.note(f"ran SDPA in place of {stock.__name__}", hook.layer)
    return True


@torch.compiler.disable
def _refuse(hook: AttentionHook, stock: type) -> None:
    if (generation := hook.running()) and not generation.may_skip(hook.layer):
        raise ModelError(
            f"The attention of {hook.layer.name} cannot be intercepted: {stock.__name__} calls "
            "neither SDPA, dispatch_attention_fn nor xformers. Use the model's stock processor, "
            "or leave the layer out with `layers=`."
        )
