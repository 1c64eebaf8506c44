import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from pydantic import AfterValidator, Field
from torch import Tensor

from diffattn.errors import PromptError
from diffattn.extend import (
    EVERY_WORD,
    Batch,
    Bias,
    Call,
    Edit,
    EncodedText,
    Evaluation,
    Fraction,
    Pass,
    Processor,
    index_of,
)
from diffattn.families.base import Family, Kind, Part
from diffattn.images.regions import Region, warn_if_stretched
from diffattn.processors.layout.lora_tags import LoraSwitch, Tag, tags_in, without_tags
from diffattn.processors.layout.regions import video_requirement
from diffattn.protocols import Pipeline

FINE = 5  # latent cells
MOST_REGIONS = 64  # each costs a pass of the denoiser


def _not_empty(prompt: str) -> str:
    if not (tags_in(prompt) or prompt.strip()):
        raise ValueError("a region needs a prompt or a LoRA")
    return prompt


@dataclass
class _State:
    loras: LoraSwitch | None = None
    texts: dict[str, EncodedText] = field(default_factory=dict)
    batches: dict[Hashable, Batch] = field(default_factory=dict)
    # On the device, and as large as the latents.
    covers: Tensor | None = None
    noise: Tensor | None = None
    background: tuple[int, Tensor] | None = None  # with the index of its timestep


class RegionalPrompts(Processor):
    """Give each region its own prompt and LoRAs. The pipeline's own prompt draws the rest.

    Each region costs a pass of the denoiser, with its own text and LoRAs, in which only the region
    attends to the words. The predictions are blended by place, and at first each region is shown
    on a plain ground, as in MultiDiffusion (Bar-Tal et al., 2023, arXiv 2302.08113).
    """

    regions: Annotated[
        dict[Annotated[str, AfterValidator(_not_empty)], Region],
        Field(min_length=1, max_length=MOST_REGIONS),
    ]
    """For each prompt a box (x0, y0, x1, y1) or a mask. <lora:name:0.8> keeps a LoRA to it."""
    strength: Fraction = 1.0
    """The share of a region's prompt inside it. The base prompt has the rest."""
    alone: Fraction = 0.7
    """The share of the schedule in which a region sees only itself. Less joins them better."""
    truncate: bool = False
    """Cut off a prompt that is longer than a text encoder reads. By default it is refused."""

    prompt_settings: ClassVar[tuple[str, ...]] = ("texts",)
    needs_grid: ClassVar[bool] = True
    runs_side_passes: ClassVar[bool] = True

    @property
    def texts(self) -> list[str]:
        """Return the regions' prompts, without their LoRA tags."""
        return [*map(without_tags, self.regions)]

    @property
    def loras(self) -> list[Tag]:
        return [tag for prompt in self.regions for tag in tags_in(prompt)]

    def drawn_prompts(self) -> Sequence[str]:
        return self.texts

    def layer_kinds(self) -> Sequence[Kind]:
        return ("cross", "joint")

    def unmet_requirement(self, family: Family) -> str | None:
        return video_requirement(getattr(self, "regions", {}).values(), family)

    def start(self) -> _State:
        return _State()

    def holding(self, pipe: Pipeline) -> contextlib.AbstractContextManager[None]:
        return LoraSwitch(pipe, self.loras).off()

    def change_prediction(self, now: Evaluation, prediction: Tensor) -> Tensor:
        if not self.strength:
            now.log.note("its strength is 0")
            return prediction
        state: _State = now.state
        state.loras = state.loras or LoraSwitch(now.pipe, self.loras)
        warn_if_stretched(self.regions.values(), now.geometry.latent_size, now.log.warn)
        for prompt in (x for x in self.regions if without_tags(x) and x not in state.texts):
            with state.loras.on(tags_in(prompt)):  # all now, so an offloaded denoiser leaves once
                state.texts[prompt] = _encoded(now, prompt, self.truncate)
        covers = self._covers(state, prediction)
        shares = self.strength * covers / covers.sum(0).clamp(min=1)
        # Of the whole schedule, since image-to-image begins where things have their places.
        is_isolated = now.inputs.index / len(now.schedule) < self.alone
        background = _background(now, prediction) if is_isolated else None
        blend = (1 - shares.sum(0)) * prediction
        for prompt, cover, share in zip(self.regions, covers, shares, strict=True):
            inputs = now.inputs
            if background is not None:
                inputs = inputs.with_latents(now.latents.where(cover > 0, background))
            own = prediction.clone()
            with state.loras.on(tags := tags_in(prompt)):
                for part in inputs.batch.parts:
                    if part != "negative" or tags or background is not None:  # or nothing differs
                        rows = [n for n, row in enumerate(inputs.rows) if row.part == part]
                        own[index_of(rows, own.device)] = self._draw(now, inputs, part, prompt)
            blend += share * own
        return blend

    def _covers(self, state: _State, like: Tensor) -> Tensor:
        """Return each region's share of each latent cell: (regions, frames, height, width)."""
        if state.covers is None or state.covers.shape[1:] != like.shape[2:]:
            frames, height, width = like.shape[2:]
            covers = [each.cover((frames, height, width)) for each in self.regions.values()]
            state.covers = torch.stack(covers).to(like.device)
        return state.covers

    def _draw(self, now: Evaluation, inputs: Pass, part: Part, prompt: str) -> Tensor:
        inputs, edits = inputs.only(part), None
        if part != "negative" and without_tags(prompt):
            inputs = inputs.with_text(now.state.texts[prompt])
            edits = functools.partial(self._confine, self.regions[prompt])
        # The same one in every step, since processors keep things by it.
        batch = now.state.batches.setdefault((now.batch, part, prompt), inputs.batch)
        return now.run(dataclasses.replace(inputs, batch=batch), edits)

    def _confine(self, region: Region, call: Call) -> Iterator[Edit]:
        if (bias := call.once(_only_inside, region)).keys:
            yield bias


