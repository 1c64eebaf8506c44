import math
from collections.abc import Iterable, Sequence
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor

from diffattn.errors import PromptError, SettingError
from diffattn.extend import (
    Call,
    Edit,
    Evaluation,
    Layers,
    OneOrMore,
    Pass,
    Processor,
    Remainder,
    Window,
    Word,
    index_of,
)
from diffattn.families.base import Kind
from diffattn.kernels.dense import widen

SPREAD_WEIGHT = 0.01


class _Terms(NamedTuple):
    """Holds the terms of JEDI's loss, each with one value from 0 to 1 per sample.

    They are 0 for a sample whose prompt has fewer than two subjects.
    """

    within: Tensor  # how much a subject's tokens disagree
    between: Tensor  # how much the subjects differ
    peaked: Tensor  # how far a subject's map is from an even one
    counts: Tensor  # bool: whether the row has two subjects


class _State(NamedTuple):
    scores: dict[int, list[Tensor]]  # by output
    remainder: Remainder


class JEDI(Processor):
    """Move the latents so that different subjects attend to different places.

    Before each step, the latents go down the sign of the gradient of Jensen-Shannon divergences
    between the words' maps. After JEDI (Bill et al., 2025, arXiv 2505.19166), with its constants.
    """

    subjects: Annotated[tuple[Word, ...], Field(min_length=2), OneOrMore]
    """Two or more words or phrases, one for each subject."""
    rate: Annotated[float, Field(gt=0, le=1)] = 0.003
    """How far each number of the latents moves in one update."""
    iterations: Annotated[int, Field(ge=0, le=100)] = 1
    """Updates in each step. 0 only measures the score."""
    accumulate: bool = True
    """Carry what 16-bit latents round away of an update over to the next step, in float32."""
    during: Window = (0.0, 0.64)
    """Fractions of the run: active on step i of n when start ≤ i / n < stop."""
    layers: Layers | None = None
    """Block numbers, module names or globs. By default from 1/6 to 2/3 of the model's depth."""

    is_positive_only: ClassVar[bool] = True
    runs_side_passes: ClassVar[bool] = True
    takes_gradients: ClassVar[bool] = True
    usual_depth: ClassVar[tuple[float, float]] = (4 / 24, 16 / 24)
    _scores: dict[int, list[Tensor]] = PrivateAttr(default_factory=dict)  # by output

    @property
    def score(self) -> Tensor:
        """Return the disentanglement of each output of the latest generation, from 0 to 1.

        It is the divergence between the subjects' maps, averaged over `layers` and `during`, and
        NaN for a prompt with fewer than two of them.
        """
        if not self._scores:
            raise SettingError(
                "There is no score yet. Attach this JEDI to a pipeline, and call it."
            )
        return torch.stack([torch.stack(each).mean() for each in self._scores.values()]).cpu()

    def layer_kinds(self) -> Sequence[Kind]:
        return ("cross", "joint")

    def required_words(self) -> Sequence[Word]:
        return self.subjects

    def start(self) -> _State:
        self._scores = {}
        return _State(self._scores, Remainder())

    def before_step(self, now: Evaluation) -> Tensor | None:
        if not (now.find(self.subjects).members.amax(1).sum(1) > 1).any():
            raise PromptError("JEDI keeps subjects apart, and no one prompt has two of its words.")
        if not self.iterations:
            return None
        latents, inputs = now.latents, now.inputs.only("positive")
        for _ in range(self.iterations):
            with now.gradients():
                free = latents.detach().requires_grad_()
                (gradient,) = now.gradient(self._loss(now, inputs.with_latents(free)), free)
            latents = latents - self.rate * gradient.sign()
        remainder = now.state.remainder
        return remainder.rounded(now, now.latents, latents) if self.accumulate else latents

    def _loss(self, now: Evaluation, inputs: Pass) -> Tensor:
        seen: list[_Terms] = []
        now.watch(inputs, lambda call: seen.append(self._terms(call)))
        losses = [each.within + (1 - each.between) + SPREAD_WEIGHT * each.peaked for each in seen]
        return torch.cat(losses).sum()

    def edits(self, call: Call) -> Iterable[Edit]:
        terms = self._terms(call)
        scores = torch.where(terms.counts, terms.between.detach(), math.nan)
        for row, score in zip(call.batch.rows, scores, strict=True):
            if row.part == "positive":
                call.state.scores.setdefault(row.output, []).append(score)
                call.log.measure("disentanglement", score)
        return ()

    def _terms(self, call: Call) -> _Terms:
        keys = call.find(self.subjects)
        maps = _mean_logits(call, keys.positions)  # (rows, tokens, places)
        members = keys.members.mT  # (rows, subjects, tokens)
        is_named = members.sum(2).clamp(max=1)
        counts = is_named.sum(1) > 1
        is_named = is_named * counts[:, None]
        subjects = (_shares(members) @ maps).softmax(-1)
        evenness = _entropy(subjects) / math.log(max(2, maps.shape[-1]))
        return _Terms(
            within=(_shares(is_named) * _divergence(members, maps.softmax(-1))).sum(1),
            between=_divergence(is_named[:, None], subjects)[:, 0],
            peaked=(_shares(is_named) * (1 - evenness)).sum(1),
            counts=counts,
        )


def _mean_logits(call: Call, positions: tuple[int, ...]) -> Tensor:
    """Return head-averaged logits between words and picture: (batch, positions, picture tokens)."""
    a, words = call.attention, index_of(positions, call.attention.q.device)

    def total(text: Tensor, picture: Tensor) -> Tensor:
        return (widen(text[:, :, words]) @ widen(picture[:, :, call.picture]).mT).sum(1)

    logits = total(a.k, a.q)
    if call.layer.kind == "joint":  # there the words attend to the picture too
        logits = (logits + total(a.q, a.k)) / math.sqrt(2)
    return a.scale * a.across_devices(logits).float() / call.head_count


def _divergence(members: Tensor, maps: Tensor) -> Tensor:
    """Return how much the `maps` within each group differ: (batch, groups), from 0 to 1.

    It is their Jensen-Shannon divergence. `members`, (batch, groups, maps), marks each group's
    maps.
    """
    shares = _shares(members)
    gap = _entropy(shares @ maps) - (shares * _entropy(maps)[:, None]).sum(-1)
    count = members.sum(-1)
    return (count > 1) * gap / count.clamp(min=2).log()


def _shares(members: Tensor) -> Tensor:
    return members / members.sum(-1, keepdim=True).clamp(min=1)


def _entropy(p: Tensor) -> Tensor:
    return -(p * p.clamp(min=1e-30).log()).sum(-1)
