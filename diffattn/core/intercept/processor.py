"""Taking over the core call of a stock attention processor, and nothing else.

The stock code runs unchanged, but in a private copy of its module whose attention functions are
ours. Projections, norms, RoPE and adapters stay diffusers' own, and nothing global is patched.
"""

import functools
from typing import Any

import torch
from diffusers.models.attention_processor import (
    AttnProcessor,
    AttnProcessor2_0,
    SlicedAttnProcessor,
)

from diffattn.core.intercept import stock_calls
from diffattn.core.intercept.hook import Route, Visit, current
from diffattn.core.intercept.private import PrivateCopies
from diffattn.errors import ModelError

copies = PrivateCopies(stock_calls.swap)


class Intercepted:
    """The base of every wrapped processor."""

    __slots__ = ("route", "stock")
    route: Route
    stock: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.stock.__reduce_ex__(4)  # a copy of the model is a stock model


def intercepted(stock: Any, route: Route) -> Intercepted:
    """A processor like `stock` whose attention goes to `route`."""
    body = AttnProcessor2_0 if has_sdpa_twin(stock, route.layer.module) else stock.__class__
    wrapped: Any = object.__new__(_intercepting_class(stock.__class__, body))
    # One shared state, so that a backend or adapter scale set meanwhile outlives the wrapper.
    for name, value in {"__dict__": stock.__dict__, "route": route, "stock": stock}.items():
        object.__setattr__(wrapped, name, value)
    return wrapped


def has_sdpa_twin(stock: Any, module: Any) -> bool:
    """Whether it multiplies matrices by hand, for a result that AttnProcessor2_0 gives too."""
    if type(stock) not in (AttnProcessor, SlicedAttnProcessor):
        return False
    return module.scale_qk and module.norm_q is None and module.spatial_norm is None


@functools.cache
def _intercepting_class(stock: type, body: type) -> type:
    run, is_twin = copies.of_class(body).__call__, body is not stock

    @functools.wraps(stock.__call__)  # attention modules filter their keywords by this signature
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        route = getattr(self, "route", None)  # diffusers may construct a new one
        if is_twin and not torch.compiler.is_compiling() and not (route and route.is_active()):
            return stock.__call__(self, *args, **kwargs)
        outer, visit = current.visit, None if route is None else Visit(route)
        try:
            current.visit = visit
            result = run(self, *args, **kwargs)
        finally:
            current.visit = outer
        if visit is not None and visit.calls <= (visit.route.main_call or 0):
            _refuse(visit.route, stock)
        return result

    return type(stock.__name__, (copies.of_class(stock), Intercepted), {"__call__": __call__})


@torch.compiler.disable
def _refuse(route: Route, stock: type) -> None:
    if route.is_live():
        raise ModelError(
            f"The attention of {route.layer.name} cannot be intercepted: {stock.__name__} calls "
            "neither SDPA, dispatch_attention_fn nor xformers. Use the model's stock processor, "
            "or leave the layer out with `layers=`."
        )
