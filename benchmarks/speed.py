"""Speed and memory on random tensors, each result first checked against the float64 reference."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import peers, reference
from benchmarks.measure import DEVICE, DTYPE, ON_GPU, Work, extra_bytes, peak_flops, race, table
from diffattn.kernels import backends, block_sparse_attention, piecewise_attention
from diffattn.kernels.planning.blocks import into_blocks
from diffattn.kernels.planning.plan import BlockedInputs, Sparsity
from diffattn.kernels.planning.selection import exact_block_count, plan_piecewise

TOLERANCE = 1e-4 if torch.float32 == DTYPE else 2e-2  # of a block's output, relative to its norm

# What `Piecewise()` passes on a GPU, and on a CPU from 16,384 tokens on.
DEFAULT: dict[str, Any] = {"block_size": (128, 64)}


class Problem(NamedTuple):
    tokens: int
    heads: int
    dim: int
    density: float = 1 / 8
    block_size: tuple[int, int] = (128, 64) if ON_GPU else (64, 64)  # of the other kernels


def targets() -> list[Problem]:
    if not ON_GPU:
        return [Problem(tokens, 2, dim) for tokens in (16_384, 32_760) for dim in (64, 128)]
    return [Problem(32_760, 12, 128), Problem(75_600, 40, 128)]


def longest() -> list[Problem]:
    return [Problem(118_800, *((12, 128) if ON_GPU else (1, 64)))]


def sweep() -> list[Problem]:
    heads, dim = (12, 128) if ON_GPU else (1, 64)
    lengths = [Problem(tokens, heads, dim) for tokens in (4_096, 32_760, 75_600)]
    return lengths + [Problem(16_384, heads, dim, 1 / n) for n in (32, 16, 8, 4, 2)]


def inputs(problem: Problem) -> list[Tensor]:
    """In the layout of a transformer: tokens before heads."""
    torch.manual_seed(0)
    shape = (1, problem.tokens, problem.heads, problem.dim)
    return [torch.randn(shape, device=DEVICE, dtype=DTYPE).transpose(1, 2) for _ in range(3)]


def run(title: str, problems: list[Problem]) -> None:
    peak = peak_flops()
    rows = (_row(each, peak) for each in problems)
    table(f"{title} (matrix-product peak: {peak / 1e9:,.0f} GFLOP/s)", rows)


def profile() -> None:
    """Where one call of the first target spends its time, when it forms its blocks."""
    q, k, v = inputs(targets()[0])
    call = functools.partial(piecewise_attention, q, k, v, **DEFAULT)
    call()
    with torch.profiler.profile() as profiler:
        call().sum().item()
    own_time = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
    print(profiler.key_averages().table(own_time, 25, max_name_column_width=30), flush=True)


def _row(problem: Problem, peak: float) -> dict[str, str]:
    tokens, heads, dim, density, size = problem
    q, k, v = inputs(problem)
    scores = torch.rand(1, heads, *(math.ceil(tokens / side) for side in size), device=DEVICE)
    best = scores.topk(exact_block_count(density, scores.shape[3])).indices
    mask = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)

    piecewise = functools.partial(piecewise_attention, q, k, v, density, **DEFAULT)
    pisa = functools.partial(piecewise, variant="pisa", block_size=size)
    block_sparse = functools.partial(block_sparse_attention, q, k, v, mask, size)
    groups: dict[object, list[Tensor]] = {}
    ours: dict[str, Work] = {
        "block-sparse": block_sparse,
        "piecewise": piecewise,
        "piecewise, blocks kept": functools.partial(piecewise, groups=groups),
        "pisa": pisa,
    }
    if ON_GPU:
        ours["blocks kept, int8"] = functools.partial(piecewise, groups=groups, precision="int8")
    refined = problem._replace(block_size=DEFAULT["block_size"])
    flex, dense = peers.flex(q, k, v, mask, size), peers.dense(q, k, v)
    masked: list[peers.Peer] = [block_sparse, *flex.values()]
    deviation = max(
        *(_masked_deviation(each(), q, k, v, mask, size) for each in masked),
        _piecewise_deviation(
            piecewise(groups=groups), q, k, v, refined, "adaptive", *groups.values()
        ),
        _piecewise_deviation(pisa(), q, k, v, problem, "pisa"),
    )
    if not deviation < TOLERANCE:
        raise SystemExit(f"{problem} is off the reference by {deviation:.2g}, so it is not timed.")

    seconds = race({**dense, **flex, **ours}, rounds=5 if tokens < 50_000 else 3)
    baseline = min(dense, key=seconds.__getitem__)
    useful_flops = 4 * dim * heads * tokens**2 * mask.float().mean().item()
    memory = max(extra_bytes(ours[name]) for name in ("block-sparse", "piecewise", "pisa"))
    row = {"tokens × heads × d": f"{tokens:,} × {heads} × {dim}", "density": f"1/{1 / density:.0f}"}
    if ON_GPU:
        row["fastest dense"] = baseline
    row["dense"] = f"{1000 * seconds[baseline]:,.{int(ON_GPU)}f} ms"
    others = [name for name in seconds if name not in dense or name == "xformers"]
    row |= {name: f"{seconds[baseline] / seconds[name]:.2f}×" for name in others}
    if flex:
        row["block-sparse / flex"] = f"{seconds['flex'] / seconds['block-sparse']:.2f}×"
    return row | {
        "share of peak": f"{useful_flops / seconds['block-sparse'] / peak:.0%}",
        "memory / qkv": f"{memory / (3 * q.nbytes):.2f}",
        "off reference": f"{deviation:.0e}",
    }


def _relative(actual: Tensor, expected: Tensor) -> float:
    return ((actual.cpu() - expected).norm() / expected.norm()).nan_to_num(math.inf).item()


def _masked_deviation(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, size: tuple[int, int]
) -> float:
    """On the last head's last block of queries, which is the ragged one."""
    rows = slice((mask.shape[2] - 1) * size[0], None)
    allowed = mask[0, -1, -1].repeat_interleave(size[1])[: k.shape[2]]
    head = (q[0, -1, rows].cpu(), k[0, -1].cpu(), v[0, -1].cpu(), allowed.cpu())
    return _relative(out[0, -1, rows], reference.attention(*head, q.shape[3] ** -0.5)[0])


