"""The C++ backend. The library knows nothing of torch: it takes pointers and strides."""

import ctypes
import functools
import importlib.util

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.kernels.planning import int8
from diffattn.kernels.planning.blocks import empty_results
from diffattn.kernels.planning.plan import EMPTY, Filter, Plan, Summaries, Tail, Upstream

_OVERHANG = 64  # the widest kOverhang of vector.inc
_DTYPE_CODES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.int32: 3,
    torch.bool: 4,
}


class _Array(ctypes.Structure):
    """`Array` of array.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int64),
        ("shape", ctypes.c_int64 * 4),
        ("stride", ctypes.c_int64 * 4),
    )


@functools.cache
def library() -> ctypes.CDLL | None:
    """The compiled library, or None where diffattn was installed without a compiler."""
    spec = importlib.util.find_spec(f"{__name__}._native")
    try:
        return ctypes.CDLL(spec.origin) if spec else None
    except OSError:
        return None


@functools.cache
def _most_lanes() -> int:
    """Floats in a vector. torch has looked at the processor, and obeys ATEN_CPU_CAPABILITY."""
    return {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)


def _call(name: str, tensors: list[Tensor | None], number: float = 0) -> None:
    arrays = (_Array * len(tensors))()
    for array, x in zip(arrays, tensors, strict=True):
        if x is not None:
            x = x if x.ndim == 4 else x[..., None]
            array.data, array.dtype = x.data_ptr(), _DTYPE_CODES[x.dtype]
            array.shape[:], array.stride[:] = x.shape, x.stride()
    kernel = getattr(library(), f"diffattn_{name}")
    if kernel(arrays, ctypes.c_double(number), torch.get_num_threads(), _most_lanes()):
        raise MemoryError("The C++ attention kernel could not allocate its working memory.")


@int8.simulating
def attend(q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = empty_results(q, v)
    tail: list[Tensor | None] = [*(plan.tail or [None] * len(Tail._fields))]
    positions, floors, substitute = plan.filter or Filter()
    if substitute is not None:  # it enters as the tail's offsets do
        tail[-1] = substitute.expand(*plan.queries.shape[:3], -1)
    limits = [None if positions is None else positions[None, None], floors]
    _call("attend", [q, k, v, *plan[:3], *tail, *limits, out, lse], scale)
    return out, lse


def gradients(
    q: Tensor, k: Tensor, v: Tensor, plan: Plan, scale: float, upstream: Upstream
) -> tuple[Tensor, Tensor, Tensor]:
    out_gradient, lse, delta = upstream
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    by_query = [q, out_gradient, k, v, plan.queries, plan.keys, plan.exact]
    by_key = [k, v, q, out_gradient, plan.keys, plan.queries, plan.exact.mT]
    _call("pull_back", [*by_query, lse, delta, dq, None], scale)
    _call("pull_back", [*by_key, lse, delta, dk, dv], scale)
    return dq, dk, dv


def moments(x: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
    means, variances = _floats(x, 2, *blocks.shape[:3], x.shape[3])
    _call("moments", [x, blocks, means, variances])
    return means, variances


def covariance(k: Tensor, v: Tensor, blocks: Tensor, k_means: Tensor) -> Tensor:
    sums = _partial_sums(v, blocks, k.shape[3])
    _call("covariance", [k, v, blocks, k_means, sums.flatten(2, 3), *[None] * 3], sums.shape[2])
    return sums.sum(2)


def tilted(probe: Tensor, k: Tensor, v: Tensor, blocks: Tensor) -> Summaries:
    k_means, k_variances = _floats(k, 2, *blocks.shape[:3], k.shape[3])
    v_means, sums = _floats(v, *blocks.shape[:3], v.shape[3]), _partial_sums(v, blocks, k.shape[3])
    arrays = [k, v, blocks, k_means, sums.flatten(2, 3), probe, k_variances, v_means]
    _call("covariance", [*arrays], sums.shape[2])
    tokens = (blocks != EMPTY).sum((2, 3), keepdim=True).clamp(min=1)
    return Summaries(k_means, k_variances, v_means, sums.sum(2) / tokens)


def best(scores: Tensor, count: int) -> Tensor:
    rows = scores.reshape(1, 1, -1, scores.shape[-1]).contiguous()
    chosen = torch.empty_like(rows, dtype=torch.bool)
    _call("best", [rows, chosen], count)
    return chosen.view(scores.shape)


def probe_mass(probes: Tensor, k: Tensor, blocks: Tensor) -> Tensor:
    mass = _floats(k, *probes.shape[:3], blocks.shape[2])
    _call("probe", [probes, k, None, blocks, mass, None, None], _parts(blocks))
    return mass


def probe_peak(probes: Tensor, k: Tensor, blocks: Tensor) -> Tensor:
    peaks = _floats(k, *probes.shape[:3], blocks.shape[2])
    _call("probe", [probes, k, None, blocks, None, None, peaks], _parts(blocks))
    return peaks


def probe_values(probes: Tensor, k: Tensor, v: Tensor, blocks: Tensor, shifts: Tensor) -> Tensor:
    sums = _partial_sums(v, blocks, probes.shape[2])
    _call("probe", [probes, k, v, blocks, shifts, sums.flatten(2, 3), None], sums.shape[2])
    return sums.sum(2)


def group(x: Tensor, metric: Tensor, order: Tensor, wanted: Tensor, block_size: int) -> Tensor:
    order = order.clone(memory_format=torch.contiguous_format)
    spare = F.pad(metric.flatten(), (0, _OVERHANG))[: metric.numel()].view(metric.shape)
    _call("group", [x, spare, order, wanted[..., None]], block_size)
    return order


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _parts(blocks: Tensor) -> int:
    """Into how many tasks a head's keys are cut. Threads play no part, so results repeat."""
    return min(blocks.shape[2], -(-16 // blocks.shape[1]))


def _partial_sums(v: Tensor, blocks: Tensor, rows: int) -> Tensor:
    return _floats(v, *v.shape[:2], _parts(blocks), rows, v.shape[3])
