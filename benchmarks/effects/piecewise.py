"""How much of the output survives sparse attention?"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.effects import cifar, intervals, trials
from benchmarks.effects.trials import Options, Run
from benchmarks.measure import table
from diffattn import Piecewise
from diffattn.extend import Call, Edit, Kernel
from diffattn.kernels import block_sparse_attention
from diffattn.kernels.planning.blocks import tile_order
from diffattn.kernels.planning.selection import exact_block_count

BLOCKS = 32  # of keys, as Piecewise chooses for short layers
DROPPING = "dropping, 1/8"


class _Dropping(Piecewise):
    """PISA's tiles and ranking, with the other blocks left out. Text and warm-up stay exact."""

    def edits(self, call: Call) -> Iterator[Edit]:
        for edit in super().edits(call):
            assert isinstance(edit, Kernel)
            yield dataclasses.replace(edit, run=functools.partial(self._attend, call))

    def _attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor, _: None, scale: float) -> Any:
        positions = torch.arange(q.shape[2])
        picture, text = positions[call.picture], positions[call.text]
        size = max(4, len(picture) // BLOCKS)
        order = torch.cat([picture[tile_order(call.geometry.grid, size)], text])
        q, k, v = (x[:, :, order] for x in (q, k, v))
        q_mean, k_mean = (x[:, :, : len(picture)].unflatten(2, (-1, size)).mean(3) for x in (q, k))
        scores = q_mean @ k_mean.mT
        best = scores.topk(exact_block_count(self.density, scores.shape[3])).indices
        kept = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)
        kept = F.pad(kept, (0, -(-len(text) // size)) * 2, value=True)
        outputs = block_sparse_attention(q, k, v, kept, size, scale=scale, return_lse=True)
        return tuple(each[:, :, order.argsort()] for each in outputs)


def _methods(min_tokens: int) -> dict[str, Piecewise]:
    return {
        "Piecewise, 1/4": Piecewise(1 / 4, min_tokens=min_tokens),
        "Piecewise, 1/8": Piecewise(1 / 8, min_tokens=min_tokens),
        DROPPING: _Dropping(density=1 / 8, min_tokens=min_tokens),
    }


def _fidelity(clips: dict[str, Tensor], label: str) -> dict[str, str]:
    if label == "dense":
        return {"method": label}
    psnr, dropping = (intervals.psnr(clips[name], clips["dense"]) for name in (label, DROPPING))
    gain = "-" if label == DROPPING else intervals.mean(psnr - dropping, "+.1f")
    return {"method": label, "PSNR, dB": intervals.mean(psnr), "over dropping": gain}


def _with(plain: Run, method: Piecewise) -> Run:
    return trials.run(plain.model, plain.trials, lambda _: [method])


def on_video(options: Options) -> None:
    plain = trials.plain("video", trials.usual_trials("video", 2, options))
    runs = {"dense": plain, **{name: _with(plain, each) for name, each in _methods(0).items()}}
    clips = {label: run.clips for label, run in runs.items()}
    rows = [
        {**_fidelity(clips, label), **intervals.against(run, plain, "correct")}
        for label, run in runs.items()
    ]
    table("Piecewise on demo:video, two objects", rows)
    trials.contact_sheet(options.out / "piecewise-video", runs)


def on_cifar(options: Options) -> None:
    seeds = cifar.seeds(options, one_in=8)
    clips = {"dense": cifar.generate(seeds)}
    # The middle block has 16 tokens, and stays dense.
    for label, method in _methods(min_tokens=256).items():
        if method.density == 1 / 8:
            clips[label] = cifar.generate(seeds, method)
    rows = [_fidelity(clips, label) for label in clips if label != "dense"]
    table(f"Piecewise on {cifar.NAME}, {len(seeds)} seeds", rows)
    cifar.contact_sheet(options, "piecewise-cifar", clips)
