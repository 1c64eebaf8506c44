"""Terms of low rank in the logits, as further channels of the queries and keys."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.extend import AttentionInputs, Channels
from diffattn.kernels.dense import dense_attention

ALIGNMENT = 8  # of the head size, for fused kernels


def with_channels(a: AttentionInputs, terms: Sequence[Channels]) -> AttentionInputs:
    """s [q, U/√s]·[k, G/√s] = s q·k + U·G."""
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
    """`dense_attention`, kept on the fused kernels, which want q, k and v equally wide."""
    width = v.shape[3]
    if width == q.shape[3]:
        return dense_attention(q, k, v, bias, scale)
    common = -(-max(width, q.shape[3]) // ALIGNMENT) * ALIGNMENT
    q, k, v = (F.pad(x, (0, common - x.shape[3])) if x.shape[3] < common else x for x in (q, k, v))
    out, lse = dense_attention(q, k, v, bias, scale)
    return out[..., :width], lse
