from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from diffattn.extend import Call, Edit, Output, Recompute
from diffattn.families.base import Kind
from diffattn.processors.analysis.observer import Observer


class Entropy(Observer):
    """Record how widely each token of the picture attends. The output does not change.

    The map, named "entropy", is −Σ p ln p over a query's final probabilities, averaged over heads,
    layers and steps. It is 0 for attention to one key, and ln N for even attention to N.
    """

    attention: Literal["self", "cross"] = "self"
    """self takes the layers of self- and joint attention; cross takes those to the text alone."""

    @property
    def labels(self) -> tuple[str, ...]:
        return ("entropy",)

    def layer_kinds(self) -> Sequence[Kind]:
        return ("cross",) if self.attention == "cross" else ("self", "joint")

    def required_kernel(self) -> Literal["dense"]:
        return "dense"

    def edits(self, call: Call) -> Iterator[Edit]:
        @torch.no_grad()
        def record(_: Tensor, again: Recompute) -> None:
            entropies = torch.cat([_entropy(p) for _, p in again.chunks()], dim=2)
            call.state.add_heads(call, entropies[:, :, call.picture])

        yield Output(record)


def _entropy(p: Tensor) -> Tensor:
    total = p.sum(-1, keepdim=True).clamp(min=1e-30)  # a word's weight may leave it off 1
    return torch.special.entr(p / total).sum(-1, keepdim=True)
