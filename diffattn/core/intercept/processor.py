"""Wrapping a diffusers attention processor, so that only its attention call is taken over.

The processor's code runs unchanged, so projections, norms, RoPE and adapters stay its own, and
nothing global is patched. Torch reports calls of SDPA, but not of diffusers' other backends or of
xformers. So code that may use those runs in a copy of its module, in which they are replaced.
diffusers' own processors always run as copies, which spares their other operations a trip through
Python.
"""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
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
from diffattn.core.intercept.hook import AttentionHook, GenerationSlot, ProcessorCall, current
from diffattn.core.intercept.patched_globals import PatchedCopies
from diffattn.errors import ModelError
from diffattn.extend import Layer
from diffattn.hooks import INSTALLING


def _is_diffusers(namespace: Mapping[str, Any]) -> bool:
    return namespace.get("__name__", "").startswith("diffusers.")


copies = PatchedCopies(
    stock_calls.swap, lambda module: _is_diffusers(module) or stock_calls.may_bypass_torch(module)
)


class Intercepted:
    """Marks a wrapped attention processor, and holds its hook and the stock processor."""

    __slots__ = ("diffattn_hook", "diffattn_stock")
    diffattn_hook: AttentionHook
    diffattn_stock: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        return stock_copy(self.diffattn_stock)


def stock_copy(stock: object) -> Any:
    """Warn, and return a `__reduce_ex__` value by which copying or pickling gives `stock`."""
    warnings.warn(
        "A copy or a pickle of an attached model is the stock model, without diffattn's "
        "processors. Attach them to the copy too.",
        stacklevel=1,
    )
    return copy.copy, (stock,)


def intercepted(stock: Any, hook: AttentionHook) -> Intercepted:
    """Return an attention processor like `stock` whose attention calls go to `hook`."""
    body = AttnProcessor2_0 if _can_use_sdpa(stock, hook.layer.module) else stock.__class__
    cls = _intercepting_class(stock.__class__, body, F.scaled_dot_product_attention)
    wrapped: Any = object.__new__(cls)
    # One shared state, so that a backend or adapter scale set meanwhile outlives the wrapper.
    attributes = {"__dict__": stock.__dict__, "diffattn_hook": hook, "diffattn_stock": stock}
    for name, value in attributes.items():
        object.__setattr__(wrapped, name, value)
    return wrapped


@contextlib.contextmanager
def routed(
    layers: Iterable[Layer], main_call: Callable[[Any], int | None], slot: GenerationSlot
) -> Iterator[None]:
    """Within this context, send this thread's attention in `layers` to the slot's generation.

    Layers that are not yet intercepted are wrapped until the context ends. A module may attend
    several times per forward pass, and `main_call(module)` says which of those calls to edit.
    """
    undo = contextlib.ExitStack()
    try:
        with INSTALLING:
            copies.refresh()
            for layer in layers:
                module = layer.module
                if not isinstance(module.processor, Intercepted):
                    hook = AttentionHook(layer, main_call(module))
                    module.processor = intercepted(module.processor, hook)
                hook = module.processor.diffattn_hook
                undo.callback(_release, module.processor, hook.route.layer, hook.route.slot)
                hook.users, hook.route.layer, hook.route.slot = hook.users + 1, layer, slot
        yield
    finally:
        with INSTALLING:
            undo.close()


def _release(wrapped: Intercepted, layer: Layer, slot: GenerationSlot | None) -> None:
    hook = wrapped.diffattn_hook
    hook.users, hook.route.layer, hook.route.slot = hook.users - 1, layer, slot
    if not (hook.users or hook.owner) and layer.module.processor is wrapped:
        layer.module.processor = wrapped.diffattn_stock


def _can_use_sdpa(stock: Any, module: Any) -> bool:
    """Return whether AttnProcessor2_0 gives the same result as this matmul-based processor."""
    if type(stock) not in (AttnProcessor, SlicedAttnProcessor):
        return False
    return module.scale_qk and module.norm_q is None and module.spatial_norm is None


@functools.cache
def _intercepting_class(stock: type, body: type, sdpa: object) -> type:
    """Return a subclass of the attention processor class `stock` whose attention is intercepted.

    It runs the `__call__` of `body`, which is `stock` or an equivalent class that uses SDPA. `sdpa`
    is the current SDPA function, passed only so that patching it gives a new cache entry.
    """
    run, uses_sdpa_instead = copies.of_class(body).__call__, body is not stock
    is_third_party = not (
        stock.__module__.startswith("diffusers.")
        and _is_diffusers(getattr(stock.__call__, "__globals__", {}))
    )

    @functools.wraps(stock.__call__)  # attention modules filter their keywords by this signature
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        hook = getattr(self, "diffattn_hook", None)  # diffusers may construct a new one
        if uses_sdpa_instead and not torch.compiler.is_compiling() and not _needs_sdpa(hook, stock):
            return stock.__call__(self, *args, **kwargs)
        outer, call = current.call, None if hook is None else ProcessorCall(hook)
        try:
            current.call = call
            if is_third_party:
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


def _needs_sdpa(hook: AttentionHook | None, stock: type) -> bool:
    if not (hook and (generation := hook.generation()) and generation.edits_now(hook.layer)):
        return False
    generation.note(f"ran SDPA in place of {stock.__name__}", hook.layer)
    return True


@torch.compiler.disable
def _refuse(hook: AttentionHook, stock: type) -> None:
    if (generation := hook.generation()) and not generation.may_skip(hook.layer):
        raise ModelError(
            f"The attention of {hook.layer.name} cannot be intercepted: {stock.__name__} calls "
            "neither SDPA, dispatch_attention_fn nor xformers. Use the model's stock processor, "
            "or leave the layer out with `layers=`."
        )
