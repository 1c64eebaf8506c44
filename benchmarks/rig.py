"""A denoiser that is only attention calls, so that processors can run on any q, k and v."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import diffattn
from benchmarks.measure import DEVICE, DTYPE
from benchmarks.tensors import Sample
from diffattn import families
from diffattn.extend import Processor, Report
from diffattn.fitting.trainable import Trainable
from diffattn.processors.sparse.learned import LayerTensors

EVERYWHERE: dict[str, Any] = {"warmup_steps": 0, "warmup_layers": 0, "min_tokens": 0}
_FOLDER = tempfile.TemporaryDirectory()


class _Layer(torch.nn.Module):
    class Sdpa:
        def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return F.scaled_dot_product_attention(q, k, v)

    def __init__(self) -> None:
        super().__init__()
        self.processor = self.Sdpa()


class Rig(torch.nn.Module):
    def __init__(self, has_text: bool, more_layers: int) -> None:
        super().__init__()
        self.has_text = has_text
        self.attn = _Layer()
        self.more = torch.nn.ModuleList(_Layer() for _ in range(more_layers))

    def forward(self, latents: Tensor, sample: Sample, more: Sequence[Sample]) -> list[Tensor]:
        layers: list[Any] = [self.attn, *self.more]
        return [each.processor(*s[1:4]) for each, s in zip(layers, [sample, *more], strict=True)]


@families.register
class _RigFamily(families.Family):
    denoiser, fps = "Rig", 1

    def kind(self, name: str, model: Any) -> Any:
        return "joint" if model.has_text else "self"

    def patch(self, config: Any) -> Any:
        return (1, 1, 1)

    def text_length(self, inputs: Any) -> int:
        return inputs["sample"].text.stop if inputs["sample"].text else 0  # it comes first


def random_sample(grid: tuple[int, int, int], heads: int, dim: int, text: int = 0) -> Sample:
    """In the layout of a transformer: tokens before heads."""
    shape = (3, 1, text + math.prod(grid), heads, dim)
    q, k, v = torch.randn(shape, device=DEVICE, dtype=DTYPE).transpose(2, 3)
    return Sample("random", q, k, v, grid, slice(0, text) if text else None)


def run(sample: Sample, processors: Sequence[Processor], steps: int = 1) -> tuple[Tensor, Report]:
    (out,), report = run_layers([sample], processors, steps)
    return out, report


def run_layers(
    samples: Sequence[Sample], processors: Sequence[Processor], steps: int
) -> tuple[list[Tensor], Report]:
    """Run one layer for each sample, and return the outputs of the last step."""
    first, *more = samples
    rig = Rig(first.text is not None, len(more))
    with diffattn.attach(rig, *processors) as attached:
        for step in range(steps):
            attached.set_step(step, steps)
            outs = rig(torch.empty(1, 0, *first.grid), first, more)
    return outs, attached.report()


def saved(stored: LayerTensors | Trainable) -> Path:
    stored.write(path := Path(tempfile.mkstemp(dir=_FOLDER.name)[1]))
    return path
