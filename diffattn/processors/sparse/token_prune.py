import math
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from diffattn.extend import Attended, Call, Sparse, SparseCall
from diffattn.kernels.dense import chunk_size, dense_attention, widen


class TokenPrune(Sparse):
    """Drop the tokens that are most like others; each takes the output of its nearest survivor.

    The pruning of OptiPrune (arXiv 2507.00789), built from SiTo (Zhang et al., 2025) and with
    its constants. Tokens are compared by their values.
    """

    ratio: Annotated[float, Field(ge=0, le=0.75)] = 0.5
    """The share of the picture's tokens that is dropped."""
    noise: Annotated[float, Field(ge=0)] = 0.1
    """Noise on the scores, so that other tokens are dropped at each step."""

    kernel_name = "sdpa"
    is_general = False
    reads_step = True

    def required_kernel(self) -> Literal["own"] | None:
        return "own" if self.ratio else None

    def attend(self, sparse: SparseCall, q: Tensor, k: Tensor, v: Tensor) -> Attended:
        survivors, source = self._prune(sparse, widen(v.detach()).transpose(1, 2).flatten(2))
        tokens = q.shape[2]
        q, k, v = (x.take_along_dim(survivors[:, None, :, None], 2) for x in (q, k, v))
        out, lse = dense_attention(q, k, v, None, sparse.scale)
        out = out.take_along_dim(source[:, None, :, None], 2)
        density = (q.shape[2] / tokens) ** 2
        return Attended(out, lse.take_along_dim(source[:, None], 2), density)

    def _prune(self, sparse: SparseCall, x: Tensor) -> tuple[Tensor, Tensor]:
        """Choose the tokens of `x` to keep, by dropping those that are most like others.

        Return the kept indices, and for every token the position in them of the kept token whose
        output it takes.
        """
        summed, tokens = sparse.call.attention.across_devices, x.shape[1]
        x = x / summed(x.square().sum(-1, keepdim=True)).sqrt().clamp(min=1e-12)

        def nearest(candidates: Tensor) -> list[Tensor]:
            """Return each token's highest similarity to `candidates`, and that one's index."""
            others = x.take_along_dim(candidates[..., None], 1).mT
            rows = chunk_size(candidates.numel(), x.device)
            found = [summed(part @ others).max(-1) for part in x.split(rows, 1)]
            return [torch.cat(each, 1) for each in zip(*found, strict=True)]

        noise = sparse.call.once(_noise, tokens)[sparse.call.step]
        scores = summed(x @ x.sum(1)[..., None])[..., 0] + self.noise * noise
        frames = scores.view(-1, 1, *sparse.grid)
        bases = F.max_pool3d(frames, (1, 2, 2), ceil_mode=True, return_indices=True)[1].flatten(1)
        redundancy = nearest(bases)[0].scatter(1, bases, -math.inf)
        count = max(tokens - math.floor(self.ratio * tokens), bases.shape[1])
        survivors = redundancy.argsort(dim=1, stable=True)[:, :count]
        own_place = torch.arange(count, device=x.device).expand_as(survivors)
        return survivors, nearest(survivors)[1].scatter(1, survivors, own_place)


def _noise(call: Call, tokens: int) -> Tensor:
    """Return fixed Gaussian noise, (steps, tokens), which varies the tokens that get pruned.

    It is drawn on the CPU, to be the same on every machine.
    """
    generators = (torch.Generator().manual_seed(step) for step in range(call.steps))
    noise = torch.stack([torch.randn(tokens, generator=each) for each in generators])
    return noise.to(call.attention.q.device)
