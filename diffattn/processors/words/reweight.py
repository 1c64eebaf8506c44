from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from diffattn.extend import (
    EVERY_WORD,
    MAX_WEIGHT,
    Bias,
    Call,
    Edit,
    SelectiveProcessor,
    Target,
    Weight,
    Word,
    constant,
)
from diffattn.families.base import Kind

Multiplier = Annotated[float, Field(ge=0, le=MAX_WEIGHT)]


class WordWeights(SelectiveProcessor):
    """Multiplies the attention to words. Reweight and Emphasis build on this class."""

    renormalize: bool = True
    """Keep each query's attention summing to 1. False is Prompt-to-Prompt's form."""

    def layer_kinds(self) -> Sequence[Kind]:
        return ("cross", "joint")

    def multiply(
        self, call: Call, weights: Mapping[Target, float], others: float = 1.0
    ) -> Iterator[Edit]:
        return iter(call.once(self._edits_for, tuple(weights.items()), others))

    def _edits_for(
        self, call: Call, given: tuple[tuple[Target, float], ...], others: float
    ) -> list[Edit]:
        weights = {word: weight for word, weight in given if weight != 1 or others != 1}
        keys = call.find([*weights] if others == 1 else [*weights, EVERY_WORD])
        if not keys.positions:
            return []
        named = keys.members[..., : len(weights)]
        factor: Tensor = (constant(tuple(weights.values()), named.device) ** named).prod(-1)
        if others != 1:  # only in prompts that have a word to steer towards
            is_other = (keys.members[..., -1] > named.amax(-1)) & named.flatten(1).any(
                1, keepdim=True
            )
            factor = torch.where(is_other, others, factor)
        factor = factor[:, None, None]
        if self.renormalize:
            return [Bias(keys.positions, factor.log())]
        return [Weight(keys.positions, factor)]


class Reweight(WordWeights):
    """Multiply the attention that words receive.

    P'[q, k] ∝ w_k · P[q, k]. Weights from 0.5 to 4 are usual, and 0 removes the word. They act on
    attention, not on embeddings. After Prompt-to-Prompt (Hertz et al., 2022); `heads` with
    `others=0.01` is PASTA (Zhang et al., 2023).
    """

    weights: Annotated[dict[Word, Multiplier], Field(min_length=1)]
    """The multiplier for each word or phrase."""
    others: Multiplier = 1.0
    """The multiplier for the prompt's other words. PASTA uses 0.01."""

    def required_words(self) -> Sequence[Word]:
        return list(self.weights)

    def edits(self, call: Call) -> Iterator[Edit]:
        if self.others == 1 and set(self.weights.values()) == {1}:
            call.log.note("every weight is 1")
        return self.multiply(call, dict(self.weights.items()), self.others)
