"""An attention call with its tokens in the order that processors expect, and back."""

from dataclasses import replace

import torch
from torch import Tensor

from diffattn.errors import ModelError
from diffattn.extend import AttentionInputs, ExtraKeys
from diffattn.families.tokens import Order


def in_order(a: AttentionInputs, order: Order) -> tuple[AttentionInputs, list[ExtraKeys]]:
    """A token that is only a key gets a query of zeros. The keys set aside come as an edit."""
    if a.bias is not None and a.bias.shape[2] > 1:
        raise ModelError(
            "This layer's tokens change places, and its mask differs from query to query, which "
            "diffattn cannot follow. Leave the layer out with `layers=`."
        )
    q = _taken(a.q, order.queries.clamp(min=0)) * (order.queries >= 0)[:, None, :, None]
    k, v = _taken(a.k, order.keys), _taken(a.v, order.keys)
    mask = None if a.mask is None else _taken(a.mask[(None,) * (4 - a.mask.ndim)].mT, order.keys).mT
    ordered = replace(a, q=q, k=k, v=v, mask=mask)
    if not len(order.other_keys):
        return ordered, []
    bias = None if a.bias is None else a.bias[..., order.other_keys]
    return ordered, [
        ExtraKeys(a.k[:, :, order.other_keys], a.v[:, :, order.other_keys], key_bias=bias)
    ]


def as_given(out: Tensor, order: Order, queries: int) -> Tensor:
    """The results of the model's own queries, in their own order."""
    return _taken(out, order.queries.argsort(1)[:, -queries:])  # those at -1 sort first


def _taken(x: Tensor, places: Tensor) -> Tensor:
    return torch.take_along_dim(x, places[:, None, :, None], 2)