def _only_inside(call: Call, region: Region) -> Bias:
    keys, cover = call.find([EVERY_WORD]), region.cover(call.geometry.grid).flatten()
    others = (call.picture.start, call.attention.q.shape[2] - call.picture.stop)
    return Bias(keys.positions, F.pad(cover.log(), others)[:, None].to(keys.members.device))


def _encoded(now: Evaluation, prompt: str, truncate: bool) -> EncodedText:
    """Return a region's encoded prompt. Its LoRAs must be on, since they may change encoders."""
    text = now.encode(without_tags(prompt))
    for mark in text.prompts.marks(["positive"]):
        text.prompts.require(mark, ["positive"])
    limits = [x.limit for x in text.prompts.tokenized("positive", 0) if x.is_cut]
    if limits and not truncate:
        raise PromptError(
            f"A text encoder reads only {min(limits)} tokens, so the region's prompt "
            f"{prompt[:60]!r} would lose its end. Shorten it, or give truncate=true."
        )
    return text


def _fine_noise(shape: torch.Size) -> Tensor:
    """Return fixed high-frequency noise. A model would see objects in the low frequencies."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0x9E3779B9))
    fine = noise - F.avg_pool2d(noise, FINE, 1, FINE // 2)
    return fine / fine.std()


def _background(now: Evaluation, prediction: Tensor) -> Tensor:
    """Return flat latents of the base prompt's median colour, with this step's amount of noise."""
    state, index, latents = now.state, now.inputs.index, now.latents
    if state.noise is None or state.noise.shape != latents.shape[1:]:
        state.noise, state.background = _fine_noise(latents.shape[1:]).to(latents.device), None
    if state.background is None or state.background[0] != index:  # both branches must see the same
        parts, outputs = now.batch.parts, now.batch.outputs
        own = prediction.split(outputs)[parts.index("positive") if "positive" in parts else 0]
        values = now.schedule.clean(latents, own, index).flatten(2).sort().values
        colour = values[..., values.shape[2] // 2, None, None, None]
        state.background = (index, now.schedule.noised(colour, state.noise, index))
    return state.background[1]
