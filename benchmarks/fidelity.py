"""Approximation error against speed, on the tensors of models that others trained."""

import collections
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import peers, rig, tensors, vjepa
from benchmarks.measure import DEVICE, DTYPE, Work, race, table
from benchmarks.tensors import Sample
from diffattn import Piecewise
from diffattn.kernels import piecewise_attention
from diffattn.kernels.planning.blocks import tile_order
from diffattn.kernels.planning.selection import exact_block_count

TOLERANCE, TIGHTER = 0.05, 0.02
# From a sample to a call that gives its output and each head's density.
Method = Callable[[Sample], Callable[[], tuple[Tensor, Tensor]]]


def _piecewise(**settings: Any) -> Method:
    def prepare(s: Sample) -> Callable[[], tuple[Tensor, Tensor]]:
        tokens: dict[str, Any] = {"grid": s.grid, "exact_keys": s.text, "exact_queries": s.text}
        return lambda: piecewise_attention(s.q, s.k, s.v, **tokens, **settings, return_density=True)

    return prepare


def _dense(s: Sample) -> Callable[[], tuple[Tensor, Tensor]]:
    return lambda: (F.scaled_dot_product_attention(*s[1:4]), torch.ones(()))


def _flex(s: Sample) -> Callable[[], tuple[Tensor, Tensor]]:
    """FlexAttention on PISA's tiles and ranking, with the other blocks left out."""
    order = tile_order(s.grid, 64).to(DEVICE)
    q, k, v = (x[:, :, order].contiguous() for x in s[1:4])
    scores = q.unflatten(2, (-1, 64)).mean(3) @ k.unflatten(2, (-1, 64)).mean(3).mT
    best = scores.topk(exact_block_count(1 / 8, scores.shape[3])).indices
    mask = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)
    flex = peers.flex_call(q, k, v, mask, (64, 64))
    return lambda: (flex()[:, :, order.argsort()], mask.float().mean())


METHODS: dict[str, Method] = {
    "dense": _dense,
    "FlexAttention": _flex,
    "PISA": _piecewise(variant="pisa"),
    "adaptive=False": _piecewise(adaptive=False),
    "Piecewise": _piecewise(),
    f"tolerance={TOLERANCE}": _piecewise(tolerance=TOLERANCE),
}


def _exact(s: Sample) -> Tensor:
    return F.scaled_dot_product_attention(s.q.float(), s.k.float(), s.v.float())


def _error(out: Tensor, exact: Tensor, dim: tuple[int, ...] = (1, 2, 3)) -> float:
    """Return the relative error of the whole call, or with dim=(2, 3) the mean of its heads'."""
    norm = torch.linalg.vector_norm
    return (norm(out - exact, dim=dim) / norm(exact, dim=dim)).mean().item()


def _row(name: str, figures: Iterable[Sequence[float]], speed: str) -> dict[str, str]:
    means = map(statistics.mean, zip(*figures, strict=True))
    columns = zip(("density", "error of calls", "error of heads"), means, strict=True)
    return {"method": name, **{key: f"{x:.4f}" for key, x in columns}, "speed": speed}


def _single_calls(samples: Iterable[Sample], methods: dict[str, Method]) -> list[dict[str, str]]:
    figures, seconds = collections.defaultdict(list), collections.Counter[str]()
    for s in map(Sample.on_device, samples):
        exact, calls = _exact(s), {name: method(s) for name, method in methods.items()}
        for name in methods.keys() - {"dense"}:
            out, density = calls[name]()
            figures[name].append(
                (density.mean().item(), _error(out, exact), _error(out, exact, (2, 3)))
            )
        seconds.update(race(dict[str, Work](calls), rounds=1))
    names = (name for name in methods if name != "dense")
    return [_row(x, figures[x], f"{seconds['dense'] / seconds[x]:.2f}×") for x in names]


