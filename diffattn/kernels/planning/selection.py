"""Choosing the block pairs that get full attention, and approximating the others.

Each variant returns a boolean table of the chosen pairs, and a Tail of stand-ins for the others.
Given the table as `exact`, it computes only the Tail, so backends can be compared on equal pairs.
"""

import math
from typing import Literal, cast, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.kernels.dense import softmax_with_lse
from diffattn.kernels.planning import density_budget, ranking
from diffattn.kernels.planning.blocks import gather, in_chunks, table_rows
from diffattn.kernels.planning.plan import (
    EMPTY,
    Backend,
    BlockedInputs,
    Plan,
    PlanningBackend,
    Sparsity,
    Summaries,
    Tail,
)

Variant = Literal["grouped", "pisa", "pisa-bias"]
VARIANTS = get_args(Variant)
GROUPED = ("grouped", "refined", "adaptive")


def resolve_variant(variant: str, refine: bool, adaptive: bool) -> str:
    """Return the internal variant name for these public settings.

    "grouped" becomes "refined" with `refine`, and "adaptive" with both flags. Others are unchanged.
    """
    if variant != "grouped" or not refine:
        return variant
    return "adaptive" if adaptive else "refined"


def exact_block_count(density: float | Tensor, blocks: int) -> int:
    """Return how many key blocks get full attention at this density, which is at least one."""
    # The epsilon keeps 0.29 * 100 from rounding down to 28.
    return min(blocks, max(1, math.floor(density * blocks + 1e-9)))


def plan_piecewise(
    inputs: BlockedInputs, sparsity: Sparsity, backend: Backend, exact: Tensor | None = None
) -> Plan:
    """Return a Plan of the block pairs that get full attention, and of stand-ins for the rest.

    If the boolean table `exact` is given, it replaces the choice of pairs.
    """
    (q, _, _, queries, keys, _), (rows, columns) = inputs, sparsity.text_blocks
    if rows == queries.shape[2] or columns == keys.shape[2]:
        return Plan(queries, keys, q.new_ones(*queries.shape[:3], keys.shape[2], dtype=torch.bool))
    if sparsity.variant in GROUPED and hasattr(backend, "plan_grouped"):
        return backend.plan_grouped(inputs, sparsity)
    given = None if exact is None else exact[:, :, rows:, columns:]
    picture = inputs._replace(queries=queries[:, :, rows:], keys=keys[:, :, columns:])
    if sparsity.variant in GROUPED:
        exact, tail = _grouped(picture, keys, sparsity, cast(PlanningBackend, backend), given)
    else:
        exact, tail = _pisa(picture, sparsity, backend, given)
    counts = torch.stack([exact[:, :, some].sum((2, 3)) for some in table_rows(exact)]).sum(0)
    densities = counts / exact.shape[2:].numel()
    if rows or columns:
        exact = F.pad(exact, (columns, 0, rows, 0), value=True)
        tail = tail._replace(
            keys=F.pad(tail.keys, (0, 0, columns, 0)),
            values=F.pad(tail.values, (0, 0, columns, 0)),
            log_weights=F.pad(tail.log_weights, (columns, 0, rows, 0), value=-math.inf),
            offsets=None if tail.offsets is None else F.pad(tail.offsets, (0, 0, rows, 0)),
        )
    return Plan(queries, keys, exact, tail, densities=densities)


def _pisa(
    inputs: BlockedInputs, sparsity: Sparsity, backend: Backend, exact: Tensor | None
) -> tuple[Tensor, Tail]:
    """Return the mask of fully computed block pairs, and first-order stand-ins for the others.

    This is PISA (arXiv 2602.01077):
    o = (Σ e_n v_n + Σ_j n_j a_j (v̄_j + s qC/T)) / (Σ e_n + Σ_j n_j a_j),   a_j = exp(s q·k̄_j)
    """
    (q, k, v, queries, keys, scale), (variant, density, *_) = inputs, sparsity
    k_mean, v_mean = backend.moments(k, keys)[0], backend.moments(v, keys)[0]
    counts = (keys != EMPTY).sum(-1).float()[..., None, :]
    if exact is None:
        scores = scale * backend.moments(q, queries)[0] @ k_mean.mT
        if variant == "pisa-bias":
            scores += (_covariance_norms(k, v, keys, k_mean) + 1e-5).log()[..., None, :]
        exact = backend.best(
            scores.masked_fill_(counts == 0, -math.inf), exact_block_count(density, keys.shape[2])
        )
    slope = backend.covariance(k, v, keys, k_mean) / counts.sum(-1, keepdim=True).clamp(min=1)
    return exact, Tail(k_mean, v_mean, torch.where(exact, -math.inf, counts.log()), slope=slope)


