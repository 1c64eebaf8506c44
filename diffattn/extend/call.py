"""One attention call, as a processor sees it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from diffattn.extend.attention import AttentionInputs
from diffattn.extend.batch import Batch, Keys
from diffattn.extend.layers import Layer
from diffattn.extend.picture_geometry import Geometry
from diffattn.extend.report import Log
from diffattn.extend.tensors import constant
from diffattn.families.base import Branch
from diffattn.prompts.words import Mark, Target

T = TypeVar("T")


@dataclass(frozen=True)
class Call:
    """Tells a processor's `edits` about one attention call: its tensors, tokens, layer and step."""

    attention: AttentionInputs
    layer: Layer
    batch: Batch
    geometry: Geometry
    picture: slice  # of the queries; outside cross-attention, of the keys too
    references: slice  # the tokens of other pictures, which follow the picture's
    text: slice  # of the keys; in joint attention, of the queries too
    step: int
    steps: int
    marks: Sequence[Mark]  # from the prompts' markup
    # The rest is this processor's own.
    branches: tuple[Branch, ...]
    heads: Sequence[int]  # among those of `attention`
    head_count: int  # on all devices
    state: Any
    log: Log
    _require: Callable[[Sequence[Target], Batch], None]  # raises for a word that no prompt has

    @property
    def progress(self) -> float:
        """Return how far the generation has come, from 0 to 1, counting steps and blocks."""
        return (self.step + self.layer.block / self.layer.blocks) / self.steps

    @property
    def covers_all(self) -> bool:
        """Return whether the processor applies to every head and guidance branch of this call."""
        has_all_heads = len(self.heads) == self.attention.q.shape[1]
        return has_all_heads and set(self.batch.branches) <= set(self.branches)

    def find(self, words: Iterable[Target]) -> Keys:
        """Return the words' key positions in each row of the batch. Raise if no prompt has one.

        Rows outside the processor's guidance branches have no such keys, nor has self-attention.
        """
        words = (words,) if isinstance(words, str) else tuple(words)
        self._require(words, self.batch)
        keys = self.batch.find(words, self.branches, self.text.start, self.attention.q.device)
        return Keys((), keys.members[:, :0]) if self.layer.kind == "self" else keys

    def once(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """Return `make(call, *arguments)`, cached for calls with this batch, layout and heads.

        Use it for what does not depend on the step, the layer or the values of q, k and v. `make`
        must be a method or a module's function, since a closure would be new in every call.
        """
        q, spans = self.attention.q, (self.picture, self.references, self.text)
        shape = (q.shape[:3], self.attention.k.shape[2], q.device, self.geometry.grid)
        places = (*((each.start, each.stop) for each in spans), tuple(self.heads))
        if (key := (make, arguments, shape, places, self.branches)) not in self.batch.made:
            self.batch.made[key] = make(self, *arguments)
        return self.batch.made[key]

    def in_heads(self, value: Tensor, otherwise: float | Tensor) -> Tensor:
        """Return `value` in the processor's heads and `otherwise` elsewhere. Heads are axis -3."""
        count = self.attention.q.shape[1]
        if len(self.heads) == count:
            return value
        chosen = constant(tuple(n in self.heads for n in range(count)), value.device, torch.bool)
        return torch.where(chosen[:, None, None], value, otherwise)

    def in_scope(self, value: float | Tensor, otherwise: float | Tensor) -> float | Tensor:
        """Return `value` in the heads and guidance branches that the processor acts on.

        The rest get `otherwise`. Both must broadcast to (batch, heads, ·, ·). An edit that you
        yield is limited in this way automatically.
        """
        q = self.attention.q
        if not set(self.batch.branches) <= set(self.branches):
            rows = tuple(row.branch in self.branches for row in self.batch.rows)
            chosen = constant(rows, q.device, torch.bool)
            value = torch.where(chosen[:, None, None, None], value, otherwise)
        if len(self.heads) == q.shape[1]:
            return value
        if not isinstance(value, Tensor):
            value = torch.full((), value, device=q.device)
        return self.in_heads(value.to(q.device), otherwise)

    def word_maps(self, probabilities: Tensor, keys: Keys) -> Tensor:
        """Return each word's mean attention in the processor's heads: (batch, words, *grid)."""
        total = self.in_heads(probabilities[:, :, self.picture], 0.0).sum(1)
        mean = self.attention.across_devices(total) / self.head_count
        return (mean @ keys.members.to(mean.dtype)).mT.unflatten(-1, self.geometry.grid)
