"""Measures of the sparse methods, against dropping blocks at the same density or a higher one."""

import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor

from benchmarks import rig, vjepa
from benchmarks.tensors import Sample
from benchmarks.verdicts import trials
from benchmarks.verdicts.results import Scores
from benchmarks.verdicts.trials import Bed, Method
from diffattn import BlockSparse, Delta, Piecewise, Rectified, Rettention, TopTheta
from diffattn.extend import Attended, Processor, SparseCall
from diffattn.extend.settings import changed
from diffattn.fitting.calibrate import calibrate
from diffattn.fitting.distil import distil
from diffattn.kernels.token_order import block_size_for
from diffattn.processors.sparse.learned import Learned
from diffattn.processors.sparse.thresholds import Calibrated

# Half of V-JEPA 2's frames give 4,096 tokens, which the methods take at their defaults.
FRAMES, GRID, LAYERS, HEADS = 32, (16, 16, 16), range(1, vjepa.LAYERS, 3), slice(None, None, 2)
CALIBRATED_DENSITY = 1 / 8
# What a step leaves to the next is lost under a sampler that draws new noise, as demo:video's does.
CALLS: dict[str, dict[str, Any]] = {
    "video": {"scheduler": "CogVideoXDDIMScheduler", "num_inference_steps": 30},
    "unet": {"num_inference_steps": 20},
}
FINEST_TOKENS = {"video": 512, "unet": 144}
DROPPING, UNCORRECTED = "for dropping blocks", "without its correction"


class _RectifiedUncorrected(Rectified):
    def attend(self, sparse: SparseCall, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        return super().attend(sparse, q, k, v)._replace(correct=None)


class _RettentionUncorrected(Rettention):
    def attend(self, sparse: SparseCall, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        found = super().attend(sparse, q, k, v)
        is_dense_step = found.density is not None and found.density > 1
        return found if is_dense_step else found._replace(correct=None)


def other_floors(stack: Sequence[Any]) -> dict[str, list[Processor]]:
    """Return the same method without its correction, or the one that it builds on."""
    match stack[-1]:
        case Delta():
            return {UNCORRECTED: [stack[0]]}
        case Rectified() as own:
            return {UNCORRECTED: [_RectifiedUncorrected(**dict(own))]}
        case Rettention() as own:
            return {UNCORRECTED: [_RettentionUncorrected(**dict(own))]}
        case TopTheta() as own:
            return {UNCORRECTED: [changed(own, mean_value=False)]}
        case Piecewise() as own:
            return {"for PISA": [changed(own, variant="pisa")]}
    return {}


def dropping(density: float, tokens: int, like: Any) -> BlockSparse:
    """Return the baseline with at least this density, on the same layers and steps as `like`."""
    blocks = math.ceil(tokens / block_size_for(tokens))
    where = {name: getattr(like, name) for name in rig.EVERYWHERE}
    return BlockSparse(density=min(1, math.ceil(density * blocks - 1e-3) / blocks), **where)


@trials.shared
def _recorded(split: str, name: str) -> Tensor:
    """Return q, k, v and the exact output of some layers: (layers, 4, 1, heads, tokens, dim)."""
    found = []

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = F.scaled_dot_product_attention(q, k, v)
        if layer in LAYERS:
            found.append(torch.stack([q, k, v, out])[:, :, HEADS])
        return out

    vjepa.encode(vjepa.clips(split)[name][:, :FRAMES], attend)
    return torch.stack(found)


def on_vjepa(method: Method, bed: Bed) -> Iterator[Scores]:
    """Measure single attention calls. Thresholds are calibrated on the other clip."""
    clips = [_recorded(bed.split, name) for name in vjepa.CLIPS[bed.split]]
    pairs = [*zip(clips, clips[::-1], strict=True)]  # the one clip for tuning calibrates itself
    layers = range(min(len(LAYERS), bed.pairs // len(clips)))
    calls = [[_call(method, clip[n], other[n]) for clip, other in pairs] for n in layers]
    table = {key: np.array([[each[key] for each in row] for row in calls]) for key in calls[0][0]}
    claim = f"a density of {table.pop('density').mean():.2f} left an error of {{}}%"
    own = table.pop("own")
    for floor, errors in table.items():
        yield Scores(claim, errors, own, floor, less_is_better=True)


def _call(method: Method, tensors: Tensor, other_clip: Tensor) -> dict[str, float]:
    """Return the method's density in one call, and its error and each floor's, in percent."""

    def attend(given: Tensor, stack: Sequence[Processor]) -> Any:
        return rig.run(Sample("", given[0], given[1], given[2], GRID), stack)

    def error(out: Tensor) -> float:
        return 100 * float((out - tensors[3]).norm() / tensors[3].norm())

    tokens, is_delta = math.prod(GRID), method.func is Delta
    stack: list[Any] = (
        [BlockSparse(**rig.EVERYWHERE), method()] if is_delta else [method(**rig.EVERYWHERE)]
    )
    if isinstance(stack[0], Calibrated):
        found = calibrate([lambda x: attend(other_clip, x)[0]], stack[0], CALIBRATED_DENSITY)
        stack = [changed(stack[0], calibration=rig.saved(found))]
    out, report = attend(tensors, stack)
    exact_queries = 1 / (stack[1].stride or block_size_for(tokens)) if is_delta else 0
    density = report.entries[0].density + exact_queries
    floors = {DROPPING: [dropping(density, tokens, stack[0])]} | other_floors(stack)
    errors = {name: error(attend(tensors, each)[0]) for name, each in floors.items()}
    return {"density": density, "own": error(out), **errors}


def _distilled(method: Learned, model: str) -> Learned:
    def sample(trial: trials.Trial, stack: Sequence[Processor]) -> Tensor:
        return trials.generate(model, trial._replace(seeds=trial.seeds[:1]), stack, **CALLS[model])[
            0
        ]

    samples = [functools.partial(sample, each) for each in Bed(model, 16, "tune").trials(2)]
    pipe = trials.pipeline(model, CALLS[model].get("scheduler"))
    fit = distil(pipe, samples, method, Accelerator(cpu=True))
    return changed(method, checkpoint=rig.saved(fit.weights))


def in_generations(method: Method, bed: Bed) -> Iterator[Scores]:
    """Measure whole generations, in which the finest layers are sparse although they are short."""
    tokens, call = FINEST_TOKENS[bed.model], CALLS[bed.model]
    own = method(min_tokens=tokens)
    own = _distilled(own, bed.model) if isinstance(own, Learned) else own
    dense = trials.plain(bed.model, bed.trials(2), **call)

    def run(stack: Sequence[Processor]) -> trials.Run:
        return trials.run(bed.model, dense.trials, lambda _: stack, **call)

    sparse = run([own])
    density = statistics.mean(report.entries[0].density or 1 for report in sparse.reports)
    claim = f"a density of {density:.2f} kept a PSNR of {{}} dB"
    for floor, stack in (
        {DROPPING: [dropping(density, tokens, own)]} | other_floors([own])
    ).items():
        psnrs = (trials.psnr(each.clips, dense.clips) for each in (run(stack), sparse))
        yield Scores(claim, next(psnrs), next(psnrs), floor)
