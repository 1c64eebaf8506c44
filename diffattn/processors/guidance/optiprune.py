import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import Call, Evaluation, Fraction, Layers, OneOrMore, Pass, Processor, Word
from diffattn.families.base import Family
from diffattn.processors.guidance.noise_scores import noise_scores
from diffattn.processors.sparse.token_prune import TokenPrune

Count = Annotated[int, Field(ge=0, le=1000)]
ADAM_EPSILON = 1e-3
NEGLECTED = 0.5  # above this neglect, a subject has no place whose conflicts would matter


class _Best(NamedTuple):
    noise: Tensor
    cost: Tensor  # of each row; -inf once it is good enough


class OptiPrune(Processor):
    """Search for starting noise in which every subject has a place of its own.

    The noise optimisation of OptiPrune (arXiv 2507.00789), built from InitNO (Guo et al., 2024)
    and with its constants. TokenPrune is the method's other half: with warmup_steps=0 it prunes
    during the search too.
    """

    subjects: Annotated[tuple[Word, ...], Field(min_length=1), OneOrMore]
    """A word or phrase for each subject."""
    tries: Annotated[int, Field(ge=1, le=100)] = 5
    """How many noises are tried at most. The first is the seed's own."""
    iterations: Count = 10
    """Updates of each noise."""
    final_iterations: Count = 50
    """Updates of the best noise, from its start, if none was good enough."""
    rate: Annotated[float, Field(gt=0, le=1)] = 0.01
    """Adam's step size."""
    divergence: Annotated[float, Field(gt=0, le=1)] = 0.001
    """How far the noise may move from a standard Gaussian: the mean KL divergence."""
    neglect: Fraction = 0.2
    """A noise is good enough if 1 − the peak of each subject's map is below this."""
    conflict: Fraction = 0.3
    """A good noise also keeps the overlap of subjects' self-attention, at most 0.5, below this."""
    layers: Layers | None = None
    """Block numbers, module names or globs. By default from 1/4 to 5/8 of the model's depth."""

    is_positive_only: ClassVar[bool] = True
    runs_side_passes: ClassVar[bool] = True
    takes_gradients: ClassVar[bool] = True
    usual_depth: ClassVar[tuple[float, float]] = (4 / 16, 10 / 16)

    @model_validator(mode="after")
    def _covers_the_start(self) -> Self:
        if self.during[0] > 0:
            raise SettingError("OptiPrune acts before the first step. Let `during` start at 0.")
        return self

    def unmet_requirement(self, family: Family) -> str | None:
        return None if family.text else "needs words, and this model reads no text"

    def required_words(self) -> Sequence[Word]:
        return self.subjects

    def is_due(self, step: int) -> bool:
        return step == 0

    def before_step(self, now: Evaluation) -> Tensor:
        if now.schedule.index > 0:
            raise SettingError(
                "OptiPrune replaces the starting noise, and this call starts from a picture. Use "
                "text-to-image, or strength=1."
            )
        inputs, spread = now.inputs.only("positive"), math.hypot(*now.schedule.level(0))
        own = now.latents / spread
        is_positive = [row.part == "positive" for row in now.batch.rows]
        has_words = now.find(self.subjects).members[is_positive].flatten(1).any(1)
        best, start = _Best(own, torch.where(has_words, math.inf, -math.inf)), own
        for attempt in range(self.tries):
            noise = torch.stack([_redrawn(each, attempt) for each in own]) if attempt else own
            found = self._optimise(now, inputs, spread, noise, best, self.iterations)
            start = torch.where(_per_row(found.cost < best.cost), noise, start)
            best = found
        if self.final_iterations:
            best = self._optimise(now, inputs, spread, start, best, self.final_iterations)
        now.log.tally("no noise was good enough", best.cost.isfinite(), among=has_words)
        is_own = (best.noise == own).flatten(1).all(1)
        now.log.tally("the seed's own noise was kept", is_own, among=has_words)
        return torch.where(_per_row(is_own), now.latents, best.noise * spread)

    def _optimise(
        self,
        now: Evaluation,
        inputs: Pass,
        spread: float,
        noise: Tensor,
        best: _Best,
        updates: int,
    ) -> _Best:
        """Tune the mean and variance of `noise` for `updates` steps; return an updated `best`.

        `best` holds each output's lowest cost so far, and the noise that gave it. Outputs that are
        good enough are skipped. `spread` scales the noise for the denoiser.
        """
        mean, log_variance = (torch.zeros_like(noise).requires_grad_() for _ in range(2))
        adam = torch.optim.Adam([mean, log_variance], self.rate, eps=ADAM_EPSILON)
        for update in range(updates + 1):
            if not (rows := (best.cost > -math.inf).nonzero().flatten().tolist()):
                break
            with now.gradients(), torch.set_grad_enabled(update < updates):
                tried = mean + (log_variance / 2).exp() * noise
                neglect, conflict = self._scores(
                    now, inputs.take(rows).with_latents(spread * tried[rows])
                )
                if update < updates:
                    loss = (neglect + conflict * (neglect <= NEGLECTED)).sum()
                    mean.grad, log_variance.grad = now.gradient(loss, mean, log_variance)
            is_good = (neglect < self.neglect) & (conflict < self.conflict)
            cost = torch.full_like(best.cost, math.inf)
            cost[rows] = torch.where(is_good, -math.inf, neglect + conflict).detach().to(cost)
            kept = torch.where(_per_row(cost < best.cost), tried.detach(), best.noise)
            best = _Best(kept, torch.minimum(cost, best.cost))
            if update < updates:
                adam.step()
                self._pull_back(mean, log_variance)
        return best

    def _scores(self, now: Evaluation, inputs: Pass) -> tuple[Tensor, Tensor]:
        calls: list[Call] = []
        now.watch(inputs, calls.append, joined_by=TokenPrune)
        return noise_scores(calls, self.subjects)

    @torch.no_grad()
    def _pull_back(self, mean: Tensor, log_variance: Tensor) -> None:
        """Shrink `mean` and `log_variance` in place, so that the noise stays close to N(0, 1).

        Afterwards the KL divergence is roughly `self.divergence` at most.
        """
        terms = mean.square() + log_variance.expm1() - log_variance
        divergence = terms.flatten(1).mean(1) / 2
        factor = _per_row((self.divergence / divergence.clamp(min=self.divergence)).sqrt())
        mean *= factor
        log_variance *= factor


def _redrawn(noise: Tensor, attempt: int) -> Tensor:
    """Return new noise, seeded by `noise` and `attempt`, so that it is independent of the batch."""
    signs = (noise.flatten()[:32] > 0).tolist()
    seed = attempt + sum(sign << place for place, sign in enumerate(signs))
    return torch.randn(noise.shape, generator=torch.Generator().manual_seed(seed)).to(noise)


def _per_row(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1, 1)