def on_vjepa(split: str) -> None:
    """Measure single calls of every third layer, and the same layers sharing one budget."""
    clips = [layers[1::3] for layers in vjepa.samples(split).values()]
    methods = METHODS | {"density=0.11": _piecewise(density=0.11)}
    rows = _single_calls((s for layers in clips for s in layers), methods)
    for density in (1 / 8, 0.11):
        figures = []
        for layers in ([s.on_device() for s in layers] for layers in clips):
            outs, report = rig.run_layers(layers, [Piecewise(density, **rig.EVERYWHERE)], steps=2)
            for out, exact in zip(outs, map(_exact, layers), strict=True):
                errors = _error(out, exact), _error(out, exact, (2, 3))
                figures.append((report.entries[0].density or 1, *errors))
        rows.append(_row("Piecewise, in a second step", figures, "-"))
    table(f"V-JEPA 2, single calls on {', '.join(vjepa.CLIPS[split])}", rows)


def on_dinov2(split: str) -> None:
    wide = {"128×64": {}, "128×64, int8": {"precision": "int8"}}
    others = {name: _piecewise(block_size=(128, 64), **each) for name, each in wide.items()}
    table(f"DINOv2, {split} split", _single_calls(tensors.dinov2(split), METHODS | others))


def whole_encoder(split: str) -> None:
    methods = {name: METHODS[name] for name in METHODS if name != "adaptive=False"}
    seconds, cosines = collections.Counter[str](), collections.defaultdict(list)
    clips = [clip.to(DEVICE, DTYPE) for clip in vjepa.clips(split).values()]
    noise = rig.random_sample(vjepa.GRID, 16, 64)
    vjepa.encode(clips[0][:, :2], vjepa.dense)  # loading and compiling are not timed
    for method in methods.values():
        method(noise)()

    def attend(method: Method, _: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return method(Sample("", q, k, v, vjepa.GRID))()[0]

    for clip in clips:
        tokens = {}
        for name, method in methods.items():
            start = time.perf_counter()
            tokens[name] = vjepa.encode(clip, functools.partial(attend, method)).float().cpu()
            seconds.update({name: time.perf_counter() - start})
            cosines[name].append(
                F.cosine_similarity(tokens[name], tokens["dense"], -1).mean().item()
            )
    rows = [
        {
            "attention": name,
            "time": f"{seconds[name] / len(clips):.1f} s",
            "speed": f"{seconds['dense'] / seconds[name]:.2f}×",
            "cosine to dense, by clip": ", ".join(f"{each:.3f}" for each in cosines[name]),
        }
        for name in methods
    ]
    table(f"V-JEPA 2, the whole encoder on {', '.join(vjepa.CLIPS[split])}", rows)


def tolerance(split: str) -> None:
    """Compare each call's true error with the tolerance, and time the check by leaving it out."""
    models: dict[str, Callable[[], Iterable[Sample]]] = {
        "V-JEPA 2": lambda: (s for layers in vjepa.samples(split).values() for s in layers),
        "DINOv2": lambda: tensors.dinov2(split),
    }
    for name in ("video-large", "video", "dit", "flux", "unet"):
        models[f"demo:{name}"] = functools.partial(tensors.demo, name, split)
    rows = (_held(name, samples()) for name, samples in models.items())
    table(f"tolerance={TOLERANCE}, {split} split", rows)


def _held(model: str, samples: Iterable[Sample]) -> dict[str, str]:
    ratios, tighter, densities, seconds = [], [], [], collections.Counter[str]()
    for s in map(Sample.on_device, samples):
        held = _piecewise(tolerance=TOLERANCE)(s)
        (out, density), exact = held(), _exact(s)
        ratios.append(_error(out, exact) / TOLERANCE)
        tighter.append(_error(_piecewise(tolerance=TIGHTER)(s)()[0], exact) / TIGHTER)
        densities.append(density.mean().item())
        seconds.update(race({"held": held, "given": _piecewise(density=densities[-1])(s)}, 1))
    return {
        "model": model,
        "tokens": f"{math.prod(s.grid):,}",
        "calls": str(len(ratios)),
        "density": f"{statistics.mean(densities):.3f}",
        "mean error / tolerance": f"{statistics.mean(ratios):.2f}",
        "worst": f"{max(ratios):.2f}",
        f"worst at {TIGHTER}": f"{max(tighter):.2f}",
        "the check's share of the call": f"{1 - seconds['given'] / seconds['held']:.0%}",
    }
