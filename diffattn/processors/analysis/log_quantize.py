from collections.abc import Iterator
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from diffattn.extend import Branches, Call, Edit, Output, Recompute, SelectiveProcessor
from diffattn.kernels.dense import widen
from diffattn.processors.analysis.recording import of_all_heads


class LogQuantize(SelectiveProcessor):
    """Simulate attention probabilities stored in a few bits. It is slower, and saves no memory.

    P̂ = δ · 2^−n with n = clip(round(−log₂(P / δ)), 0, 2^bits − 1), where δ is the largest
    probability of the layer. The attention part of DGQ (Ryu et al., 2025, arXiv 2501.04304).
    """

    bits: Annotated[int, Field(ge=1, le=8)] = 8
    """The width of the exponent n. DGQ uses 8 or 6."""
    start_token: bool | None = None
    """Keep cross-attention's first key exact and out of δ. By default if it is a start token."""
    branch: Branches = "both"
    """The guidance branch: positive, negative or both."""

    def required_kernel(self) -> Literal["dense"]:
        return "dense"

    def edits(self, call: Call) -> Iterator[Edit]:
        call.log.note("a simulation, which is slower than exact attention")
        usual = call.geometry.family.has_start_token
        is_kept = usual if self.start_token is None else self.start_token
        first = int(is_kept and call.layer.kind == "cross")
        if call.attention.k.shape[2] <= first:
            return

        @torch.no_grad()
        def error(again: Recompute) -> Tensor:
            peaks = torch.stack([p[..., first:].amax((2, 3)) for _, p in again.chunks()]).amax(0)
            delta = of_all_heads(call, call.in_heads(peaks[..., None, None], 0.0)).amax(1, True)
            values = widen(again.values[:, :, first:])
            errors = [self._error(p[..., first:], delta) @ values for _, p in again.chunks()]
            return torch.cat(errors, dim=2)

        # Adding the error, and not replacing the result, keeps what others did to it.
        yield Output(lambda out, again: out + error(again))

    def _error(self, p: Tensor, delta: Tensor) -> Tensor:
        n = (-(p / delta).log2()).round().clamp(0, 2**self.bits - 1)
        return torch.where(p > 0, delta * (-n).exp2() - p, 0.0)  # masked keys stay masked