def _covariance_norms(k: Tensor, v: Tensor, keys: Tensor, k_mean: Tensor) -> Tensor:
    """Return the norm of each block's key-value covariance, as ‖DᵀV‖² = ⟨DDᵀ, VVᵀ⟩ gives it."""
    squares = []
    for chunk in in_chunks(keys, max(k.shape[3], keys.shape[3])):
        deviations = gather(k, keys[:, :, chunk]).float() - k_mean[:, :, chunk, None]
        values = gather(v, keys[:, :, chunk]).float()
        squares.append(((deviations @ deviations.mT) * (values @ values.mT)).sum((-2, -1)))
    return torch.cat(squares, dim=2).clamp(min=0).sqrt()


def _grouped(
    inputs: BlockedInputs,
    all_keys: Tensor,
    sparsity: Sparsity,
    backend: PlanningBackend,
    exact: Tensor | None,
) -> tuple[Tensor, Tail]:
    """Return the mask of fully computed block pairs, and stand-ins that are exact for mean queries.

    To a query q of block i, whose mean is q̄_i, key block j has the weight
    exp(L_ij + s (q − q̄_i)·k̄_j), where L_ij = ln Σ_{n∈j} exp(s q̄_i·k_n), and the value v̄_j + r_i,
    where r_i is what the mean values miss of q̄_i's output over its approximated blocks.

    To refine is to expand around the head's mean query and not around 0: it weighs the tokens in
    k̄_j and v̄_j, and the value gains s (q − q̄_i) C, where C is the covariance of k and v in blocks.
    """
    q, k, v, queries, keys, scale = inputs
    q_mean, q_variance = backend.moments(q, queries)
    probes = backend.as_multiplied(scale * q_mean, k)
    summaries = _summaries(inputs, all_keys, probes, sparsity.variant, backend)
    k_mean, k_variance, v_mean, slope, _, bounds = summaries
    mass = backend.probe_mass(probes, k, keys)
    if exact is None:
        counts: int | Tensor  # of exact pairs in each head
        if sparsity.variant != "adaptive":
            scores = ranking.within_heads(mass, q_variance, k_variance)
            counts = scores.shape[2] * exact_block_count(sparsity.density, scores.shape[3])
        else:
            scores = ranking.across_heads(inputs, probes, q_variance, summaries, mass, backend)
            if sparsity.tolerance is None:
                counts = density_budget.for_density(scores, sparsity.density)
            else:
                sampled_from = (inputs._replace(keys=all_keys), probes, q_variance, summaries)
                counts = density_budget.for_tolerance(
                    *sampled_from, scores, sparsity.tolerance, backend
                )
        exact = backend.best(scores.flatten(2), counts).view(scores.shape)
        del scores

    mass = mass.masked_fill(exact, -math.inf)
    means_only, total = _averaged(v_mean, mass)
    shifts = torch.where(exact, -math.inf, -total.nan_to_num(neginf=0.0)[..., None])
    offsets = backend.probe_values(probes, k, v, keys, shifts) - means_only
    del shifts  # tables of block pairs are the largest things here
    if slope is not None:
        offsets = offsets - probes @ slope
    return exact, Tail(k_mean, v_mean, (-probes @ k_mean.mT).add_(mass), slope, offsets, bounds)


def _summaries(
    inputs: BlockedInputs, all_keys: Tensor, probes: Tensor, variant: str, backend: PlanningBackend
) -> Summaries:
    """Return statistics of the picture's key blocks. The bounds on values cover the text's too."""
    _, k, v, _, keys, _ = inputs
    if variant == "grouped":
        found = Summaries(*backend.moments(k, keys), backend.moments(v, keys)[0])
    else:
        found = backend.tilted(probes.mean(2, keepdim=True), k, v, keys)
        assert found.slope is not None
        assert found.v_bounds is not None
        text = gather(v, all_keys[:, :, : -keys.shape[2]]).flatten(2, 3).abs()
        bounds = torch.cat([found.v_bounds, text], dim=2).amax(2, keepdim=True)
        found = found._replace(slope=backend.as_multiplied(found.slope, k), v_bounds=bounds)
    k_means, v_means = (backend.as_multiplied(x, k) for x in (found.k_means, found.v_means))
    return found._replace(k_means=k_means, v_means=v_means)


def _averaged(values: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return softmax(logits) @ values and the log-sum-exp, without a full-size temporary."""
    parts = (softmax_with_lse(logits[:, :, rows]) for rows in table_rows(logits))
    means, totals = zip(*((shares @ values, total) for shares, total in parts), strict=True)
    return torch.cat(means, dim=2), torch.cat(totals, dim=2)
