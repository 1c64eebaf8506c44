"""Speed, error and memory of single attention calls."""

import functools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import rig, tensors
from benchmarks.measure import DEVICE, Work, extra_bytes, machine, race, table
from benchmarks.rig import EVERYWHERE
from benchmarks.tensors import Sample
from diffattn import (
    SLA,
    BlockSparse,
    BlockThreshold,
    Delta,
    Piecewise,
    Rectified,
    ReHyAt,
    Rettention,
    TokenPrune,
    TopTheta,
)
from diffattn.extend import Processor
from diffattn.extend.settings import changed
from diffattn.fitting.calibrate import calibrate
from diffattn.kernels import block_sparse_attention

DENSITIES = (1 / 16, 1 / 8, 1 / 4, 1 / 2)


def _calibrated(cls: Any, density: float, samples: Sequence[Sample]) -> list[Processor]:
    runs = [lambda processors, s=s: rig.run(s, processors)[0] for s in samples]
    method = cls(**EVERYWHERE)
    return [changed(method, calibration=rig.saved(calibrate(runs, method, density)))]


# From a density, and samples of the same layer to calibrate on.
STACKS: dict[str, Callable[[float, Sequence[Sample]], list[Processor]]] = {
    "BlockSparse": lambda d, _: [BlockSparse(density=d, **EVERYWHERE)],
    "BlockSparse + Delta": lambda d, _: [BlockSparse(density=d, **EVERYWHERE), Delta()],
    "Rectified": lambda d, _: [Rectified(density=d, **EVERYWHERE)],
    "Piecewise, pisa": lambda d, _: [Piecewise(d, variant="pisa", **EVERYWHERE)],
    "Piecewise": lambda d, _: [Piecewise(d, **EVERYWHERE)],
    "BlockThreshold": functools.partial(_calibrated, BlockThreshold),
    "TopTheta": functools.partial(_calibrated, TopTheta),
    "TokenPrune": lambda d, _: [TokenPrune(ratio=1 - d**0.5, **EVERYWHERE)],
}


@torch.no_grad()
def chart(split: str, path: Path) -> None:
    """The first photograph calibrates the thresholds, and the others are measured."""
    by_layer: dict[str, list[Sample]] = {}
    for sample in tensors.dinov2(split):
        by_layer.setdefault(sample.name.split(", ")[1], []).append(sample.on_device())
    cases = [(name, density) for name in STACKS for density in DENSITIES]
    found: dict[tuple[str, float], list[list[float]]] = {case: [] for case in cases}
    for first, *others in by_layer.values():
        stacks = {(name, density): STACKS[name](density, [first]) for name, density in cases}
        for s in others:
            dense = functools.partial(F.scaled_dot_product_attention, s.q, s.k, s.v)
            exact, seconds = dense().float(), race({"dense": dense}, 3)["dense"]
            for case, stack in stacks.items():
                out, report = rig.run(s, stack)
                error = ((out - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3))).mean().item()
                entry = report.entries[0]
                found[case].append([seconds / entry.seconds, error, entry.density or 1])
    points = {
        case: (statistics.median(speeds), statistics.mean(errors), statistics.mean(densities))
        for case, each in found.items()
        for speeds, errors, densities in [zip(*each, strict=True)]
    }
    rows = [
        {
            "method": name,
            "density": f"{density:.3f}",
            "error": f"{error:.3f}",
            "speed": f"{speed:.1f}×",
        }
        for (name, asked), (speed, error, density) in points.items()
        if asked == 1 / 8 or (name, asked) == ("BlockSparse", 1 / 4)
    ]
    table(f"DINOv2, {split} split, asked for a density of 1/8", rows)
    _draw(points, path)


def _draw(points: dict[tuple[str, float], tuple[float, float, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.6, 4.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(STACKS, "os^vDPX*", strict=True):
        axes.plot(
            *zip(*(points[name, d][:2] for d in DENSITIES), strict=True), marker=marker, label=name
        )
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(
        xlabel="speed, as a multiple of dense attention",
        ylabel="mean relative error",
        ylim=(0, None),
    )
    axes.set_title(
        f"DINOv2, 4,096 tokens, at densities of 1/2, 1/4, 1/8 and 1/16\n{machine()}", fontsize=9
    )
    figure.legend(loc="outside right center", fontsize=9)
    axes.grid(alpha=0.3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"\nSaved {path}")


def speed() -> None:
    """The methods that need several steps, training or gradients, which the chart cannot show."""
    s = rig.random_sample((16, 32, 32), 2, 64)
    stacks: dict[str, tuple[list[Processor], int]] = {
        "Rettention, 1/32, over 5 steps": ([Rettention(**EVERYWHERE)], 5),
        "SLA, 0.1": ([rig.untrained(SLA(**EVERYWHERE), 2, 64)], 1),
        "ReHyAt, chunks of 4 + 2 frames": ([rig.untrained(ReHyAt(**EVERYWHERE), 2, 64)], 1),
    }
    dense = functools.partial(F.scaled_dot_product_attention, s.q, s.k, s.v)
    with torch.no_grad():
        runs = {name: functools.partial(rig.run, s, *each) for name, each in stacks.items()}
        seconds = race({"dense": dense, **runs}, 3)
    speeds = {name: steps * seconds["dense"] / seconds[name] for name, (_, steps) in stacks.items()}

    inputs = [x.requires_grad_() for x in (s.q, s.k, s.v)]
    mask = torch.rand(1, 2, 256, 256, device=DEVICE).argsort(-1) < 32
    backwards: dict[str, Work] = {
        name: functools.partial(torch.autograd.grad, out, inputs, s.v, retain_graph=True)
        for name, out in {
            "dense": dense(),
            "sparse": block_sparse_attention(s.q, s.k, s.v, mask),
        }.items()
    }
    seconds = race(backwards, 3)
    speeds["Backward pass of block-sparse, 1/8"] = seconds["dense"] / seconds["sparse"]
    rows = [{"work": name, "speed / dense": f"{each:.1f}×"} for name, each in speeds.items()]
    table("16 frames of 32 × 32 tokens, 2 × 64", rows)


@torch.no_grad()
def memory() -> None:
    method, row = rig.untrained(ReHyAt(**EVERYWHERE), 2, 64), {"frames": "MiB"}
    rig.run(rig.random_sample((8, 32, 32), 2, 64), [method])
    for frames in (12, 24, 48, 96):
        s = rig.random_sample((frames, 32, 32), 2, 64)
        extra = extra_bytes(functools.partial(rig.run, s, [method])) - s.v.nbytes
        row[str(frames)] = f"{extra / 2**20:.0f}"
    table("ReHyAt's memory beyond its output, on frames of 32 × 32 tokens, 2 × 64", [row])
