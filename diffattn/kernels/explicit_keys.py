"""Attention to a few keys whose logits are computed explicitly, so that they can be edited.

logits = s q·k · gain + bias + mask
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.kernels.dense import softmax_with_lse, widen


class ExplicitKeys(NamedTuple):
    """Lists keys whose logits are computed outside the fused kernel, to be changed or read.

    The logits of the first `edited` of these keys are multiplied by `gain`, and `bias` is added.
    """

    positions: Tensor  # (keys,), in k
    edited: int = 0
    gain: Tensor | None = None  # (batch, heads, queries, edited) or 1 on any axis, like the bias
    bias: Tensor | None = None
    mask: Tensor | None = None  # the model's, as a term of the logits of all keys, with four axes


def _logits(q: Tensor, k: Tensor, keys: ExplicitKeys, scale: float) -> Tensor:
    """Return the keys' edited logits in at least float32: (batch, heads, queries, keys)."""

    def for_all(table: Tensor, fill: float) -> Tensor:
        table = table.expand(*table.shape[:-1], keys.edited)
        others = len(keys.positions) - keys.edited
        return F.pad(table, (0, others), value=fill) if others else table

    result = widen(q) @ (scale * widen(k[:, :, keys.positions])).mT
    if keys.gain is not None:
        result = result * for_all(keys.gain, 1.0)
    if keys.bias is not None:
        result = result + for_all(keys.bias, 0.0)
    return result if keys.mask is None else result + keys.mask[..., keys.positions]


def _softmax(
    q: Tensor, k: Tensor, keys: ExplicitKeys, rest_lse: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Return attention probabilities and each query's log-sum-exp over all keys.

    Column 0 is the total probability of the keys outside `keys`, whose log-sum-exp is `rest_lse`.
    One column follows for each of `keys`.
    """
    own = _logits(q, k, keys, scale)
    if rest_lse is None:
        return softmax_with_lse(F.pad(own, (1, 0), value=-torch.inf))
    return softmax_with_lse(torch.cat([rest_lse[..., None], own], dim=-1))


def merged_lse(
    q: Tensor, k: Tensor, keys: ExplicitKeys, rest_lse: Tensor | None, scale: float
) -> Tensor:
    """Return the log-sum-exp over all keys, given `rest_lse` over those outside `keys`."""
    return _softmax(q, k, keys, rest_lse, scale)[1]


def merge(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: ExplicitKeys,
    rest: tuple[Tensor, Tensor] | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Return output and log-sum-exp over all keys. `rest` is that pair for those outside `keys`."""
    p, lse = _softmax(q, k, keys, rest and rest[1], scale)
    p = p.to(rest[0].dtype if rest else v.dtype)
    own = p[..., 1:] @ v[:, :, keys.positions].to(p.dtype)
    return ((rest[0] * p[..., :1]).add_(own) if rest else own), lse


def probabilities(q: Tensor, k: Tensor, keys: ExplicitKeys, lse: Tensor, scale: float) -> Tensor:
    """Return the keys' probabilities (batch, heads, queries, keys), given the log-sum-exp."""
    return share(_logits(q, k, keys, scale), lse)


def share(logits: Tensor, lse: Tensor) -> Tensor:
    """Return exp(logits − lse), or 0 in a row without keys."""
    return (logits - lse.nan_to_num(torch.nan, neginf=0.0)[..., None]).exp()
