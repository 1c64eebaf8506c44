"""Inverting a given picture to noise, and keeping a generation on the path back to it."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import InstanceOf
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.extend import Evaluation, Pass, Processor, Schedule, Stepped
from diffattn.families.base import Family, Part

FAINT = 0.1  # noise, relative to the picture
NULL_RATE = 0.01  # it falls to half over the run


@dataclass
class Inverted:
    # The latents at each of the scheduler's timesteps, and last the picture's own.
    path: list[Tensor] = field(default_factory=list)
    positive: Tensor | None = None  # the prompt's prediction in this step
    null: Tensor | None = None  # what is added to the negative prompt's embeddings


class Inversion(Processor):
    """Start source and target from the picture's noise, and keep the source on its path.

    The path is the sequence of latents that inverting the picture gave. Guidance and solver error
    make the source prompt's latents drift from it, which null-text inversion reduces. The
    correction that puts them back is added to the target's too, so only the edit differs.
    """

    image: InstanceOf[Image.Image]
    null_text: int = 0

    on_prompts_of = "PromptToPrompt"

    def unmet_requirement(self, family: Family) -> str | None:
        return "needs a model of pictures" if family.is_video or family.is_audio else None

    def start(self) -> Inverted:
        return Inverted()

    def change_inputs(self, now: Evaluation) -> Pass:
        if self.null_text and not now.family.is_guided(now.request):
            raise SettingError(
                "Null-text inversion tunes the negative branch, which this call does not have. "
                "Turn classifier-free guidance on, or set null_text=0."
            )
        inputs = now.inputs
        if "positive" in inputs.batch.parts:
            inputs = self.with_prompts(now)
            if self.null_text:
                now.state.positive = now.run(self.sources(now, inputs, "positive"))
        if self.null_text and "negative" in inputs.batch.parts:
            null = self._null(now, self.sources(now, inputs, "negative"))
            inputs = shifted(inputs, "negative", null.repeat(2, 1, 1))
        return inputs

    def with_prompts(self, now: Evaluation) -> Pass:
        return now.inputs

    def before_step(self, now: Evaluation) -> Tensor | None:
        return self.path(now)[0].repeat(2, 1, 1, 1, 1) if now.step == 0 else None

    def after_step(self, now: Evaluation, stepped: Stepped) -> Tensor:
        source, target = stepped.latents.chunk(2)
        wanted = self.path(now)[now.schedule.index + 1]
        now.log.measure("drift", (source - wanted).norm() / wanted.norm())
        return torch.cat([wanted, wanted + (target - source)])

    def path(self, now: Evaluation) -> list[Tensor]:
        if not now.state.path:
            now.state.path = _inverted(now, now.encode_picture(self.image))
        return now.state.path

    def sources(self, now: Evaluation, inputs: Pass, part: Part) -> Pass:
        """Return the denoiser inputs of the source prompt alone, for the guidance branch `part`.

        Their latents are those that inverting the picture gave for this timestep.
        """
        return _sources(inputs, part).with_latents(self.path(now)[inputs.index])

    def _null(self, now: Evaluation, inputs: Pass) -> Tensor:
        state, index, scale = now.state, inputs.index, now.family.guidance_scale(now.request)
        if state.null is None:
            state.null = torch.zeros_like(inputs.embeddings, dtype=torch.float32).requires_grad_()
        adam = torch.optim.Adam([state.null], NULL_RATE * (1 - now.step / now.steps / 2))
        for _ in range(self.null_text):
            with now.gradients():
                negative = now.run(shifted(inputs, "negative", state.null))
                guided = torch.lerp(negative, state.positive, scale)
                reached = _moved(now.schedule, state.path[index], guided, index, index + 1)
                loss = len(reached) * F.mse_loss(reached, state.path[index + 1])
                (state.null.grad,) = now.gradient(loss, state.null)
            adam.step()
        return state.null.detach()


def shifted(inputs: Pass, part: Part, offsets: Tensor) -> Pass:
    """Return `inputs` with `offsets` added to the text embeddings of the guidance branch `part`.

    That branch's rows of the batch are divided evenly, in order, among the entries of `offsets`.
    """
    embeddings = inputs.embeddings.float()
    rows = [n for n, row in enumerate(inputs.rows) if row.part == part]
    offsets = F.pad(offsets, (0, 0, 0, embeddings.shape[1] - offsets.shape[1]))
    offsets = offsets.repeat_interleave(len(rows) // len(offsets), 0).to(embeddings)
    places = torch.tensor(rows, device=embeddings.device)
    return inputs.with_embeddings(embeddings.index_add(0, places, offsets))


def _inverted(now: Evaluation, clean: Tensor) -> list[Tensor]:
    inputs, schedule = _sources(now.inputs, "positive"), now.schedule
    # The ODE is singular at the picture, and a denoiser overlooks faint noise, so the way begins
    # with the call's own noise.
    noise = inputs.latents / inputs.latents.std((1, 2, 3, 4), keepdim=True)
    levels = enumerate(map(schedule.level, range(len(schedule))))
    first = max((n for n, (alpha, sigma) in levels if sigma >= FAINT * alpha), default=0)
    path = [schedule.noised(clean, noise, n) for n in range(first, len(schedule) + 1)]
    for index in range(first, 0, -1):
        prediction = now.run(inputs.at(index).with_latents(path[0]))
        path.insert(0, _moved(schedule, path[0], prediction, index, index - 1))
    return path


def _moved(schedule: Schedule, latents: Tensor, prediction: Tensor, index: int, to: int) -> Tensor:
    """Take one DDIM step from timestep `index` to `to`. For a flow model that is Euler's step."""
    alpha, sigma = schedule.level(index)
    clean = schedule.clean(latents, prediction, index)
    return schedule.noised(clean, (latents - alpha * clean) / sigma, to)


def _sources(inputs: Pass, part: Part) -> Pass:
    rows, pairs = enumerate(inputs.rows), inputs.batch.outputs // 2
    return inputs.take([n for n, row in rows if row.part == part and row.output < pairs])
