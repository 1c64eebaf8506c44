"""A few keys with edited logits, beside attention to all the others. The Triton backend has twins.

logits = s q·k · gain + bias + mask
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.kernels.dense import softmax_with_lse, widen


class Explicit(NamedTuple):
    """Some keys, of which the first `edited` have a column in the tables of gains and biases."""

    places: Tensor  # (keys,), in k
    edited: int = 0
    gain: Tensor | None = None  # broadcasts to (batch, heads, queries, edited), like the bias
    bias: Tensor | None = None
    mask: Tensor | None = None  # the model's, as a term of the logits of all keys, with four axes


def _logits(q: Tensor, k: Tensor, keys: Explicit, scale: float) -> Tensor:
    """(batch, heads, queries, keys), in at least float32."""

    def for_all(table: Tensor, fill: float) -> Tensor:
        table = table.expand(*table.shape[:-1], keys.edited)
        others = len(keys.places) - keys.edited
        return F.pad(table, (0, others), value=fill) if others else table

    result = widen(q) @ (scale * widen(k[:, :, keys.places])).mT
    if keys.gain is not None:
        result = result * for_all(keys.gain, 1.0)
    if keys.bias is not None:
        result = result + for_all(keys.bias, 0.0)
    return result if keys.mask is None else result + keys.mask[..., keys.places]


def _softmax(
    q: Tensor, k: Tensor, keys: Explicit, rest_lse: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The probabilities of [the rest, each of the keys], and the whole row's log-sum-exp."""
    own = _logits(q, k, keys, scale)
    if rest_lse is None:
        return softmax_with_lse(F.pad(own, (1, 0), value=-torch.inf))
    return softmax_with_lse(torch.cat([rest_lse[..., None], own], dim=-1))


def merged_lse(
    q: Tensor, k: Tensor, keys: Explicit, rest_lse: Tensor | None, scale: float
) -> Tensor:
    """The log-sum-exp of these keys and the rest: (batch, heads, queries)."""
    return _softmax(q, k, keys, rest_lse, scale)[1]


def merge(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Explicit,
    rest: tuple[Tensor, Tensor] | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Output and log-sum-exp over these keys and the rest, given those of the rest."""
    p, lse = _softmax(q, k, keys, rest and rest[1], scale)
    p = p.to(rest[0].dtype if rest else v.dtype)
    own = p[..., 1:] @ v[:, :, keys.places].to(p.dtype)
    return ((rest[0] * p[..., :1]).add_(own) if rest else own), lse


def probabilities(q: Tensor, k: Tensor, keys: Explicit, lse: Tensor, scale: float) -> Tensor:
    """Those of any keys, given the whole row's log-sum-exp: (batch, heads, queries, keys)."""
    return share(_logits(q, k, keys, scale), lse)


def share(logits: Tensor, lse: Tensor) -> Tensor:
    """exp(logits − lse), which is 0 in a row without keys."""
    return (logits - lse.nan_to_num(torch.nan, neginf=0.0)[..., None]).exp()
