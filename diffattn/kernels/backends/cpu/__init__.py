"""The C++ backend. `planning.plan.Backend` and `PlanningBackend` document its functions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.kernels.backends.cpu import native
from diffattn.kernels.backends.cpu.native import call
from diffattn.kernels.backends.cpu.native import library as library
from diffattn.kernels.planning import int8
from diffattn.kernels.planning.blocks import block_of_each_token, empty_results
from diffattn.kernels.planning.plan import (
    EMPTY,
    BackwardInputs,
    BlockedInputs,
    Filter,
    Plan,
    SampledQueries,
    Summaries,
    Tail,
)

_OVERHANG = 64  # the widest kOverhang of vector.inc


def _multiply(name: str, tensors: list[Tensor | None], number: float, k: Tensor) -> None:
    """Run a C++ kernel that multiplies matrices, with the best instructions for k's dtype."""
    call(name, tensors, number, native.instructions_for(k.dtype))


def as_multiplied(x: Tensor, k: Tensor) -> Tensor:
    is_rounded = native.instructions_for(k.dtype) in native.BFLOAT16_INSTRUCTIONS
    return x.bfloat16().float() if is_rounded else x


@int8.simulating
def attend(q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = empty_results(q, v)
    tail = plan.tail._asdict() if plan.tail else dict.fromkeys(Tail._fields)
    positions, floors, substitute = plan.filter or Filter()
    if substitute is not None:  # it enters as the tail's offsets do
        tail["offsets"] = substitute.expand(*plan.queries.shape[:3], -1)
    limits = [None if positions is None else positions[None, None], floors]
    _multiply("attend", [q, k, v, *plan[:3], *tail.values(), *limits, out, lse], scale, k)
    return out, lse


def gradients(
    q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, upstream: BackwardInputs
) -> tuple[Tensor, Tensor, Tensor]:
    out_gradient, lse, delta = upstream
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    by_query = [q, out_gradient, k, v, plan.queries, plan.keys, plan.exact]
    by_key = [k, v, q, out_gradient, plan.keys, plan.queries, plan.exact.mT]
    call("pull_back", [*by_query, lse, delta, dq, None], scale)
    call("pull_back", [*by_key, lse, delta, dk, dv], scale)
    return dq, dk, dv


def moments(x: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
    means, variances = _floats(x, 2, *blocks.shape[:3], x.shape[3])
    call("moments", [x, blocks, means, variances])
    return means, variances


def covariance(k: Tensor, v: Tensor, blocks: Tensor, k_means: Tensor) -> Tensor:
    sums = _partial_sums(v, blocks, k.shape[3])
    arrays = [k, v, blocks, k_means, sums.flatten(2, 3), *[None] * 5]
    _multiply("covariance", arrays, sums.shape[2], k)
    return sums.sum(2)


def tilted(probe: Tensor, k: Tensor, v: Tensor, blocks: Tensor) -> Summaries:
    k_means, k_variances = _floats(k, 2, *blocks.shape[:3], k.shape[3])
    v_means, v_variances = _floats(v, *blocks.shape[:3], v.shape[3]), _floats(v, *blocks.shape[:3])
    sums, bounds = _partial_sums(v, blocks, k.shape[3]), _partial_sums(v, blocks, 1)[..., 0, :]
    arrays = [k, v, blocks, k_means, sums.flatten(2, 3), probe, k_variances, v_means]
    _multiply("covariance", [*arrays, v_variances, bounds], sums.shape[2], k)
    slope = sums.sum(2) / (blocks != EMPTY).sum((2, 3), keepdim=True).clamp(min=1)
    return Summaries(k_means, k_variances, v_means, slope, v_variances, bounds.amax(2, True))


def best(scores: Tensor, count: int | Tensor) -> Tensor:
    rows = scores.reshape(1, 1, -1, scores.shape[-1]).contiguous()
    counts = rows.new_zeros(scores.shape[:-1], dtype=torch.int32) + count
    chosen = torch.empty_like(rows, dtype=torch.bool)
    call("best", [rows, counts.reshape(1, 1, -1), chosen])
    return chosen.view(scores.shape)


def probe_mass(probes: Tensor, k: Tensor, blocks: Tensor) -> Tensor:
    mass = _floats(k, *probes.shape[:3], blocks.shape[2])
    _multiply("probe", [probes, k, None, blocks, mass, None, None], _parts(blocks), k)
    return mass


def probe_peak(probes: Tensor, k: Tensor, blocks: Tensor) -> Tensor:
    peaks = _floats(k, *probes.shape[:3], blocks.shape[2])
    _multiply("probe", [probes, k, None, blocks, None, None, peaks], _parts(blocks), k)
    return peaks


def probe_values(probes: Tensor, k: Tensor, v: Tensor, blocks: Tensor, shifts: Tensor) -> Tensor:
    sums = _partial_sums(v, blocks, probes.shape[2])
    _multiply("probe", [probes, k, v, blocks, shifts, sums.flatten(2, 3), None], sums.shape[2], k)
    return sums.sum(2)


def own_logits(inputs: BlockedInputs, centres: Tensor) -> Tensor:
    q, k, _, queries, keys, scale = inputs
    table = _floats(k, *queries.shape[:3], keys.shape[2]).fill_(-math.inf)
    columns = block_of_each_token(keys, k.shape[2])
    call("own_logits", [q, k, queries, columns, centres.contiguous(), table], scale)
    return table


def sampled_errors(
    sampled: SampledQueries, k: Tensor, v: Tensor, blocks: Tensor, summaries: Summaries, levels: int
) -> tuple[Tensor, Tensor]:
    rows = torch.cat([sampled.probes, sampled.queries], dim=2)
    norms = _floats(k, *sampled.queries.shape[:3])
    errors = _floats(k, *norms.shape, levels)
    used = (summaries.k_means, summaries.v_means, summaries.slope, summaries.v_bounds)
    tables = [x.contiguous() for x in (*used, sampled.levels.int()) if x is not None]
    _multiply("sampled_errors", [rows, k, v, blocks, *tables, errors, norms], 0, k)
    return errors, norms


def group(x: Tensor, metric: Tensor, order: Tensor, wanted: Tensor, block_size: int) -> Tensor:
    order = order.clone(memory_format=torch.contiguous_format)
    spare = F.pad(metric.flatten(), (0, _OVERHANG))[: metric.numel()].view(metric.shape)
    call("group", [x, spare, order, wanted[..., None]], block_size)
    return order


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _parts(blocks: Tensor) -> int:
    """Return how many tasks share a head's keys. It ignores the thread count, so results repeat."""
    return min(blocks.shape[2], -(-16 // blocks.shape[1]))


def _partial_sums(v: Tensor, blocks: Tensor, rows: int) -> Tensor:
    return _floats(v, *v.shape[:2], _parts(blocks), rows, v.shape[3])
