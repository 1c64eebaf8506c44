"""Whole clips of demo:video-large: dense, and with `Piecewise()` against PISA or beside a cache."""

import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.measure import DEVICE, table


def run(split: str, count: int) -> None:
    import diffattn
    from benchmarks.effects.trials import FIRST_SEEDS
    from diffattn import Piecewise
    from diffattn.demo import judge
    from diffattn.demo.scenes import COLOURS, DIRECTIONS, LARGE_VIDEOS, SHAPES, Item, describe

    pipe = diffattn.load("demo:video-large", DEVICE)
    pipe.set_progress_bar_config(disable=True)
    items = [Item(*each) for each in itertools.product(COLOURS, SHAPES, DIRECTIONS)]
    random.Random(0).shuffle(items)
    items = items[:count]

    def draw(item: Item, seed: int, stack: Sequence[Any]) -> tuple[Tensor, float]:
        generator, start = torch.Generator().manual_seed(seed), time.perf_counter()
        with diffattn.attach(pipe, *stack):
            clip = pipe(describe([item]), generator=generator, output_type="pt").frames[0].cpu()
        return clip, time.perf_counter() - start

    @functools.cache
    def seconds(density: float, variant: str) -> float:
        """In attention alone, over one cycle of regrouping."""
        method, times = Piecewise(density, variant=variant, warmup_steps=0), []
        for _ in range(3):
            with diffattn.attach(pipe, method) as run:
                pipe("a red circle moving left", num_inference_steps=method.regroup_every)
            times.append(run.report().entries[0].seconds)
        return statistics.median(times)

    # PISA gets the first of these densities that takes it no less time.
    densities = (n / 128 for n in range(16, 129))
    equal = next(n for n in densities if seconds(n, "pisa") >= seconds(1 / 8, "grouped"))
    stacks = {
        "dense": [],
        "Piecewise()": [Piecewise()],
        f"pisa at {equal:.3f}": [Piecewise(equal, variant="pisa")],
    }
    results: dict[str, list[tuple[float, float, bool]]] = {name: [] for name in stacks}
    for seed, item in enumerate(items, FIRST_SEEDS[split]):
        drawn = {name: draw(item, seed, stack) for name, stack in stacks.items()}
        for name, (clip, took) in drawn.items():
            psnr = -10 * (clip - drawn["dense"][0]).square().mean().log10().item()
            verdict = judge.judge([item], judge.find_objects(LARGE_VIDEOS, clip))
            results[name].append((took, psnr, verdict.correct))

    dense = statistics.mean(took for took, _, _ in results["dense"])
    rows = [_row(name, dense, *zip(*each, strict=True)) for name, each in results.items()]
    table(f"demo:video-large, {len(items)} prompts of one object, seeds of the {split} split", rows)


def _row(
    name: str, dense: float, times: Sequence[float], psnrs: Sequence[float], right: Sequence[bool]
) -> dict[str, str]:
    row = {
        "attention": name,
        "time": f"{statistics.mean(times):.2f} s",
        "speed": f"{dense / statistics.mean(times):.2f}×",
        "correct": f"{sum(right)} of {len(right)}",
    }
    if math.isinf(min(psnrs)):
        return row
    return row | {"mean PSNR": f"{statistics.mean(psnrs):.1f} dB", "worst": f"{min(psnrs):.1f} dB"}
