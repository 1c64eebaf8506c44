"""Two methods that keep what lies above a calibrated threshold.

Logits are measured from the query's mean logit over the picture. Softmax ignores such a shift, and
without it no one threshold would suit all queries.
"""

import math
from abc import abstractmethod
from pathlib import Path

import torch
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import Attended, Blockwise, Call, Sparse, SparseCall, State
from diffattn.kernels import backends
from diffattn.kernels.dense import widen
from diffattn.kernels.planning.blocks import gather, in_chunks
from diffattn.kernels.planning.plan import EMPTY, Filter
from diffattn.kernels.planning.token_grouping import sample_positions
from diffattn.processors.sparse.learned import LayerTensors

SAMPLED_ROWS = 32


class Calibrated(Sparse):
    calibration: Path | None = None
    """A file of thresholds for each layer, head and step, from `diffattn calibrate`."""

    reads_step = True

    def start(self) -> State:
        name = type(self).__name__
        if self.calibration is None:
            raise SettingError(
                f"{name} needs thresholds. Run `diffattn calibrate PROMPT --model M --use "
                f"{name.lower()} --out FILE`, and pass calibration=FILE.",
                field=f"{name}.calibration",
            )
        return State(tensors=LayerTensors.read(self.calibration, name))

    @abstractmethod
    def measure(self, sparse: SparseCall, q: Tensor, k: Tensor, density: float) -> Tensor:
        """Return the thresholds that give this density on this picture: (batch, heads)."""

    def _thresholds(self, call: Call) -> Tensor:
        """Return each head's calibrated threshold for this layer and step: (heads, 1, 1)."""
        table = call.state["tensors"].get(call, {"thresholds": (-1, call.head_count)})["thresholds"]
        return table[call.step * len(table) // call.steps, call.attention.heads, None, None]


class BlockThreshold(Calibrated, Blockwise):
    """Keep the pairs of tiles whose largest logit passes a calibrated threshold.

    It computes every logit, so it saves at most half of the work. After Block-Sparse
    FlashAttention (arXiv 2512.07011).
    """

    feature = "peaks"

    def measure(self, sparse: SparseCall, q: Tensor, k: Tensor, density: float) -> Tensor:
        peaks = _peaks(sparse, q, k).clamp(max=torch.finfo(torch.float32).max)
        return _threshold(peaks.flatten(2), density, at_least=peaks.shape[2] + 1)

    def attend(self, sparse: SparseCall, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        exact = _peaks(sparse, q, k) >= self._thresholds(sparse.call)
        return sparse.attend(q, k, v, sparse.blocks(), exact)


class TopTheta(Calibrated):
    """Keep the single logits that pass a calibrated threshold. It saves no time.

    The others keep their share of the denominator, and the mean value stands in for theirs. After
    Top-Theta attention (arXiv 2502.08363).
    """

    mean_value: bool = True
    """Give the dropped keys the mean value. If false they add nothing to the output."""

    feature = "floors"

    def measure(self, sparse: SparseCall, q: Tensor, k: Tensor, density: float) -> Tensor:
        return _threshold(_sampled_logits(sparse, q, k), density).mean(-1)

    def attend(self, sparse: SparseCall, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        blocks, threshold = sparse.blocks(), self._thresholds(sparse.call)
        every = blocks.new_ones(blocks.shape[2], blocks.shape[2], dtype=torch.bool)
        floors = threshold + sparse.scale * q.detach().float() @ _mean(k.detach()).mT
        below = Filter(floors=floors[..., 0], substitute=self.mean_value * _mean(v))
        density = (_sampled_logits(sparse, q, k) >= threshold).float().mean()
        return sparse.attend(q, k, v, blocks, every, below)._replace(density=density)


def _mean(x: Tensor) -> Tensor:
    return x.mean(2, keepdim=True, dtype=torch.float32)


@torch.no_grad()
def _peaks(sparse: SparseCall, q: Tensor, k: Tensor) -> Tensor:
    """Return the largest logit of each pair of tiles, with +inf for a tile and itself."""
    blocks, backend, k_mean, rows = sparse.blocks(), backends.get(sparse.backend), _mean(k), []
    for chunk in in_chunks(blocks, max(q.shape[3], blocks.shape[2])):
        slots = blocks[:, :, chunk]
        probes = sparse.scale * gather(q, slots).flatten(2, 3).float()
        peaks = backend.probe_peak(probes, k, blocks) - probes @ k_mean.mT
        peaks = peaks.unflatten(2, slots.shape[2:])
        rows.append(peaks.masked_fill_(slots[..., None] == EMPTY, -math.inf).amax(3))
    peaks = torch.cat(rows, dim=2)
    peaks.diagonal(dim1=2, dim2=3).fill_(math.inf)
    return peaks


@torch.no_grad()
def _sampled_logits(sparse: SparseCall, q: Tensor, k: Tensor) -> Tensor:
    rows = sample_positions(SAMPLED_ROWS, q.shape[2], q.device)
    logits = sparse.scale * widen(q[:, :, rows]) @ widen(k).mT
    return logits - logits.mean(-1, keepdim=True)


def _threshold(scores: Tensor, density: float, at_least: int = 1) -> Tensor:
    """Return the value midway between the last score that `density` keeps and the next one."""
    kept = max(at_least, math.floor(density * scores.shape[-1]))
    return scores.topk(min(kept + 1, scores.shape[-1])).values[..., -2:].mean(-1)
