"""Dense attention that also returns its log-sum-exp, so that results can be merged exactly."""

import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from diffattn import compat

CHUNK_ELEMENTS = 1 << 22  # on a CPU, whose cache they should fit
FUSED_DEVICES = {"cpu", "cuda"}  # where torch's fused kernels give their log-sum-exp
LOWEST_BIAS = -65504.0  # stands in for -inf on a GPU, as in some versions of SDPA for cuDNN


def chunk_size(per_item: int, device: torch.device) -> int:
    """Return how many items of `per_item` numbers each to work on at once.

    A GPU takes 16 times as many as a CPU, or it would spend its time waiting for launches.
    """
    return max(1, CHUNK_ELEMENTS * (1 if device.type == "cpu" else 16) // per_item)


def softmax_with_lse(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return softmax and log-sum-exp over the last axis. A row of -inf gives zeros and -inf."""
    peak = logits.detach().amax(-1, keepdim=True).nan_to_num(math.nan, neginf=0.0)
    weights = (logits - peak).exp()
    total = weights.sum(-1, keepdim=True)
    safe_total = total.masked_fill(total == 0, 1.0)
    lse = (peak + safe_total.log()).masked_fill(total == 0, -math.inf)
    return weights / safe_total, lse.squeeze(-1)


def merged(*parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Combine (output, log-sum-exp) pairs over disjoint sets of keys into the pair over all."""
    shares, lse = softmax_with_lse(torch.stack([part[1] for part in parts], dim=-1))
    terms = (
        share[..., None] * part[0] for share, part in zip(shares.unbind(-1), parts, strict=True)
    )
    return functools.reduce(torch.add, terms), lse


def widen(x: Tensor) -> Tensor:
    """Convert x to float32, unless its dtype is already as wide."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def needs_gradient(*tensors: Tensor) -> bool:
    """Return whether autograd is recording operations on any of the tensors."""
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, recompute: bool = True
) -> tuple[Tensor, Tensor]:
    """Return attention's output and log-sum-exp, from the fused kernel that SDPA would choose.

    `bias` is added to the logits and broadcasts to (batch, heads, queries, keys). With `recompute`
    a backward pass computes the weights anew and need not hold them, but torch.func cannot do so.
    """
    if k.shape[2] == 0:
        return v.new_zeros(*q.shape[:3], v.shape[3]), widen(q.new_full(q.shape[:3], -math.inf))
    # torch's fused kernels have no gradient for their log-sum-exp.
    can_fuse = q.device.type in FUSED_DEVICES and not needs_gradient(q, k, v)
    mask = aligned(bias, q) if can_fuse and bias is not None else None
    if not can_fuse or (fused := compat.sdpa_with_lse(q, k, v, mask, scale)) is None:
        return _chunked(q, k, v, bias, scale, recompute)
    out, lse = fused
    if bias is None:
        return out, lse
    is_empty = bias.amax(-1) == -math.inf  # for such a row they report finite numbers
    out = out if q.is_cpu else out.masked_fill_(is_empty[..., None], 0)
    return out, lse.masked_fill(is_empty, -math.inf)


def aligned(bias: Tensor, q: Tensor) -> Tensor:
    """Return `bias` in q's dtype, expanded to (batch, heads, queries, keys).

    Its rows are stored at multiples of 16 elements, as the fused CUDA attention kernels require.
    """
    keys, bias = bias.shape[-1], bias if q.is_cpu else bias.clamp(min=LOWEST_BIAS)
    return F.pad(bias.to(q.dtype), (0, -keys % 16))[..., :keys].expand(*q.shape[:3], keys)


def _chunked(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, recompute: bool
) -> tuple[Tensor, Tensor]:
    """Compute attention and its log-sum-exp in plain torch, a few queries at a time."""
    rows = chunk_size(math.prod(k.shape[:3]), k.device)
    keys, values = widen(k).mT, widen(v)

    def attend(chunk: slice) -> tuple[Tensor, Tensor]:
        logits = scale * widen(q[:, :, chunk]) @ keys
        if bias is not None:
            logits = logits + bias.expand(*q.shape[:3], -1)[:, :, chunk]
        weights, lse = softmax_with_lse(logits)
        return (weights @ values).to(v.dtype), lse

    chunks = [slice(start, start + rows) for start in range(0, q.shape[2], rows)]
    if recompute and needs_gradient(q, k, v):
        parts = [checkpoint(attend, chunk, use_reentrant=False) for chunk in chunks]
    else:
        parts = [attend(chunk) for chunk in chunks]
    outs, lses = zip(*parts, strict=True)
    return torch.cat(outs, dim=2), torch.cat(lses, dim=2)
