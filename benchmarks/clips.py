"""Whole clips of demo:video-large: dense, and with `Piecewise` alone or beside a cache."""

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

from benchmarks.measure import DEVICE, DTYPE, table


class Setting(NamedTuple):
    stack: Sequence[Any] = ()
    cache: str | None = None


@functools.cache
def _pipeline() -> Any:
    import diffattn

    pipe = diffattn.load("demo:video-large", DEVICE, dtype=DTYPE)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def run(split: str, count: int) -> None:
    from diffattn import Piecewise

    settings = {
        "Piecewise()": Setting([Piecewise()]),
        "Piecewise(tolerance=0.05)": Setting([Piecewise(tolerance=0.05)]),
    }
    for objects in (1, 2):
        _against_dense(settings, split, count, objects=objects)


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
    settings: Mapping[str, Setting],
    split: str,
    count: int,
    scheduler: str | None = None,
    objects: int = 1,
) -> None:
    import diffattn
    from benchmarks.verdicts.trials import FIRST_SEEDS
    from diffattn.loading.overrides import switched
    from training import judge
    from training.scenes import COLOURS, DIRECTIONS, LARGE_VIDEOS, SHAPES, Item, describe

    pipe, items = _pipeline(), [Item(*x) for x in itertools.product(COLOURS, SHAPES, DIRECTIONS)]
    random.Random(0).shuffle(items)
    scenes = [[item] for item in items[:count]]
    for number, scene in enumerate(scenes if objects == 2 else ()):
        first, later = scene[0], items[count + number :] + items
        scene.append(next(x for x in later if x.colour != first.colour and x.shape != first.shape))

    def draw(scene: list[Item], seed: int, setting: Setting) -> tuple[Tensor, float]:
        generator, start = torch.Generator().manual_seed(seed), time.perf_counter()
        recipe = diffattn.Recipe(scheduler=scheduler, cache=setting.cache)
        with switched(pipe, recipe), diffattn.attach(pipe, *setting.stack):
            clip = pipe(describe(scene), generator=generator, output_type="pt").frames[0]
        return clip.float().cpu(), time.perf_counter() - start

    settings = {"dense": Setting(), **settings}
    results: dict[str, list[tuple[float, float, bool]]] = {name: [] for name in settings}
    for seed, scene in enumerate(scenes, FIRST_SEEDS[split]):
        drawn = {name: draw(scene, seed, setting) for name, setting in settings.items()}
        for name, (clip, took) in drawn.items():
            psnr = -10 * (clip - drawn["dense"][0]).square().mean().log10().item()
            verdict = judge.judge(scene, judge.find_objects(LARGE_VIDEOS, clip))
            results[name].append((took, psnr, verdict.correct))

    dense = statistics.mean(took for took, _, _ in results["dense"])
    rows = [_row(name, dense, *zip(*each, strict=True)) for name, each in results.items()]
    about = (
        f"{scheduler or 'its own sampler'}, {len(results['dense'])} prompts of {objects} object(s)"
    )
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
        return row | dict.fromkeys(("mean PSNR", "worst"), "-")
    return row | {"mean PSNR": f"{statistics.mean(psnrs):.1f} dB", "worst": f"{min(psnrs):.1f} dB"}
