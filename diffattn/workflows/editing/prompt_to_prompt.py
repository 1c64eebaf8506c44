import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field, model_validator
from torch import Tensor

from diffattn.core.attach import attach
from diffattn.errors import ModelError, PromptError, SettingError, error_field
from diffattn.extend import (
    GRADIENT_MEMORY,
    PARTS,
    Call,
    Edit,
    Evaluation,
    Fraction,
    Layers,
    Observe,
    OneOrMore,
    Processor,
    Stepped,
    Word,
    Workflow,
    WorkflowOutput,
)
from diffattn.families.base import Kind
from diffattn.images.pictures import read_mask
from diffattn.images.reading import size_text, warn_once
from diffattn.images.regions import Region, warn_if_stretched
from diffattn.processors.analysis.running_maps import RunningMaps
from diffattn.prompts.words import Marked, occurrences
from diffattn.protocols import Pipeline
from diffattn.workflows.editing.injection import Injection, is_coarse
from diffattn.workflows.editing.inversion import Inversion
from diffattn.workflows.pipelines import checked_pictures
from diffattn.workflows.scenes import generator_in
from diffattn.workflows.sizes import read_and_crop, working_size

Iterations = Annotated[int, Field(ge=0, le=1000)]


class PromptToPrompt(Workflow):
    """Edit a picture by editing its prompt.

    The prompt and the target are denoised together from the same noise, and the target takes over
    the prompt's attention. With an `image`, that noise is found by inversion.
    After Prompt-to-Prompt (Hertz et al., 2022, arXiv 2208.01626).
    """

    takes = ("image", "mask")
    prompts = ("target",)

    target: Annotated[str, Field(pattern=r"\S")]
    """The edited prompt."""
    mode: Literal["replace", "refine"] = "replace"
    """Whether changed words take the attention of those that they replace, or find their own."""
    weights: dict[Word, Annotated[float, Field(ge=-100, le=100)]] = Field(default={})
    """Multipliers for the attention to words of the target."""
    words: Annotated[tuple[Word, ...], OneOrMore] = ()
    """Change only the place of these words, of either prompt. A mask can stand in for them."""
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """The place of `words` is where their attention is above this share of its range."""
    cross_attention: Fraction = 0.8
    """The share of the steps in which the target attends to words as the source does."""
    self_attention: Fraction = 0.4
    """The share of the steps in which the target takes the source's self-attention, and shapes."""
    null_text: Iterations = 0
    """With an `image`: updates of the negative prompt in each step, by null-text inversion."""
    layers: Layers | None = None
    """Where attention is taken over. By default everywhere but in a UNet's fine self-attention."""

    @model_validator(mode="after")
    def _weights_act(self) -> Self:
        if self.weights and not self.cross_attention:
            raise ValueError("`weights` act only while `cross_attention` lasts, so raise that")
        return self

    def baseline(self) -> "PromptToPrompt":
        """Return a workflow that draws the target from the same noise, sharing no attention."""
        return PromptToPrompt(self.target, cross_attention=0, self_attention=0)

    def kept_bytes(self, keys: float, is_unet: bool) -> float:
        return GRADIENT_MEMORY * keys if self.null_text else 0

    def run(self, pipe: Pipeline, *processors: Processor, **arguments: Any) -> WorkflowOutput:
        image, mask = checked_pictures(self, pipe, arguments)
        self._check(pipe, arguments, mask)
        own: list[Processor] = []
        if self.cross_attention or self.self_attention:
            shared = {name: value for name, value in self if name in Injection.model_fields}
            own.append(Injection(replaces=self.mode == "replace", **shared))
        used = {}
        if image is not None:
            image, mask = read_and_crop(self, image, mask, arguments)
            work, _ = working_size(pipe, image.size, arguments)
            if work != image.size:
                warn_once(
                    f"The picture is {size_text(image.size)}, and is edited and returned at "
                    f"{size_text(work)}. Set `size` for another; Inpaint keeps a picture's own."
                )
            # Rounding may change the shape, and with that the size of a replay or a mask's fit.
            if mask is None and working_size(pipe, work, arguments)[0] == work:
                used["image"] = image.resize(work, Image.Resampling.LANCZOS)
            arguments["width"], arguments["height"] = work
            own.append(self._inversion(image, arguments["prompt"]))
        elif self.null_text:
            raise SettingError(
                "`null_text` is for inverting an `image`. Give one, or leave it out."
            )
        if mask is not None:
            size = image.size if image else (arguments.get("width", 0), arguments.get("height", 0))
            with error_field("mask"):
                own.append(MaskBlend(mask=Region.of(read_mask(mask, size if all(size) else None))))
        elif self.words:
            own.append(LocalBlend(words=self.words, threshold=self.threshold))
        with attach(pipe, *processors, *own) as run:
            outputs = list(pipe(**_paired(pipe, self.target, arguments))[0])
        pairs = len(outputs) // 2
        names = ["original", *(f"original {n + 1}" for n in range(1, pairs))]
        if used and getattr(outputs[0], "size", None) != work:  # the pipeline rounded it
            used = {}
        originals = dict(zip(names, outputs, strict=False))
        return WorkflowOutput(outputs[pairs:], run.report(), originals, used=used)

    def _inversion(self, image: Image.Image, prompt: str) -> Processor:
        return Inversion(image=image, null_text=self.null_text)

    def _check(self, pipe: Pipeline, arguments: dict[str, Any], mask: Any) -> None:
        name, prompt = type(self).__name__, arguments.get("prompt")
        parameters = inspect.signature(pipe.__call__).parameters
        needs_image = "image" in parameters and parameters["image"].default is not None
        if "prompt" not in parameters or "strength" in parameters or needs_image:
            raise ModelError(
                f"{name} needs a pipeline that starts from text alone, and {type(pipe).__name__} "
                "does not. Load the text-to-image one: it can edit your own `image` too."
            )
        if not isinstance(prompt, str) or not prompt.strip():
            raise PromptError(f"{name} needs one `prompt`, which describes the picture as it is.")
        for key, value in arguments.items():
            if value is not None and re.search(r"^prompt_\d|prompt_embeds", key):
                raise SettingError(f"{name} aligns the words of two prompts. Leave `{key}` out.")
        for word in self.weights:
            if isinstance(word, str) and not occurrences(word, Marked(self.target)):
                raise PromptError(f"{word!r} has a weight, but is not in the target.")
        if mask is not None and self.words:
            raise SettingError(
                "`words` and a mask both say what may change. Keep one of them.", "mask"
            )


