"""Rewrites of a call's q, k, v and mask: more channels, a simpler mask, another token order."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.errors import ModelError
from diffattn.extend import AttentionInputs, Channels, ExtraKeys
from diffattn.families.token_layout import Order
from diffattn.kernels.dense import dense_attention

ALIGNMENT = 8  # of the head size, for fused kernels


def with_channels(a: AttentionInputs, terms: Sequence[Channels]) -> AttentionInputs:
    """Return the inputs with low-rank terms of the logits appended to q and k as channels.

    This is exact, since s [q, U/√s]·[k, G/√s] = s q·k + U·G.
    """
    qs, ks, root = [a.q], [a.k], a.scale**-0.5
    for term in terms:
        u, g = root * term.queries, root * term.keys
        u_high, g_high = u.to(a.q.dtype), g.to(a.q.dtype)
        pairs = [(u_high, g_high)]
        if a.q.itemsize < min(u.itemsize, g.itemsize):  # what rounding took, to first order
            pairs += [(u - u_high, g_high), (u_high, g - g_high)]
        qs += [u.to(a.q).expand(*a.q.shape[:3], -1) for u, _ in pairs]
        ks += [g.to(a.k).expand(*a.k.shape[:3], -1) for _, g in pairs]
    padding = -sum(q.shape[3] for q in qs) % ALIGNMENT
    q, k = (torch.cat([*xs, xs[0].new_zeros(*xs[0].shape[:3], padding)], 3) for xs in (qs, ks))
    return replace(a, q=q, k=k)


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Return attention's output and log-sum-exp, padding head sizes to suit fused kernels."""
    out, lse = dense_attention(*_equally_wide(q, k, v), bias, scale)
    return out[..., : v.shape[3]], lse


def plain_attention(a: AttentionInputs) -> Tensor:
    """Return the output of torch's own attention, for a call that needs no log-sum-exp."""
    mask = None if a.bias is None else a.bias.to(a.q.dtype)
    out = F.scaled_dot_product_attention(*_equally_wide(a.q, a.k, a.v), mask, scale=a.scale)
    return out[..., : a.v.shape[3]]


def _equally_wide(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if q.shape[3] != v.shape[3]:
        width = -(-max(q.shape[3], v.shape[3]) // ALIGNMENT) * ALIGNMENT
        q, k, v = (
            F.pad(x, (0, width - x.shape[3])) if x.shape[3] < width else x for x in (q, k, v)
        )
    return q, k, v


def with_key_mask(a: AttentionInputs) -> AttentionInputs:
    """Return the inputs with a boolean (queries, keys) padding mask reduced to keys alone.

    This changes the output only at padding tokens. Any other kind of mask is left as it is.
    """
    if a.mask is None or a.mask.dtype != torch.bool or (kept := _outer_factor(a)) is None:
        return a
    return replace(a, mask=kept[:, :, None])


def mask_as_channels(a: AttentionInputs) -> Channels | None:
    """Return a Channels edit equal to the mask if that adds m[query] · m[key], or else None.

    Here m is a vector of zeros and ones, with an entry for each token.
    """
    if a.mask is None or a.mask.dtype == torch.bool or (kept := _outer_factor(a)) is None:
        return None
    column = kept[..., None].float()
    return Channels(column, column, of_words=True)


def _outer_factor(a: AttentionInputs) -> Tensor | None:
    """Return m, (batch, 1, tokens), if the mask is the outer product m ⊗ m, or else None."""
    mask, tokens = a.mask, a.k.shape[2]
    if mask is None or mask.ndim != 4 or mask.shape[1:] != (1, tokens, tokens) or tokens == 1:
        return None
    kept = mask.diagonal(dim1=2, dim2=3)
    if not any(("product", mask.shape, answer) in a.checked for answer in (True, False)):
        # A mask of zeros hides nothing, and would say nothing of the layer's later masks.
        holds = torch.equal(mask, kept[..., None] * kept[:, :, None]) and bool(kept.any())
        a.checked.add(("product", mask.shape, holds))
    return kept if ("product", mask.shape, True) in a.checked else None


def to_token_order(a: AttentionInputs, order: Order) -> tuple[AttentionInputs, list[ExtraKeys]]:
    """Return the inputs with their tokens rearranged by `order`, as processors expect them.

    Also returns a list with an ExtraKeys edit for the keys that `order` leaves out, if any. A token
    that has a key but no query is given a query of zeros.
    """
    if a.bias is not None and a.bias.shape[2] > 1:
        raise ModelError(
            "This layer's tokens change places, and its mask differs from query to query, which "
            "diffattn cannot follow. Leave the layer out with `layers=`."
        )
    q = _take_tokens(a.q, order.queries.clamp(min=0)) * (order.queries >= 0)[:, None, :, None]
    k, v = _take_tokens(a.k, order.keys), _take_tokens(a.v, order.keys)
    mask = (
        None
        if a.mask is None
        else _take_tokens(a.mask[(None,) * (4 - a.mask.ndim)].mT, order.keys).mT
    )
    ordered = replace(a, q=q, k=k, v=v, mask=mask)
    if not len(order.other_keys):
        return ordered, []
    bias = None if a.bias is None else a.bias[..., order.other_keys]
    return ordered, [
        ExtraKeys(a.k[:, :, order.other_keys], a.v[:, :, order.other_keys], key_bias=bias)
    ]


def from_token_order(out: Tensor, order: Order, queries: int) -> Tensor:
    """Return an attention output in the model's token order, undoing `to_token_order`.

    `queries` is how many queries the model had. Those that were added as zeros are dropped.
    """
    return _take_tokens(out, order.queries.argsort(1)[:, -queries:])  # those at -1 sort first


def _take_tokens(x: Tensor, places: Tensor) -> Tensor:
    return torch.take_along_dim(x, places[:, None, :, None], 2)
