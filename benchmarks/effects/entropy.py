"""Does attention stay as focused at half and double size, and do the pictures gain?"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from pydantic import PrivateAttr
from torch import Tensor

from benchmarks.effects import cifar, intervals, trials
from benchmarks.effects.trials import Options, Run
from benchmarks.measure import table
from diffattn import EntropyScale
from diffattn.extend import Call, Edit, Processor, Scale

QUERIES = 36  # sampled in each call


class _Gauge(EntropyScale):
    """Records the entropy of the picture's attention, under EntropyScale or without it."""

    scales: bool
    _entropies: dict[str, list[Tensor]] = PrivateAttr(default_factory=dict)

    def edits(self, call: Call) -> Iterator[Edit]:
        edits = list(super().edits(call)) if self.scales else []
        factor = next((edit.factor for edit in edits if isinstance(edit, Scale)), 1.0)
        a = call.attention
        q = a.q[:, :, call.picture]
        sample = torch.randperm(q.shape[2], generator=torch.Generator().manual_seed(call.step))
        logits = factor * a.scale * q[:, :, sample[:QUERIES]] @ a.k.mT
        log_p = logits.log_softmax(-1)
        by_row = -(log_p.exp() * log_p).sum(-1).mean((1, 2))
        by_output = by_row.view(len(call.batch.branches), -1).mean(0)
        self._entropies.setdefault(call.layer.name, []).append(by_output)
        yield from edits

    def entropies(self) -> np.ndarray:
        """In nats, averaged over steps, heads and branches: (outputs, layers)."""
        return np.stack([torch.stack(each).mean(0) for each in self._entropies.values()], -1)


def _entropies(stacks: Sequence[Sequence[Processor]]) -> np.ndarray:
    return np.stack([each.entropies() for (each,) in stacks if isinstance(each, _Gauge)])


def _drift(plain: np.ndarray, scaled: np.ndarray, trained: np.ndarray) -> list[dict[str, str]]:
    """A layer's drift is its distance from its entropy at the training size, for the same pair."""
    before, after = (abs(each - trained).mean(-1) for each in (plain, scaled))
    change = intervals.mean(after - before, "+.3f")
    return [
        {"run": "plain", "drift, nats": intervals.mean(before, ".3f")},
        {"run": "EntropyScale", "drift, nats": f"{after.mean():.3f}: {change}"},
    ]


def _gauged(model: str, options: Options, size: int, scales: bool) -> Run:
    chosen = trials.usual_trials(model, 1, options)
    return trials.run(model, chosen, lambda _: [_Gauge(scales=scales)], width=size, height=size)


def on_demos(options: Options) -> None:
    rows = []
    for model in (name for name in options.models if name != "video"):
        usual = trials.WORLDS[model].size
        trained = _entropies(_gauged(model, options, usual, scales=False).stacks)
        for size in (usual // 2, 2 * usual):
            plain, scaled = (_gauged(model, options, size, scales) for scales in (False, True))
            drifts = _drift(_entropies(plain.stacks), _entropies(scaled.stacks), trained)
            rows += [
                {
                    "model": f"demo:{model}",
                    "size": str(size),
                    **drift,
                    **intervals.against(run, plain, "duplicated", "missing", "correct"),
                }
                for drift, run in zip(drifts, (plain, scaled), strict=True)
            ]
            runs = {"plain": plain, "EntropyScale": scaled}
            trials.contact_sheet(options.out / f"entropy-{model}-{size}", runs)
    table("EntropyScale, one object", rows)


def on_cifar(options: Options) -> None:
    seeds = cifar.seeds(options, one_in=25)

    def gauged(size: int, scales: bool) -> tuple[Tensor, np.ndarray]:
        gauge = _Gauge(scales=scales)
        return cifar.generate(seeds, gauge, size=size), gauge.entropies()[:, None]

    rows, (_, trained) = [], gauged(cifar.SIZE, scales=False)
    for size in (cifar.SIZE // 2, 2 * cifar.SIZE):
        (plain, before), (scaled, after) = (gauged(size, scales) for scales in (False, True))
        rows += [{"size": str(size), **drift} for drift in _drift(before, after, trained)]
        rows[-1]["PSNR to plain, dB"] = intervals.mean(intervals.psnr(scaled, plain))
        cifar.contact_sheet(
            options, f"entropy-cifar-{size}", {"plain": plain, "EntropyScale": scaled}
        )
    table(f"EntropyScale on {cifar.NAME}, {len(seeds)} seeds", rows)
