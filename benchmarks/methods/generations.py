"""Fidelity of whole generations to those with dense attention."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

import diffattn
from benchmarks.effects import cifar, trials
from benchmarks.measure import table
from benchmarks.rig import saved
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
from diffattn.fitting import psnr, tune
from diffattn.fitting.calibrate import calibrate
from diffattn.fitting.distil import distil
from training.scenes import describe

STEPS, BLOCKS = 10, 32
FORCED: dict[str, Any] = {"min_tokens": 0, "warmup_steps": 0.2, "warmup_layers": 0}


class Clips:
    """A batch of demo:video's clips, each with its own prompt and seed."""

    def __init__(self, split: str, first: int, count: int) -> None:
        self.prompts = [
            describe(list(each)) for each in trials.prompts("video", 2, split)[first:][:count]
        ]
        self.seeds = range(
            trials.FIRST_SEEDS[split] + first, trials.FIRST_SEEDS[split] + first + count
        )

    def __call__(self, processors: Sequence[Processor]) -> Tensor:
        pipe = trials.pipeline("video")
        generators = [torch.Generator().manual_seed(seed) for seed in self.seeds]
        with diffattn.attach(pipe, *processors) as run:
            clips = pipe(
                self.prompts, num_inference_steps=STEPS, generator=generators, output_type="latent"
            ).frames
        self.report = run.report()
        return (clips / 2 + 0.5).clamp(0, 1)


def _scored(split: str, count: int) -> Clips:
    """Fitting uses the tune split's first 24 prompts, so that split is scored on later ones."""
    return Clips(split, 24 * (split == "tune"), count)


def _calibrated(method: Any) -> Any:
    samples = [Clips("tune", n, 1) for n in range(4)]
    return changed(method, calibration=saved(calibrate(samples, method, 1 / 8)))


def _distilled(method: Any, *training: Any) -> Any:
    samples = [Clips("tune", n, 1) for n in range(1 if training else 24)]
    fit = distil(trials.pipeline("video"), samples, method, Accelerator(cpu=True), *training)
    return changed(method, checkpoint=saved(fit.weights))


_SLA, _REHYAT = SLA(density=1 / 8, **FORCED), ReHyAt(chunk=2, overlap=1, **FORCED)
STACKS: dict[str, Callable[[], list[Processor]]] = {
    "BlockSparse": lambda: [BlockSparse(**FORCED)],
    "Delta": lambda: [BlockSparse(**FORCED), Delta()],
    "Piecewise": lambda: [Piecewise(**FORCED)],
    "Piecewise + Delta": lambda: [Piecewise(**FORCED), Delta()],
    "Piecewise, pisa": lambda: [Piecewise(variant="pisa", **FORCED)],
    "Rectified": lambda: [Rectified(density=1 / 8, **FORCED)],
    "Rettention": lambda: [Rettention(density=1 / 8, **FORCED)],
    "BlockThreshold": lambda: [_calibrated(BlockThreshold(**FORCED))],
    "TopTheta": lambda: [_calibrated(TopTheta(**FORCED))],
    "TokenPrune": lambda: [TokenPrune(**FORCED)],
    "SLA, untrained": lambda: [_distilled(_SLA, 0)],
    "SLA": lambda: [_distilled(_SLA)],
    "ReHyAt, untrained": lambda: [_distilled(_REHYAT, 0)],
    "ReHyAt": lambda: [_distilled(_REHYAT)],
}


@functools.cache
def fitted(name: str) -> list[Processor]:
    """At a density of about 1/8, and fitted to demo:video where it needs that."""
    return STACKS[name]()


def fidelity(split: str) -> None:
    pipe, clips = trials.pipeline("video"), _scored(split, 24)
    dense = clips([])

    @functools.cache
    def dropping(blocks: int) -> float:
        return psnr([clips([BlockSparse(density=blocks / BLOCKS, **FORCED)])], [dense])

    rows = []
    for name in STACKS:
        stack = fitted(name)
        found, density = psnr([clips(stack)], [dense]), clips.report.entries[0].density or 1
        gain = found - dropping(math.ceil(density * BLOCKS - 1e-3))
        error = {}
        if isinstance(stack[0], SLA | ReHyAt):  # no updates, so this only measures
            errors = distil(pipe, [_scored(split, 8)], stack[0], Accelerator(cpu=True), 0).errors
            error = {"denoiser's error": f"{errors[0]:.1%}"}
        rows.append(
            {
                "method": name,
                "density": f"{density:.3f}",
                "PSNR, dB": f"{found:.1f}",
                "over dropping": f"{gain:+.1f}",
                **error,
            }
        )
    table(f"demo:video, {len(dense)} clips of the {split} split", rows)


def _tolerance_alone(
    fitting: Clips, scored: Clips, dense: Tensor, density: float
) -> dict[str, str]:
    """Score the loosest tolerance that does at least this much work on the fitting clips."""

    def is_too_loose(tolerance: float) -> bool:
        fitting([Piecewise(tolerance=tolerance, **tune.EVERYWHERE)])
        return (fitting.report.entries[0].density or 1) < density

    tolerances = [0.01 * 1.05**n for n in range(64)]
    tolerance = tolerances[bisect.bisect(tolerances, False, 1, key=is_too_loose) - 1]
    found = psnr([scored([Piecewise(tolerance=tolerance, **tune.EVERYWHERE)])], [dense])
    return {"a tolerance alone": f"{found:.1f}, at {scored.report.entries[0].density:.3f}"}


def tuning(model: str, split: str) -> None:
    """Against every candidate used alone everywhere, at no less work than the tuned choice does."""
    fitting: Any = Clips("tune", 0, 8)
    scored: Any = _scored(split, 24)
    if model == "cifar":
        first = trials.FIRST_SEEDS[split] + 100
        fitting, scored = (
            functools.partial(lambda seeds, stack: cifar.generate(seeds, *stack), seeds)
            for seeds in (range(2), range(first, first + 8))
        )
    tuner, dense, rows = tune.Tuner([fitting]), scored([]), []
    for density in (1 / 8, 1 / 4):
        everywhere = [dict.fromkeys(tuner.cells, n) for n in range(len(tuner.candidates))]
        # Of each method, its densest setting that does no more work than this.
        uniform = {
            (type(each), getattr(each, "variant", "")): each
            for each, choices in zip(tuner.candidates, everywhere, strict=True)
            if tuner.density(choices) <= density + 1e-6
        }
        results = {each: psnr([scored([each])], [dense]) for each in uniform.values()}
        best, tuned = (
            max(results, key=results.__getitem__),
            tuner.processors(tuner.at_density(density)),
        )
        found = psnr([scored(tuned)], [dense])
        rows.append(
            {
                "density": f"1/{1 / density:.0f}",
                "best uniform": f"{type(best).__name__} {getattr(best, 'variant', '')}".strip(),
                "its PSNR, dB": f"{results[best]:.1f}",
                "tuned": f"{found:.1f}",
                "gain": f"{found - results[best]:+.1f}",
                **(_tolerance_alone(fitting, scored, dense, density) if model == "video" else {}),
            }
        )
    table(f"Tuning {model}, scored on {len(dense)} outputs of the {split} split", rows)
