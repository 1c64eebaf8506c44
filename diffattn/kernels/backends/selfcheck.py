"""Checking the sparse Triton programs against the torch backend, once per device and configuration.

Triton's interpreter cannot check bfloat16, so this is the first test that many setups get. The
inputs are short, and are made to launch every variant of the programs that the real ones can.
"""

import contextvars
import functools
from typing import Any, cast

import torch
from torch import Tensor

from diffattn.kernels.backends import comparing, torch_backend
from diffattn.kernels.backends.comparing import Results
from diffattn.kernels.planning import int8, token_grouping
from diffattn.kernels.planning.blocks import into_blocks, without_masked
from diffattn.kernels.planning.plan import BackwardInputs, BlockedInputs, Filter, Sparsity
from diffattn.kernels.planning.selection import GROUPED, VARIANTS, plan_piecewise

Layout = tuple[int, tuple[int, ...]]  # the head size, and 8 for each stride that 16 does not divide


def failure(
    backend: str,
    q: Tensor,
    v: Tensor,
    block_size: tuple[int, int],
    feature: str,
    precision: str = "full",
) -> str | None:
    """Return why the backend fails its self-check on inputs like q and v, or None if it passes.

    `feature` is a variant of piecewise attention, "" for block-sparse attention, or one of
    "tolerance", "band", "floors", "peaks" and "gradients".
    """
    if backend != "cuda" or q.device.type not in comparing.CHECKED_DEVICES:
        return None
    # torch.compile needs constants here, and branches turn its symbolic sizes into such.
    layouts = [(int(x.shape[3]), tuple(8 if n % 16 else 0 for n in x.stride()[:3])) for x in (q, v)]
    pairs = (q.shape[2] // block_size[0] + 2) * (v.shape[2] // block_size[1] + 2)
    length = "long" if q.shape[2] > 1024 or v.shape[2] > 1024 or pairs > 1024 else "short"
    return _constant_failure(q.device, q.dtype, *layouts, block_size, length, feature, precision)


@torch.compiler.assume_constant_result
def _constant_failure(*configuration: Any) -> str | None:
    """Return why the self-check fails, or None, which torch.compile treats as a constant."""
    return _failure(*configuration)


@functools.cache
def _failure(
    device: torch.device,
    dtype: torch.dtype,
    q_layout: Layout,
    v_layout: Layout,
    sizes: tuple[int, int],
    length: str,
    feature: str,
    precision: str,
) -> str | None:
    """Run one configuration's self-check on random inputs. Return why it fails, or None."""
    from diffattn.kernels.backends import cuda

    generator = torch.Generator().manual_seed(0)

    def random(tokens: int, layout: Layout) -> Tensor:
        shape, strides = (1, 2, tokens, layout[0]), [1]
        for size, gap in zip(shape[:0:-1], layout[1][::-1], strict=True):
            strides.insert(0, -(-size * strides[0] // 16) * 16 + gap)
        x = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return x.copy_(torch.randn(shape, generator=generator))

    q = random(2 * sizes[0] + 3, q_layout)
    k, v = (random(4 * sizes[1] + 5, layout) for layout in (q_layout, v_layout))
    for least in cuda.tiling.SELECTIONS if length == "long" else (0,):
        context = contextvars.copy_context()
        context.run(cuda.tiling.least_selection.set, least)
        results = _results(cuda, q, k, v, sizes, feature, precision)
        if reason := context.run(comparing.mismatch, results, device, dtype):
            return reason
    return None


def _results(
    cuda: Any, q: Tensor, k: Tensor, v: Tensor, sizes: tuple[int, int], feature: str, precision: str
) -> Results:
    """Yield each operation's result on Triton and on torch, which are given the same inputs."""
    scale = q.shape[3] ** -0.5
    orders = [
        torch.arange(x.shape[2], device=x.device, dtype=torch.int32).flip(0).expand(x.shape[:3])
        for x in (q, k)
    ]
    key_mask = torch.arange(k.shape[2], device=k.device)[None] != (1 if sizes[1] > 1 else -1)
    queries, keys = map(into_blocks, orders, sizes)
    keys = without_masked(keys, key_mask)
    tolerance, feature = (0.5, "adaptive") if feature == "tolerance" else (None, feature)
    is_piecewise = feature in (*VARIANTS, *GROUPED)
    inputs = BlockedInputs(q, k, v, queries, keys, scale)
    sparsity = Sparsity(feature if is_piecewise else "pisa", 0.4, tolerance=tolerance)
    plan = plan_piecewise(inputs, sparsity, torch_backend)
    plan = plan if is_piecewise else plan._replace(tail=None, filter=_filter(feature, q, k, v))
    plan = int8.in_precision(plan, precision, k, torch_backend)

    def both(operation: str, *arguments: Any) -> list[Any]:
        return [getattr(each, operation)(*arguments) for each in (cuda, torch_backend)]

    ours, theirs = both("attend", q, k, v, plan, scale)
    yield from zip(("the output", "the log-sum-exp"), ours, theirs, strict=True)
    scores = theirs[1].nan_to_num()
    yield "the best scores", *(chosen * scores for chosen in both("best", scores, 3))
    if feature == "gradients":
        out, lse = theirs
        given = (q, k, v, plan, scale, BackwardInputs(out, lse, out.float().square().sum(-1)))
        yield from zip(("dq", "dk", "dv"), *both("gradients", *given), strict=True)
    if feature == "peaks":
        yield "peaks", *both("probe_peak", q.float(), k, keys)
    for x in (k, v):
        yield from zip(("means", "variances"), *both("moments", x, keys), strict=True)
    if feature.startswith("pisa"):
        yield "the covariance", *both("covariance", k, v, keys, torch_backend.moments(k, keys)[0])
    if feature in GROUPED:
        own = plan_piecewise(inputs, sparsity, cuda)
        if tolerance is None:
            yield "the exact pairs' number", own.exact.sum(), plan.exact.sum()
        same_pairs = plan_piecewise(inputs, sparsity, torch_backend, own.exact)
        found, expected = (cast(Any, each.tail).offsets for each in (own, same_pairs))
        yield "the fitted values", found.sum(0)[..., : v.shape[3]], expected[0]
        expected = torch_backend.attend(q, k, v, same_pairs, scale)[0]
        yield "the fitted output", cuda.attend(q, k, v, own, scale)[0], expected
        yield from _grouping_results(cuda, q, k, orders, sizes, feature == "adaptive")
    if feature == "adaptive":
        yield from _budget_results(cuda, inputs, tolerance)


def _budget_results(cuda: Any, inputs: BlockedInputs, tolerance: float | None) -> Results:
    """Yield a self-check that Triton and torch compute equally many block pairs per head, ±1.

    It is a (name, found, expected) triple. One head's attention is made sharp and the other's flat.
    """
    sharpness = torch.tensor([3.0, 0.01]).to(inputs.q)[:, None, None]
    inputs = inputs._replace(q=_zeros_like(inputs.q).addcmul_(inputs.q, sharpness))
    for density in (0.5,) if tolerance else (0.5, inputs.q.new_full((1,), 0.5).float()):
        problem = inputs, Sparsity("adaptive", density, tolerance=tolerance and 0.01)
        found, expected = (
            plan_piecewise(*problem, x).exact.sum((2, 3)) for x in (cuda, torch_backend)
        )
        yield "the heads' budgets", (found - expected).abs() <= 1, torch.ones_like(found)


def _grouping_results(
    cuda: Any, q: Tensor, k: Tensor, orders: list[Tensor], sizes: tuple[int, int], measure: bool
) -> Results:
    """Yield (name, found, expected) self-checks that Triton and torch group tokens identically.

    The test tokens are well-spaced points on a line, so rounding cannot change their order.
    """
    line = [_zeros_like(x) for x in (q, k)]
    for x in line:
        x[..., 0] = (torch.arange(x.shape[2], device=x.device) * 7 % 32 - 16) / 16
    problem = (line[0], line[1], orders[0], orders[1], sizes, 1.0 if measure else 1e-3)
    both = (
        cuda.by_content(*problem, measure),
        token_grouping.by_content(*problem, torch_backend, measure),
    )
    for found, expected in zip(*both, strict=True):
        yield "the grouped tokens", found == expected, torch.ones_like(found)


def _zeros_like(x: Tensor) -> Tensor:
    """Return zeros with x's shape and strides. torch's own would close the gaps between rows."""
    return x.new_empty_strided(x.shape, x.stride()).zero_()


def _filter(feature: str, q: Tensor, k: Tensor, v: Tensor) -> Filter | None:
    if feature == "band":
        return Filter(torch.arange(max(q.shape[2], k.shape[2]), device=q.device) % 3 * 0.8)
    if feature == "floors":  # so low that a pair which rounding moves across them counts for little
        return Filter(None, q.new_full(q.shape[:3], -1).float(), 10 * v[:, :, :1].float())
    return None
