import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.errors import ModelError
from diffattn.extend import Call, Evaluation, Fraction, Remainder, Schedule, Stepped, index_of
from diffattn.families.base import Kind
from diffattn.processors.inpainting.painta import PromptInHole

USUAL_LEVEL = 2  # of a UNet: a quarter of the latent's side


@dataclass
class _State:
    remainder: Remainder
    gradient: Tensor | None = None  # until its step ends


class RASG(PromptInHole):
    """Guide the latents so that the words are attended to in a hole, and nowhere else.

    F = −Σ_k BCE(L_k − 1, hole), with L_k token k's logits averaged over heads and layers. Its
    gradient g, divided by its standard deviation, takes the place of DDIM's random noise:
    z ← α·x₀ + √(σ² − r²)·ε + r·g. From HD-Painter (arXiv 2312.14091).
    """

    strength: Fraction = 0.1
    """DDIM's η: r as a share of the noise that a fully random step would add."""
    variance: Literal["paper", "released"] | None = None
    """Whose noise `strength` scales. The released code's is far less, and default if betas rise."""
    accumulate: bool = True
    """Carry what 16-bit latents round away of an update over to the next step, in float32."""

    takes_gradients = True

    def layer_kinds(self) -> Sequence[Kind]:
        return ("cross", "joint")

    def start(self) -> _State:
        return _State(Remainder())

    def before_evaluation(self, now: Evaluation) -> None:
        if "positive" not in now.batch.parts or not self._noise_scale(now.schedule):
            return
        with now.gradients():
            latents = now.latents.clone().requires_grad_()
            (g,) = torch.autograd.grad(self._score(now, latents), latents)
        g = g / g.flatten(1).std(1).view(-1, 1, 1, 1, 1)
        if not g.isfinite().all():
            raise ModelError("RASG's gradient vanished or overflowed. Use bfloat16 or float32.")
        now.state.gradient = g

    def after_step(self, now: Evaluation, stepped: Stepped) -> Tensor | None:
        g, now.state.gradient = now.state.gradient, None
        if g is None:
            return None
        schedule, r = now.schedule, self._noise_scale(now.schedule)
        alpha, sigma = schedule.level(schedule.index)
        clean = schedule.clean(stepped.before, stepped.prediction, schedule.index)
        noise, left = (stepped.before - alpha * clean) / sigma, schedule.level(schedule.index + 1)
        shrinking = math.sqrt(max(left.sigma**2 - r**2, 0)) - left.sigma
        moved = stepped.latents + shrinking * noise + r * g
        remainder = now.state.remainder
        return remainder.rounded(now, stepped.latents, moved) if self.accumulate else moved

    def _score(self, now: Evaluation, latents: Tensor) -> Tensor:
        """Return the guidance objective, summed and not averaged so float16 keeps its gradient."""
        seen: dict[tuple[int, int], list[Tensor]] = defaultdict(list)  # by level and output
        calls: dict[int, Call] = {}  # one of each level

        def watch(call: Call) -> None:
            a, keys, level = call.attention, self.keys(call), call.geometry.level
            q, k = a.q[:, :, call.picture], a.k[:, :, index_of(keys.positions, a.k.device)]
            logits = torch.einsum("bhqd,bhkd->bkq", q.float(), k.float()) * (a.scale / q.shape[1])
            calls[level] = call
            for row, of_row in zip(call.batch.rows, logits, strict=True):
                own = {call.text.start + p for p in self._positions(call, row)}
                words = (n for n, p in enumerate(keys.positions) if p in own)
                seen[level, row.output].append(of_row[index_of(words, q.device)])

        now.watch(now.inputs.only("positive").with_latents(latents), watch)
        level = min(calls, key=lambda each: abs(each - USUAL_LEVEL))
        means = [torch.stack(seen[level, output]).mean(0) for output in range(len(latents))]
        logits, hole = torch.cat(means), self.hole(calls[level]).float()
        return -F.binary_cross_entropy_with_logits(
            logits - 1, hole.expand_as(logits), reduction="sum"
        )

    def _noise_scale(self, schedule: Schedule) -> float:
        """Return the factor r on the gradient in the coming step, or 0 in the last step."""
        now, then = schedule.level(schedule.index), schedule.level(schedule.index + 1)
        if not then.sigma:
            return 0.0
        betas = _rising_betas(schedule)
        if self.variance == "released" and betas is None:
            raise ModelError(
                "RASG's released variance needs a scheduler whose betas rise, as Stable "
                "Diffusion's do. Use variance='paper'."
            )
        if betas is None or self.variance == "paper":
            kept = now.alpha * then.sigma / (then.alpha * now.sigma)
            return self.strength * then.sigma * math.sqrt(max(1 - kept**2, 0))
        # DDIM's formula, with each step's own α = 1 − β in place of their running product.
        t, s = (float(betas[int(n)]) for n in schedule.scheduler.timesteps[schedule.index :][:2])
        variance = s / t * (1 - (1 - t) / (1 - s))
        return self.strength * math.sqrt(max(variance, 0)) * math.hypot(*then)


def _rising_betas(schedule: Schedule) -> Tensor | None:
    scheduler = schedule.scheduler
    betas, is_flow = getattr(scheduler, "betas", None), scheduler.config.get("use_flow_sigmas")
    return None if betas is None or is_flow or betas[0] >= betas[-1] else betas
