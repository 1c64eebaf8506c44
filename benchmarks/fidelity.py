"""Approximation error against speed, on real tensors."""

import functools
import operator
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import tensors
from benchmarks.measure import DEVICE, DTYPE, machine, race, table
from benchmarks.tensors import Sample
from diffattn.kernels import block_sparse_attention, piecewise_attention
from diffattn.kernels.planning.blocks import tile_order
from diffattn.kernels.planning.selection import exact_block_count

Method = Callable[[Sample, float], Tensor]
DENSITIES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)


class Point(NamedTuple):
    errors: list[float]  # ‖out − dense‖ / ‖dense‖, for each head of each sample
    speed: float  # as a multiple of dense


def _piecewise(s: Sample, density: float, **settings: Any) -> Tensor:
    return piecewise_attention(
        s.q, s.k, s.v, density, grid=s.grid, exact_keys=s.text, exact_queries=s.text, **settings
    )


def _dropping(s: Sample, density: float) -> Tensor:
    """PISA's tiles and ranking, with the other blocks left out."""
    order = tile_order(s.grid, 64).to(DEVICE)
    q, k, v = (x[:, :, order] for x in (s.q, s.k, s.v))
    scores = q.unflatten(2, (-1, 64)).mean(3) @ k.unflatten(2, (-1, 64)).mean(3).mT
    best = scores.topk(exact_block_count(density, scores.shape[3])).indices
    mask = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)
    return block_sparse_attention(q, k, v, mask)[:, :, order.argsort()]


def _measure(
    samples: Sequence[Sample], methods: dict[str, Method], densities: Sequence[float]
) -> dict[tuple[str, float], Point]:
    samples = [
        s._replace(q=s.q.to(DEVICE, DTYPE), k=s.k.to(DEVICE, DTYPE), v=s.v.to(DEVICE, DTYPE))
        for s in samples
    ]
    cases = [(name, density) for density in densities for name in methods]
    errors: dict[tuple[str, float], list[float]] = {case: [] for case in cases}
    seconds = dict.fromkeys(["dense", *map(str, cases)], 0.0)
    for s in samples:
        exact = F.scaled_dot_product_attention(s.q.float(), s.k.float(), s.v.float())
        calls = {case: functools.partial(methods[case[0]], s, case[1]) for case in cases}
        for case, call in calls.items():
            errors[case] += (
                ((call() - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3))).flatten().tolist()
            )
        dense = functools.partial(F.scaled_dot_product_attention, s.q, s.k, s.v)
        rounds = 3 if len(densities) == 1 else 1
        for name, took in race(
            {"dense": dense, **{str(c): call for c, call in calls.items()}}, rounds
        ).items():
            seconds[name] += took
    return {case: Point(errors[case], seconds["dense"] / seconds[str(case)]) for case in cases}


def _against_pisa(
    title: str, samples: Sequence[Sample], methods: dict[str, Method], density: float
) -> None:
    points = _measure(samples, methods, [density])
    pisa = points["pisa", density]
    rows = [
        {
            "method": name,
            "mean error": f"{statistics.mean(errors):.4f}",
            "error / PISA's": f"{sum(errors) / sum(pisa.errors):.2f}",
            "heads worse": f"{sum(map(operator.gt, errors, pisa.errors))} of {len(errors)}",
            "speed / dense": f"{speed:.2f}×",
            "time / PISA's": f"{pisa.speed / speed:.2f}",
        }
        for (name, _), (errors, speed) in points.items()
    ]
    table(f"{title}, density 1/{1 / density:.0f}", rows)


METHODS: dict[str, Method] = {
    "dropping": _dropping,
    "pisa": functools.partial(_piecewise, variant="pisa"),
    "refined": functools.partial(_piecewise, refine=True),
}


def on_dinov2(split: str) -> None:
    wide = functools.partial(_piecewise, block_size=(128, 64))
    others: dict[str, Method] = {
        "not refined": _piecewise,
        "refined, 128×64": functools.partial(wide, refine=True),
        "refined, 128×64, int8": functools.partial(wide, refine=True, precision="int8"),
        "not refined, 128×64": wide,
        "dense, int8": lambda s, _: _piecewise(s, 1, variant="pisa", precision="int8"),
    }
    _against_pisa(f"DINOv2, {split} split", list(tensors.dinov2(split)), METHODS | others, 1 / 8)


def on_demo(split: str) -> None:
    methods: dict[str, Method] = {
        "pisa": functools.partial(_piecewise, block_size=4, variant="pisa"),
        "refined": functools.partial(_piecewise, block_size=4, refine=True),
    }
    _against_pisa(f"demo:dit in blocks of 4, {split} split", tensors.demo(split), methods, 1 / 8)


def chart(split: str, path: Path) -> None:
    from matplotlib.figure import Figure

    points = _measure(list(tensors.dinov2(split)), METHODS, DENSITIES)
    figure = Figure((6.4, 4.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name in METHODS:
        line = [(points[name, d].speed, statistics.mean(points[name, d].errors)) for d in DENSITIES]
        axes.plot(*zip(*line, strict=True), marker="o", label=name)
        for density, place in zip(DENSITIES, line, strict=True):
            axes.annotate(
                f"1/{1 / density:.0f}", place, (5, -10), textcoords="offset points", fontsize=8
            )
    axes.set(
        xlabel="speed, as a multiple of dense attention",
        ylabel="mean relative error",
        ylim=(0, None),
    )
    axes.set_title(f"DINOv2, 4,096 tokens, by density\n{machine()}", fontsize=9)
    axes.legend()
    axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"\nSaved {path}")
