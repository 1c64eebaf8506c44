"""Predicting the error that each pair of blocks would cause if it were approximated.

Attending fully where the predicted error is largest is the idea of SVG-EAR (arXiv 2603.08982).
"""

import math

import torch
from torch import Tensor

from diffattn.kernels.planning.blocks import table_rows
from diffattn.kernels.planning.plan import EMPTY, BlockedInputs, PlanningBackend, Summaries

# How far the variance of a block's logits flattens its mean query's attention.
TEMPERING = 0.2


def within_heads(mass: Tensor, q_variances: Tensor, k_variances: Tensor) -> Tensor:
    """Return ln (attention share × variance of logits) per block pair, to rank within one head.

    `mass` is the log-sum-exp of each query block's mean over each key block.
    """
    scores = (q_variances @ k_variances.mT).add_(1e-30).log_()
    return _with_best_of_rows(scores.add_(mass).sub_(mass.logsumexp(-1, keepdim=True)))


def across_heads(
    inputs: BlockedInputs,
    probes: Tensor,
    q_variances: Tensor,
    summaries: Summaries,
    mass: Tensor,
    backend: PlanningBackend,
) -> Tensor:
    """Return the log squared error expected from approximating each block pair.

    The squared error is (attention share)² × variance of the logits × variance of the values. The
    share is that of the query block's mean (`probes`), from its log-sum-exps in `mass`. It is made
    more uniform where the block's queries differ much. The mean misses a token's attention to
    itself, so that attention replaces the share if it is larger.
    """
    k_means, k_variances, v_means, _, v_variances, _ = summaries
    assert v_variances is not None
    q_variances = inputs.scale**2 * q_variances
    sizes = (inputs.keys != EMPTY).sum(-1)[:, :, None]
    weights = sizes / sizes.sum(-1, keepdim=True).clamp(min=1)
    all_keys = weights @ (k_variances + (k_means - weights @ k_means).square())
    temperatures = (1 + TEMPERING * q_variances @ all_keys.mT).sqrt()

    def log_errors(rows: slice) -> Tensor:
        log_shares = (mass[:, :, rows] / temperatures[:, :, rows]).log_softmax(-1)
        shares = log_shares.nan_to_num_(-math.inf, neginf=-math.inf).exp()
        centres, outputs = shares @ k_means, shares @ v_means

        if inputs.q.shape[2] == inputs.k.shape[2]:
            # To first order, a query's log-sum-exp is its probe's plus (q − probe)·centre.
            totals = mass[:, :, rows].logsumexp(-1) - (probes[:, :, rows] * centres).sum(-1)
            own = backend.own_logits(inputs._replace(queries=inputs.queries[:, :, rows]), centres)
            log_shares = torch.fmax(log_shares, own.sub_(totals[..., None]).clamp_(max=0), out=own)

        spreads = (outputs @ v_means.mT).mul_(-2).add_(outputs.square().sum(-1, keepdim=True))
        spreads.add_(v_means.square().sum(-1)[:, :, None]).clamp_(min=0)
        spreads.add_(v_variances[:, :, None]).mul_(q_variances[:, :, rows] @ k_variances.mT)
        return spreads.add_(1e-30).log_().add_(log_shares, alpha=2)

    scores = torch.empty_like(mass)
    for rows in table_rows(mass):
        scores[:, :, rows] = log_errors(rows)
    return _with_best_of_rows(scores)


def _with_best_of_rows(scores: Tensor) -> Tensor:
    """Give each query block's best key block an infinite score, so that it is always exact."""
    scores.nan_to_num_(-math.inf)
    return scores.scatter_(-1, scores.argmax(-1, keepdim=True), math.inf)