def _piecewise_deviation(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    problem: Problem,
    variant: str,
    orders: list[Tensor] | None = None,
) -> float:
    """The same, for the kernel's own choice of blocks: among so many, rounding breaks near-ties."""
    scale, size = problem.dim**-0.5, problem.block_size
    orders = orders or [torch.arange(problem.tokens).expand(q.shape[:3])] * 2
    blocks = [into_blocks(order.to(DEVICE), side) for order, side in zip(orders, size, strict=True)]
    backend = backends.get(backends.for_device(None, DEVICE))
    inputs = BlockedInputs(q, k, v, blocks[0], blocks[1], scale)
    plan = plan_piecewise(inputs, Sparsity(variant, problem.density), backend)
    *others, rows = reference.runs(orders[0][0, -1].tolist(), size[0])
    key_blocks = reference.runs(orders[1][0, -1].tolist(), size[1])
    q, k, v = (x[0, -1].cpu().double() for x in (q, k, v))
    # The other blocks of queries matter only by their mean, so one exact row stands for them.
    q = torch.cat([q[rows], q[torch.tensor(others)].mean((0, 1))[None]])
    query_blocks = [list(range(len(rows))), *[[len(rows)]] * len(others)]
    selection: list[Any] = [plan.exact[0, -1, -1].nonzero().flatten().tolist()]
    selection += [range(len(key_blocks))] * len(others)
    head = reference.Head((q, k, v), (query_blocks, key_blocks), scale, variant)
    return _relative(out[0, -1, rows], head.output(*head.terms(selection))[0][:-1])
