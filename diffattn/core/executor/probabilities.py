"""The edited probabilities themselves, a few queries at a time."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import (
    HIDDEN,
    AttentionInputs,
    Bias,
    Channels,
    Edit,
    ExtraKeys,
    Forbid,
    Gain,
    Kernel,
    Weight,
    index_of,
)
from diffattn.extend.edits import all_of
from diffattn.kernels.dense import CHUNK_ELEMENTS, softmax_with_lse, widen


def in_chunks(a: AttentionInputs, edits: Sequence[Edit | Forbid]) -> Iterator[tuple[slice, Tensor]]:
    """A few of the scaled queries at a time, with probabilities: (batch, heads, few, keys)."""
    if all_of(Kernel, edits):
        raise SettingError(
            "A processor needs every probability of a sparse layer, which does not compute them. "
            "Separate the two with `layers=` or `during=`."
        )
    queries, extras = a.q.shape[2], all_of(ExtraKeys, edits)
    keys = a.k.shape[2] + sum(extra.k.shape[-2] for extra in extras)
    size = max(1, CHUNK_ELEMENTS // (math.prod(a.q.shape[:2]) * keys))
    for start in range(0, queries, size):
        rows = slice(start, min(start + size, queries))
        parts = [_own_logits(a, edits, rows), *(_extra_logits(a, each, rows) for each in extras)]
        p, lse = softmax_with_lse(logits := torch.cat(parts, -1))
        # Only a hidden key gets 0, and none by underflow, so that the two can be told apart.
        p = p.clamp(min=torch.finfo(p.dtype).tiny) * (logits > lse[..., None] + HIDDEN)
        for weight in all_of(Weight, edits):
            p[..., index_of(weight.keys, p.device)] *= weight.factor
        yield rows, p


def _own_logits(a: AttentionInputs, edits: Sequence[Edit | Forbid], rows: slice) -> Tensor:
    logits = _products(a, a.k, all_of(Channels, edits), rows)
    for gain in all_of(Gain, edits):
        logits[..., index_of(gain.keys, a.k.device)] *= _of(gain.factor, rows)
    for bias in all_of(Bias, edits):
        logits[..., index_of(bias.keys, a.k.device)] += _of(bias.amount, rows)
    for cut in all_of(Forbid, edits):
        inside = (rows.start <= cut.queries) & (cut.queries < rows.stop)
        penalty = torch.where(cut.pairs[:, inside], -math.inf, 0)
        logits[cut.row][:, cut.queries[inside, None] - rows.start, cut.keys] += penalty
    return logits if a.bias is None else logits + _of(a.bias, rows)


def _extra_logits(a: AttentionInputs, extra: ExtraKeys, rows: slice) -> Tensor:
    logits = _products(a, extra.k.to(a.k), [extra.channels] if extra.channels else [], rows)
    biases = [_of(bias, rows) for bias in (extra.query_bias, extra.key_bias) if bias is not None]
    return sum(biases, logits)


def _products(a: AttentionInputs, k: Tensor, terms: Sequence[Channels], rows: slice) -> Tensor:
    products = (widen(_of(term.queries, rows)) @ widen(term.keys).mT for term in terms)
    return sum(products, a.scale * widen(a.q[:, :, rows]) @ widen(k).mT)


def _of(x: Tensor, rows: slice) -> Tensor:
    """Of a tensor that may be the same for all queries."""
    return x if x.shape[-2:-1] in ((), (1,)) else x[..., rows, :]
