"""Checking the Triton programs against the torch backend, once per device and configuration.

Triton's interpreter cannot check bfloat16, so this is the first test that many setups get.
"""

import functools
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from diffattn.kernels import backends, explicit
from diffattn.kernels.backends import torch_backend
from diffattn.kernels.planning import grouping, int8
from diffattn.kernels.planning.blocks import Order, into_blocks, without_masked
from diffattn.kernels.planning.plan import Blocked, Filter, Sparsity, Upstream
from diffattn.kernels.planning.selection import GROUPED, VARIANTS, plan_piecewise

CHECKED_DEVICES = ("cuda",)
# Relative to the result's norm. Rounding stays several times below; a wrong kernel is near 1.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
Results = Iterator[tuple[str, Tensor, Tensor]]  # a name, the Triton backend's and the expected


def failure(
    backend: str,
    q: Tensor,
    v: Tensor,
    block_size: tuple[int, int],
    variant: str,
    precision: str = "full",
) -> str | None:
    """What is wrong with the backend for such inputs, or None.

    `variant` is one of piecewise attention, "" for block-sparse, or another feature of a backend:
    "tolerance", "band", "floors", "peaks", "gradients" or "explicit".
    """
    if backend != "cuda" or q.device.type not in CHECKED_DEVICES:
        return None
    return _constant_failure(
        q.device, q.dtype, int(q.shape[3]), int(v.shape[3]), *block_size, variant, precision
    )


@torch.compiler.assume_constant_result
def _constant_failure(*configuration: object) -> str | None:
    return _failure(*configuration)


@functools.cache
def _failure(
    device: torch.device,
    dtype: torch.dtype,
    dim: int,
    value_dim: int,
    query_size: int,
    key_size: int,
    variant: str,
    precision: str,
) -> str | None:
    generator = torch.Generator().manual_seed(0)
    shapes = [(2 * query_size + 3, dim), (4 * key_size + 5, dim), (4 * key_size + 5, value_dim)]
    q, k, v = (torch.randn(1, 2, *shape, generator=generator).to(device, dtype) for shape in shapes)
    if variant == "explicit":
        results = _explicit_results(q, k, v)
    else:
        results = _results(q, k, v, (query_size, key_size), variant, precision)
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for name, actual, expected in results:
                error = (
                    (actual.float() - expected.float()).norm()
                    / expected.float().norm().clamp(min=1e-6)
                ).item()
                if not error < TOLERANCE[dtype]:
                    return f"its self-check in {dtype} was off by {error:.2g} in {name}"
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel, and not to be remembered
    except Exception as error:  # Triton has no common base class for compiling and launching
        return (
            f"its self-check in {dtype} raised {type(error).__name__}: {str(error).strip()[:200]}"
        )
    return None


def _results(
    q: Tensor, k: Tensor, v: Tensor, sizes: tuple[int, int], variant: str, precision: str
) -> Results:
    """Each operation by both backends, on equal inputs, so that rounding cannot change a choice."""
    cuda, scale = cast(Any, backends.named("cuda")), q.shape[3] ** -0.5
    orders = [
        torch.arange(x.shape[2], device=x.device, dtype=torch.int32).flip(0).expand(x.shape[:3])
        for x in (q, k)
    ]
    key_mask = torch.arange(k.shape[2], device=k.device)[None] != (1 if sizes[1] > 1 else -1)
    queries, keys = map(into_blocks, orders, sizes)
    keys = without_masked(keys, key_mask)
    tolerance, variant = (0.5, "adaptive") if variant == "tolerance" else (None, variant)
    is_piecewise = variant in (*VARIANTS, *GROUPED)
    inputs = Blocked(q, k, v, queries, keys, scale)
    sparsity = Sparsity(variant if is_piecewise else "pisa", 0.4, tolerance=tolerance)
    plan = plan_piecewise(inputs, sparsity, torch_backend)
    plan = plan if is_piecewise else plan._replace(tail=None, filter=_filter(variant, q, k, v))
    plan = int8.in_precision(plan, precision, k, torch_backend)
    ours, theirs = cuda.attend(q, k, v, plan, scale), torch_backend.attend(q, k, v, plan, scale)
    yield from zip(("the output", "the log-sum-exp"), ours, theirs, strict=True)
    scores = theirs[1].nan_to_num()
    yield "the best scores", cuda.best(scores, 3) * scores, torch_backend.best(scores, 3) * scores
    if is_piecewise:
        sides = [Order(x[..., :0], x, size) for x, size in zip(orders, sizes, strict=True)]
        for found, expected in zip(cuda.into_blocks(*sides, key_mask), plan, strict=False):
            yield "the blocks", (found == expected).all(), key_mask.any()
    if variant == "gradients":
        out, lse = theirs
        given = (q, k, v, plan, scale, Upstream(out, lse, out.float().square().sum(-1)))
        yield from zip(
            ("dq", "dk", "dv"), cuda.gradients(*given), torch_backend.gradients(*given), strict=True
        )
    if variant == "peaks":
        yield (
            "peaks",
            cuda.probe_peak(q.float(), k, keys),
            torch_backend.probe_peak(q.float(), k, keys),
        )
    if variant:
        yield from zip(
            ("means", "variances"),
            cuda.moments(k, keys),
            torch_backend.moments(k, keys),
            strict=True,
        )
    if variant.startswith("pisa"):
        blocks = (k, v, keys, torch_backend.moments(k, keys)[0])
        yield "the covariance", cuda.covariance(*blocks), torch_backend.covariance(*blocks)
    if variant in GROUPED:
        own = plan_piecewise(inputs, sparsity, cuda)
        if tolerance is None:
            yield "the exact pairs' number", own.exact.sum(), plan.exact.sum()
        twin = plan_piecewise(inputs, sparsity, torch_backend, own.exact)
        found, expected = (cast(Any, each.tail).offsets for each in (own, twin))
        yield "the fitted values", found.sum(0)[..., : v.shape[3]], expected[0]
        yield (
            "the fitted output",
            cuda.attend(q, k, v, own, scale)[0],
            torch_backend.attend(q, k, v, twin, scale)[0],
        )
        yield from _grouping_results(cuda, q, k, orders, sizes, variant == "adaptive")
    if variant == "adaptive":
        yield from _budget_results(inputs, tolerance)


