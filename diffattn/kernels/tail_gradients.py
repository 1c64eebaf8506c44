"""Differentiating the approximated blocks of piecewise attention, in memory linear in the tokens.

It restates the Tail of `planning.selection`. To a scaled query x of block i, key block j has

    the logit  L_ij + (x − p_i)·k̄_j,      where L_ij = ln Σ_{n∈j} exp(p_i·k_n),
    the value  v̄_j + r_i + (x − p_i) C,   where r_i = Σ_{n∈tail} softmax(p_i·k_n) (v_n − v̄).

The probe p_i is the block's mean query, or 0 for PISA.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from diffattn.kernels.dense import chunk_size, softmax_with_lse
from diffattn.kernels.planning.blocks import gather, scatter
from diffattn.kernels.planning.plan import EMPTY, Plan, Sparsity
from diffattn.kernels.planning.selection import GROUPED

ROWS = 32  # query blocks at once, whose tables are then about as large as q


def tail_gradients(
    qkv: Sequence[Tensor], upstream: Sequence[Tensor], plan: Plan, how: Sparsity, scale: float
) -> list[Tensor]:
    """Return the approximated key blocks' contributions to dq, dk and dv, and a copy of d_out.

    The copy is zero wherever the forward pass clamped the output. `upstream` is (d_out, d_lse, out,
    lse) of the whole attention, including its exactly computed blocks.
    """
    given, q = [x if x.ndim == 4 else x[..., None] for x in (*qkv, *upstream)], qkv[0]
    results = [torch.empty_like(x) for x in given[:4]]
    # A quarter of the heads at a time bounds both the memory and the number of launches.
    step = max(q.shape[1] // 4, chunk_size(4 * q[:, 0].numel(), q.device))
    for start in range(0, q.shape[1], step):
        heads = (slice(None), slice(start, start + step))
        own = Plan(plan.queries[heads], plan.keys[heads], plan.exact[heads])
        slots = [own.queries, own.keys, own.keys, *[own.queries] * 4]
        blocks = (gather(x[heads], each).float() for x, each in zip(given, slots, strict=True))
        for n, found in enumerate(_of_blocks(own, how, scale, *blocks)):
            results[n][heads] = scatter(found, slots[n], given[n][heads])
    return results


def _summaries(
    is_query: Tensor, is_key: Tensor, how: Sparsity, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, ...]:
    """Recompute the block statistics of the approximation, so that they can be differentiated.

    Return each query block's mean, v minus its block's mean, each key block's mean key and mean
    value, the key-value covariance, and the largest absolute value in each channel of v.
    """
    probes = q.sum(3) / is_query.sum(3) * (how.variant in GROUPED)
    picture = probes[:, :, how.text_blocks[0] :]
    tilt = picture.sum(2, keepdim=True) / max(1, picture.shape[2]) * (how.variant != "grouped")
    logits = (tilt @ k.flatten(2, 3).mT).view(is_key.shape).masked_fill(~is_key, -math.inf)
    weights, counts = softmax_with_lse(logits)[0][..., None, :], is_key.sum(3)[..., None, None]
    k_means, v_means = weights @ k, weights @ v
    residuals, v = (v - v_means).flatten(2, 3), v.flatten(2, 3)
    shares = weights.mT * counts / counts.sum(2, keepdim=True).clamp(min=1)
    slope = (shares * k).flatten(2, 3).mT @ residuals * (how.variant != "grouped")
    return probes, residuals, k_means[:, :, :, 0], v_means[:, :, :, 0], slope, v.abs().amax(2, True)


def _of_blocks(plan: Plan, how: Sparsity, scale: float, *blocks: Tensor) -> list[Tensor]:
    """Return dq, dk, dv and d_out as `tail_gradients` does, but laid out by block.

    `blocks` is (q, k, v, d_out, d_lse, out, lse) in that layout, and is overwritten.
    """
    q, k, v, d_out, d_lse, out, lse = blocks
    is_query, is_key = plan.queries[..., None] != EMPTY, plan.keys != EMPTY
    is_key[:, :, : how.text_blocks[1]] = False
    summarise = functools.partial(_summaries, is_query, is_key, how)
    summaries, through_summaries = torch.func.vjp(summarise, q.mul_(scale), k, v)[:2]
    probes, residuals, k_means, v_means, slope, bounds = summaries
    totals = tuple(map(torch.zeros_like, summaries))
    d_probes, d_residuals, d_k_means, d_v_means, d_slope, d_bounds = totals
    keys, hidden = k.flatten(2, 3), torch.where(is_key, 0.0, -math.inf)[:, :, None]
    dq, dk = torch.empty_like(q), torch.zeros_like(keys)
    lse.masked_fill_(~is_query | (lse == -math.inf), math.inf)  # so that its probabilities are 0

    def times(x: Tensor, matrix: Tensor) -> Tensor:
        return (x.flatten(2, 3) @ matrix).unflatten(2, x.shape[2:4])

    def summed(x: Tensor, y: Tensor) -> Tensor:
        return x.flatten(2, 3).mT @ y.flatten(2, 3)

    for start in range(0, q.shape[2], ROWS):
        rows = (slice(None), slice(None), slice(start, start + ROWS))
        p, g, o = probes[rows], d_out[rows], out[rows]
        within, mass = softmax_with_lse((p @ keys.mT).unflatten(3, k.shape[2:4]).add_(hidden))
        mass, steps = mass.masked_fill_(plan.exact[rows], -math.inf), q[rows] - p[..., None, :]
        weights = (within * softmax_with_lse(mass)[0][..., None]).flatten(3)
        offsets = weights @ residuals
        gains = times(steps, slope).add_(offsets[..., None, :])
        logits = times(steps, k_means.mT).add_(mass[..., None, :])
        shares = logits.sub_(lse[rows]).clamp_(max=0).exp_()
        share = shares.sum(-1, keepdim=True)
        if how.variant in ("refined", "adaptive"):
            # A mean of values can touch the bound, but only a gain can carry it beyond.
            clamped = g * ((o.abs() >= bounds[:, :, None]) & (share * gains * o > 0))
            d_bounds += (clamped * o.sign()).sum((2, 3))[:, :, None]
            g -= clamped
        shift = (g * (gains - o)).sum(-1, keepdim=True) + d_lse[rows]
        d_logits, d_gains = times(g, v_means.mT).add_(shift).mul_(shares), share * g
        dq[rows] = times(d_logits, k_means).add_(times(d_gains, slope.mT))
        d_k_means += summed(d_logits, steps)
        d_v_means += summed(shares, g)
        d_slope += summed(steps, d_gains)
        # The probes attend to every key, and so hand every key a gradient through L and r.
        d_offsets = d_gains.sum(3)
        table = (d_offsets @ residuals.mT).sub_((d_offsets * offsets).sum(-1, keepdim=True))
        table = table.mul_(weights).add_(within.mul_(d_logits.sum(3)[..., None]).flatten(3))
        d_probes[rows] = table @ keys - dq[rows].sum(3)
        d_residuals += weights.mT @ d_offsets
        dk += table.mT @ p
    more_dq, more_dk, dv = through_summaries(totals, retain_graph=False)
    return [dq.add_(more_dq).mul_(scale), dk.add_(more_dk.flatten(2, 3)), dv, d_out]