def _paired(pipe: Pipeline, target: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return call arguments for a batch of the prompt and then `target`, with the same noise."""
    copies = [arguments[name] for name in arguments if name.endswith("_per_prompt")]
    count = (copies and copies[0]) or 1
    paired = {"output_type": "pil", "return_dict": False}
    for name, value in arguments.items():
        if re.fullmatch(r"negative_prompt(_\d)?", name) and isinstance(value, str):
            paired[name] = [value] * 2 * count
        elif name == "latents" and value is not None:
            paired[name] = torch.cat([value, value])
        elif not name.endswith("_per_prompt"):
            paired[name] = value
    given = generator_in(arguments)
    generators = given if isinstance(given, list) else [given] * count
    clones = {each: each.clone_state() for each in generators}
    return paired | {
        "prompt": [arguments["prompt"]] * count + [target] * count,
        "generator": [*generators, *map(clones.get, generators)],
    }


class MaskBlend(Processor):
    """Keeps the target's latents equal to the source's outside a given mask."""

    mask: Region

    def after_step(self, now: Evaluation, stepped: Stepped) -> Tensor:
        warn_if_stretched([self.mask], now.geometry.latent_size, now.log.warn)
        return _blended(stepped.latents, self.mask.cover(now.geometry.latent_size) > 0)


class LocalBlend(Processor):
    """Keeps the target's latents equal to the source's, except where either attends to `words`."""

    words: tuple[Word, ...]
    threshold: float

    def layer_kinds(self) -> Sequence[Kind]:
        return ("cross", "joint")

    def required_words(self) -> Sequence[Word]:
        return self.words

    def start(self) -> RunningMaps:
        return RunningMaps()

    def edits(self, call: Call) -> Iterator[Edit]:
        keys = call.find(self.words)
        keys = keys._replace(members=keys.members.amax(-1, keepdim=True))
        if is_coarse(call) and keys.positions:
            yield Observe(keys.positions, lambda p: call.state.add(call, call.word_maps(p, keys)))

    def after_step(self, now: Evaluation, stepped: Stepped) -> Tensor:
        maps = now.state.mean()[PARTS.index("positive") :: len(PARTS)]
        maps = F.max_pool3d(maps, (1, 3, 3), stride=1, padding=(0, 1, 1))
        low, high = maps.amin((2, 3, 4), keepdim=True), maps.amax((2, 3, 4), keepdim=True)
        source, target = (maps - low > self.threshold * (high - low)).chunk(2)
        mask = F.interpolate((source | target).float(), stepped.latents.shape[2:])
        return _blended(stepped.latents, mask > 0)


def _blended(latents: Tensor, mask: Tensor) -> Tensor:
    source, target = latents.chunk(2)
    return torch.cat([source, torch.where(mask.to(source.device), target, source)])