def _budget_results(inputs: Blocked, tolerance: float | None) -> Results:
    """With one head so sharp and one so flat that no rounding changes which gets the budget."""
    q = inputs.q * torch.tensor([3.0, 0.01]).to(inputs.q)[:, None, None]
    problem = inputs._replace(q=q), Sparsity("adaptive", 0.5, tolerance=tolerance and 0.01)
    found, expected = (
        plan_piecewise(*problem, backends.named(name)).exact.sum((2, 3))
        for name in ("cuda", "torch")
    )
    yield "the heads' budgets", (found - expected).abs() <= 1, torch.ones_like(found)


def _grouping_results(
    cuda: Any, q: Tensor, k: Tensor, orders: list[Tensor], sizes: tuple[int, int], measure: bool
) -> Results:
    """On tokens along one line, whose order no rounding changes, and which groups serve best."""
    line = [x.new_zeros(x.shape) for x in (q, k)]
    for x in line:
        x[..., 0] = (torch.arange(x.shape[2], device=x.device) * 7 % 32 - 16) / 16
    problem = (line[0], line[1], orders[0], orders[1], sizes, 1.0 if measure else 1e-3)
    both = cuda.by_content(*problem, measure), grouping.by_content(*problem, torch_backend, measure)
    for found, expected in zip(*both, strict=True):
        yield "the grouped tokens", found == expected, torch.ones_like(found)


def _explicit_results(q: Tensor, k: Tensor, v: Tensor) -> Results:
    cuda, scale = cast(Any, backends.named("cuda")), q.shape[3] ** -0.5
    gain, bias = q[..., :1].float().expand(-1, -1, -1, 3), q[:, :1, :, -1:].float()
    keys = explicit.Explicit(torch.arange(40, device=k.device) * 3, 3, gain, bias)
    rest = (v[:, :, : q.shape[2]], q[..., 0].float() + 3)
    ours, theirs = (each.merge(q, k, v, keys, rest, scale) for each in (cuda, explicit))
    yield from zip(("the output", "the log-sum-exp"), ours, theirs, strict=True)
    yield "the log-sum-exp alone", cuda.merged_lse(q, k, keys, rest[1], scale), theirs[1]
    given = (q, k, keys, theirs[1], scale)
    yield "the probabilities", cuda.probabilities(*given), explicit.probabilities(*given)


def _filter(variant: str, q: Tensor, k: Tensor, v: Tensor) -> Filter | None:
    if variant == "band":
        return Filter(torch.arange(max(q.shape[2], k.shape[2]), device=q.device) % 3 * 0.8)
    if variant == "floors":  # so low that a pair which rounding moves across them counts for little
        return Filter(None, q.new_full(q.shape[:3], -1).float(), 10 * v[:, :, :1].float())
    return None
