"""Whole clips of demo:video-large: dense, and with `Piecewise()` against PISA or beside a cache."""

import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.measure import DEVICE, table


class Setting(NamedTuple):
    stack: Sequence[Any] = ()
    cache: str | None = None


@functools.cache
def _pipeline() -> Any:
    import diffattn

    pipe = diffattn.load("demo:video-large", DEVICE)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def run(split: str, count: int) -> None:
    import diffattn
    from diffattn import Piecewise

    pipe = _pipeline()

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
    settings = {
        "Piecewise()": Setting([Piecewise()]),
        f"pisa at {equal:.3f}": Setting([Piecewise(equal, variant="pisa")]),
    }
    _against_dense(settings, split, count)


def with_caches(split: str, count: int) -> None:
    """The model's own sampler draws new noise in every step, which leaves little to reuse."""
    from diffattn import Piecewise

    usual = {"Piecewise(), first-block": Setting([Piecewise()], "first-block:threshold=0.2")}
    late = "spatial_attention_block_skip_range=2,spatial_attention_timestep_skip_range=[-1,300]"
    at_once = [Piecewise(warmup_steps=0)]
    eager = {"no warm-up": Setting(at_once), "and pyramid": Setting(at_once, f"pyramid:{late}")}
    _against_dense(usual | eager, split, count)
    _against_dense(usual, split, count, "CogVideoXDDIMScheduler")


def _against_dense(
    settings: Mapping[str, Setting], split: str, count: int, scheduler: str | None = None
) -> None:
    import diffattn
    from benchmarks.effects.trials import FIRST_SEEDS
    from diffattn.demo import judge
    from diffattn.demo.scenes import COLOURS, DIRECTIONS, LARGE_VIDEOS, SHAPES, Item, describe
    from diffattn.jobs.models.switches import switched

    pipe, items = _pipeline(), [Item(*x) for x in itertools.product(COLOURS, SHAPES, DIRECTIONS)]
    random.Random(0).shuffle(items)

    def draw(item: Item, seed: int, setting: Setting) -> tuple[Tensor, float]:
        generator, start = torch.Generator().manual_seed(seed), time.perf_counter()
        recipe = diffattn.Recipe(scheduler=scheduler, cache=setting.cache)
        with switched(pipe, recipe), diffattn.attach(pipe, *setting.stack):
            clip = pipe(describe([item]), generator=generator, output_type="pt").frames[0].cpu()
        return clip, time.perf_counter() - start

    settings = {"dense": Setting(), **settings}
    results: dict[str, list[tuple[float, float, bool]]] = {name: [] for name in settings}
    for seed, item in enumerate(items[:count], FIRST_SEEDS[split]):
        drawn = {name: draw(item, seed, setting) for name, setting in settings.items()}
        for name, (clip, took) in drawn.items():
            psnr = -10 * (clip - drawn["dense"][0]).square().mean().log10().item()
            verdict = judge.judge([item], judge.find_objects(LARGE_VIDEOS, clip))
            results[name].append((took, psnr, verdict.correct))

    dense = statistics.mean(took for took, _, _ in results["dense"])
    rows = [_row(name, dense, *zip(*each, strict=True)) for name, each in results.items()]
    about = f"{scheduler or 'its own sampler'}, {len(results['dense'])} prompts of one object"
    table(f"demo:video-large, {about}, seeds of the {split} split", rows)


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
