"""Checking the Triton programs against the torch backend, once per device and configuration.

Triton's interpreter cannot check bfloat16, so this is the first test that many setups get.
"""

import functools
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from diffattn.kernels import explicit_keys
from diffattn.kernels.backends import torch_backend
from diffattn.kernels.planning import int8, token_grouping
from diffattn.kernels.planning.blocks import TokenOrder, into_blocks, without_masked
from diffattn.kernels.planning.plan import BackwardInputs, BlockedInputs, Filter, Sparsity
from diffattn.kernels.planning.selection import GROUPED, VARIANTS, plan_piecewise

CHECKED_DEVICES = ("cuda",)
# Relative to the result's norm. Rounding stays several times below; a wrong kernel is near 1.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
Results = Iterator[tuple[Any, ...]]  # a name, the Triton backend's tensor and the expected one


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
    "tolerance", "band", "floors", "peaks", "gradients" and "explicit".
    """
    if backend != "cuda" or q.device.type not in CHECKED_DEVICES:
        return None
    return _constant_failure(
        q.device, q.dtype, int(q.shape[3]), int(v.shape[3]), *block_size, feature, precision
    )


@torch.compiler.assume_constant_result
def _constant_failure(*configuration: object) -> str | None:
    """Return why the self-check fails, or None, which torch.compile treats as a constant."""
    return _failure(*configuration)


@functools.cache
def _failure(
    device: torch.device,
    dtype: torch.dtype,
    dim: int,
    value_dim: int,
    query_size: int,
    key_size: int,
    feature: str,
    precision: str,
) -> str | None:
    """Run one configuration's self-check on random inputs. Return why it fails, or None."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(2 * query_size + 3, dim), (4 * key_size + 5, dim), (4 * key_size + 5, value_dim)]
    q, k, v = (torch.randn(1, 2, *shape, generator=generator).to(device, dtype) for shape in shapes)
    try:
        from diffattn.kernels.backends import cuda

        if feature == "explicit":
            results = _explicit_results(cuda, q, k, v)
        else:
            results = _results(cuda, q, k, v, (query_size, key_size), feature, precision)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for name, actual, expected in results:
                size = expected.float().norm().clamp(min=1e-6)
                error = ((actual.float() - expected.float()).norm() / size).item()
                if not error < TOLERANCE[dtype]:
                    return f"its self-check in {dtype} was off by {error:.2g} in {name}"
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel, and not to be remembered
    except Exception as error:  # Triton has no common base class for compiling and launching
        return f"its self-check in {dtype} raised {type(error).__name__}: {str(error).strip():.200}"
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
    if is_piecewise:
        sides = [TokenOrder(x[..., :0], x, size) for x, size in zip(orders, sizes, strict=True)]
        for found, expected in zip(cuda.into_blocks(*sides, key_mask), plan, strict=False):
            yield "the blocks", (found == expected).all(), key_mask.any()
    if feature == "gradients":
        out, lse = theirs
        given = (q, k, v, plan, scale, BackwardInputs(out, lse, out.float().square().sum(-1)))
        yield from zip(("dq", "dk", "dv"), *both("gradients", *given), strict=True)
    if feature == "peaks":
        yield "peaks", *both("probe_peak", q.float(), k, keys)
    if feature:
        yield from zip(("means", "variances"), *both("moments", k, keys), strict=True)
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
    q = inputs.q * torch.tensor([3.0, 0.01]).to(inputs.q)[:, None, None]
    problem = inputs._replace(q=q), Sparsity("adaptive", 0.5, tolerance=tolerance and 0.01)
    found, expected = (plan_piecewise(*problem, x).exact.sum((2, 3)) for x in (cuda, torch_backend))
    yield "the heads' budgets", (found - expected).abs() <= 1, torch.ones_like(found)


def _grouping_results(
    cuda: Any, q: Tensor, k: Tensor, orders: list[Tensor], sizes: tuple[int, int], measure: bool
) -> Results:
    """Yield (name, found, expected) self-checks that Triton and torch group tokens identically.

    The test tokens are well-spaced points on a line, so rounding cannot change their order.
    """
    line = [x.new_zeros(x.shape) for x in (q, k)]
    for x in line:
        x[..., 0] = (torch.arange(x.shape[2], device=x.device) * 7 % 32 - 16) / 16
    problem = (line[0], line[1], orders[0], orders[1], sizes, 1.0 if measure else 1e-3)
    both = (
        cuda.by_content(*problem, measure),
        token_grouping.by_content(*problem, torch_backend, measure),
    )
    for found, expected in zip(*both, strict=True):
        yield "the grouped tokens", found == expected, torch.ones_like(found)


def _explicit_results(cuda: Any, q: Tensor, k: Tensor, v: Tensor) -> Results:
    """Yield (name, Triton result, torch result) for each operation in `explicit_keys`."""
    scale = q.shape[3] ** -0.5
    gain, bias = q[..., :1].float().expand(-1, -1, -1, 3), q[:, :1, :, -1:].float()
    keys = explicit_keys.ExplicitKeys(torch.arange(40, device=k.device) * 3, 3, gain, bias)
    rest = (v[:, :, : q.shape[2]], q[..., 0].float() + 3)
    ours, theirs = (each.merge(q, k, v, keys, rest, scale) for each in (cuda, explicit_keys))
    yield from zip(("the output", "the log-sum-exp"), ours, theirs, strict=True)
    yield "the log-sum-exp alone", cuda.merged_lse(q, k, keys, rest[1], scale), theirs[1]
    given = (q, k, keys, theirs[1], scale)
    yield "the probabilities", cuda.probabilities(*given), explicit_keys.probabilities(*given)


def _filter(feature: str, q: Tensor, k: Tensor, v: Tensor) -> Filter | None:
    if feature == "band":
        return Filter(torch.arange(max(q.shape[2], k.shape[2]), device=q.device) % 3 * 0.8)
    if feature == "floors":  # so low that a pair which rounding moves across them counts for little
        return Filter(None, q.new_full(q.shape[:3], -1).float(), 10 * v[:, :, :1].float())
    return None
