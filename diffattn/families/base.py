"""The Family base class, which tells the core how a model lays out its tokens and inputs."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from diffattn import compat
from diffattn.errors import ModelError
from diffattn.families.streams import (
    Arguments,
    Branch,
    Request,
    Stream,
    TracedStream,
    encode_with_blocks,
)
from diffattn.families.token_layout import Extras, Grid, Tokens
from diffattn.protocols import Denoiser, Pipeline

__all__ = ["Branch", "Extras", "Family", "Grid", "Kind", "Part", "Rotary", "TrainedSize"]

TrainedSize = tuple[int | None, int | None, int | None]  # None for an axis that cannot vary
Kind = Literal["self", "cross", "joint"]
# A perturbed part reads the positive prompt through a weakened model, as in PAG.
Part = Literal["positive", "negative", "perturbed"]


class Rotary(NamedTuple):
    """Describes rotary positions, which rotate pairs of channels by a token's row and column."""

    channels: Sequence[int]  # of a head: for time, rows, columns and any further axes
    base: float
    is_centred: bool = False  # whether the middle is at 0, and the text runs along the diagonal
    text_at_corner: bool = True  # whether such text starts at the far corner, or else at 0
    spacing: float = 1  # between the positions of neighbouring tokens


class Family:
    """Describes one denoiser class and the pipelines that use it.

    The defaults fit an image transformer with joint attention and batched guidance. `inputs` are
    the arguments of the denoiser's forward pass by name, with the first of them as "latents".
    """

    BY_SHAPE: ClassVar[int] = -1  # see main_call

    denoiser: ClassVar[str]  # the name of its class
    # Segments follow one another in the text; the streams of one segment share their positions.
    text: ClassVar[tuple[tuple[Stream, ...], ...]] = ((Stream(),),)
    text_first: ClassVar[bool] = True  # in joint attention
    has_start_token: ClassVar[bool] = False  # whether the text of cross-attention begins with one
    fps: ClassVar[int | None] = None  # of its videos; None for pictures
    is_audio: ClassVar[bool] = False
    halves_grid: ClassVar[bool] = False  # whether deeper layers work on coarser grids
    # In latent cells, where it was trained at every size up to the area of this square.
    largest_side: ClassVar[int | None] = None
    usual_stride: ClassVar[tuple[int, int]] = (4, 8)  # of its VAE, in time and in space
    float32_components: ClassVar[tuple[str, ...]] = ()
    guides_above: ClassVar[float] = 1  # the guidance scale that leaves out the negative branch
    controlnet: ClassVar[str | None] = None  # the class that reads one from a single file
    limits: ClassVar[str] = ""  # a sentence on the layers that `kind` leaves out
    is_guess: ClassVar[bool] = False  # whether its tokens are to be found by probing
    # The rest is for processors that change the denoiser's inputs, or run it themselves.
    normalises_text: ClassVar[bool] = False  # each token, first of all, so that its scale is lost
    has_sound: ClassVar[bool] = False  # beside the video, and denoised by a scheduler of its own
    shifts_by_size: ClassVar[bool] = True  # whether a dynamic timestep shift follows the tokens
    time_input: ClassVar[str] = "timestep"
    text_input: ClassVar[str] = "encoder_hidden_states"
    # The inputs that the results of `encode_prompt` become, in order; None for those left out.
    encoded: ClassVar[tuple[str | None, ...]] = ("encoder_hidden_states",)
    # The same for the negative prompt, where it goes without the positive one's instruction.
    encoded_negative: ClassVar[tuple[str | None, ...]] = ()
    shared_inputs: ClassVar[tuple[str, ...]] = ()  # with no axis of rows
    layered_inputs: ClassVar[tuple[str, ...]] = ()  # with an axis of layers before that of rows
    listed_inputs: ClassVar[tuple[str, ...]] = ()  # lists with an item for each row
    prediction_sign: ClassVar[int] = 1  # between the denoiser and the scheduler
    # Where positions are added to patches: the module that does so, and the one that undoes it.
    patch_ends: ClassVar[tuple[str, str] | None] = None

    @property
    def is_video(self) -> bool:
        return self.fps is not None

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        """Return "self", "cross" or "joint" for the attention module `name`, or None to skip it."""
        return "joint"

    def run_order(self, name: str) -> int:
        """Return a key that sorts attention modules, by name, into the order they run in."""
        return 0

    def main_call(self, module: Any) -> int | None:
        """Return which attention call to edit, by index, if one module's forward makes several.

        None edits them all, for a module that attends once for each sample of the batch. BY_SHAPE
        edits the call whose number of keys matches the token layout.
        """
        return 0

    def patch(self, config: Any) -> Grid:
        """Return the latent cells in one token: (frames, height, width)."""
        return (1, config.patch_size, config.patch_size)

    def latent_size(self, inputs: Arguments) -> Grid:
        frames, height, width = (1, 1, *inputs["latents"].shape[2:])[-3:]
        return (frames, height, width)

    def text_length(self, inputs: Arguments) -> int:
        return inputs[self.text_input].shape[1]

    def extras(self, inputs: Arguments) -> Extras:
        return Extras()

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        """Return a pass's latent size, its text length, and its counts of other tokens."""
        return Tokens(self.latent_size(inputs), self.extras(inputs), self.text_length(inputs))

    def own_tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens | None:
        """Recompute the token layout for `inputs` whose batch or text has been changed.

        Return None unless the family overrides `tokens`: the default layout needs only the new text
        length.
        """
        if type(self).tokens is Family.tokens:
            return None
        found, device = self.tokens(inputs, config, request), inputs["latents"][0].device
        return found._replace(order=found.order and found.order.to(device))

    def trained_latent_size(self, config: Any) -> TrainedSize | None:
        size = config.get("sample_size")
        if size is None:
            return None
        height, width = (size, size) if isinstance(size, int) else size
        return (1, height, width)

    def checkpoint(self, config: Any) -> str | None:
        """Return the name of the published model that has this configuration, if known."""
        return None

    def rotary(self, config: Any) -> Rotary | None:
        return None

    def inner_ends(self, model: Denoiser, after_skip: bool) -> tuple[Any, ...]:
        """Return the two modules whose outputs enter and leave a UNet's coarser levels, or ().

        With `after_skip`, the skip connection from the first downsampler stays outside them.
        """
        return ()

    def held_mu(self, scheduler_config: Any, tokens: int, steps: int) -> float | None:
        """Return the pipeline's `mu` at this many tokens, if DyPE is to hold it there, or None."""
        return None

    def time_shift(self, scheduler_config: Any, tokens: int) -> float:
        """Return the pipeline's timestep shift for this many tokens, up to a constant factor."""
        if not ((config := scheduler_config).get("use_dynamic_shifting") and self.shifts_by_size):
            return 1.0
        span = config.max_image_seq_len - config.base_image_seq_len
        return math.exp(tokens * (config.max_shift - config.base_shift) / span)

    def vae_stride(self, pipe: Pipeline | None) -> tuple[int, int]:
        """Return the frames and pixels per latent cell. `pipe` is None for a bare denoiser."""
        in_time, in_space = self.usual_stride
        in_space = getattr(pipe, "vae_scale_factor", in_space)
        return (
            getattr(pipe, "vae_scale_factor_temporal", in_time),
            getattr(pipe, "vae_scale_factor_spatial", in_space),
        )

    def is_guided(self, request: Request) -> bool:
        """Return whether this generation has a negative guidance branch."""
        if request.guiders:
            return any(map(compat.reads_negative, request.guiders))
        by_scale = (request.arguments.get("guidance_scale") or 0) > 1
        return bool(getattr(request.pipe, "do_classifier_free_guidance", by_scale))

    def parts(self, request: Request, evaluation: int, rows_per_output: float) -> tuple[Part, ...]:
        """Return the guidance branch of each equal slice of the batch, in order.

        `evaluation` numbers the step's forward passes from 0. `rows_per_output` is the batch size
        divided by the number of pictures being made.
        """
        parts: tuple[Part, ...] = (
            ("negative", "positive") if self.is_guided(request) else ("positive",)
        )
        has_pag = getattr(request.pipe, "do_perturbed_attention_guidance", False)
        return (*parts, "perturbed") if has_pag else parts

    def gpu_dtype(self, config: Any) -> torch.dtype:
        return torch.bfloat16

    def from_picture(self, pipeline_config: Any) -> str | None:
        """Return the name of the image-to-video pipeline class for these weights, if any."""
        return None

    def guidance_scale(self, request: Request) -> float:
        """Return w, where the guided prediction is negative + w · (positive − negative)."""
        name = self.guidance_argument(request.pipe)
        return request.arguments[name] if self.is_guided(request) else 1.0

    def unguided(self, pipe: Pipeline) -> dict[str, float]:
        """Return the arguments that make the pipeline run without a negative branch."""
        known = inspect.signature(pipe.__call__).parameters
        return {name: 1.0 for name in [self.guidance_argument(pipe)] if name in known}

    def guidance_argument(self, pipe: Pipeline) -> str:
        return "guidance_scale"

    def encode_text(self, request: Request, branch: Branch = "positive") -> Arguments:
        """Encode the request's `prompt`, and return the denoiser inputs that result, by name."""
        pipe, given = request
        if compat.is_modular(pipe):
            return encode_with_blocks(request, self.encoded)
        options = [value for name, value in given.items() if name.endswith("attention_kwargs")]
        texts, is_negative = list(given["prompt"]), branch == "negative"  # some pipelines write it
        offered = {
            **{name: value for name, value in given.items() if "embeds" not in name},
            "prompt": [""] * len(texts) if is_negative else texts,
            "negative_prompt": texts if is_negative else None,
            "image": given.get("encoder_image"),
            "batch_size": len(texts),
            "device": compat.execution_device(pipe),
            "do_classifier_free_guidance": is_negative,
            "lora_scale": next((each.get("scale") for each in options if each), None),
        }
        names = inspect.signature(pipe.encode_prompt).parameters
        offered |= {name: 1 for name in names if name.endswith("_per_prompt")}
        results = pipe.encode_prompt(**{name: offered[name] for name in names if name in offered})
        results = results if isinstance(results, tuple) else (results,)
        inputs = self.encoded_negative if is_negative else self.encoded
        return {name: each for name, each in zip(inputs, results, strict=False) if name}

    def uncached(self, inputs: Arguments) -> Arguments:
        """Return the inputs without a cache that holds the keys of the pipeline's own text."""
        return inputs

    def has_timed_text(self, model: Denoiser) -> bool:
        """Return whether the keys of cross-attention depend on the timestep too."""
        return False

    def leading_tokens(self, inputs: Arguments) -> int:
        """Return how many tokens lead the "latents" input and are absent from the output."""
        return 0

    def with_text(self, inputs: Arguments, text: Arguments) -> Arguments:
        """Return a dict of the inputs that must change to use `text`, a result of `encode_text`."""
        return {name: _cast_like(value, inputs.get(name)) for name, value in text.items()}

    def embeddings(self, inputs: Arguments) -> Tensor:
        """Return the text embeddings among the denoiser's inputs: (batch, tokens, channels)."""
        return inputs[self.text_input]

    def with_embeddings(self, inputs: Arguments, embeddings: Tensor) -> Arguments:
        return {self.text_input: embeddings}

    def with_timestep(self, inputs: Arguments, timestep: Tensor, config: Any) -> Arguments:
        """Return a dict of the inputs that must change to run at this scheduler timestep."""
        if self.has_sound:
            raise ModelError(
                "This model cannot run at another timestep, since its sound keeps a noise level "
                "of its own. Use the pass at the timestep that it has."
            )
        given = torch.as_tensor(inputs[self.time_input])
        return {self.time_input: self.model_time(timestep, config).to(given).expand_as(given)}

    def model_time(self, timestep: Tensor, config: Any) -> Tensor:
        return timestep

    def latent_channels(self, config: Any) -> int:
        """Return the number of latent channels, not counting conditions or variances."""
        return min(config.in_channels, config.get("out_channels") or config.in_channels)

    def to_grid(self, given: Any, size: Grid) -> Tensor:
        """Reshape the pipeline's latents to (rows, channels, frames, height, width)."""
        return given.reshape(*given.shape[:2], *size)

    def from_grid(self, grid: Tensor, like: Any) -> Any:
        """Reshape a result of `to_grid` back to the form of `like`, keeping its extra tokens."""
        return grid.reshape(*grid.shape[:2], *like.shape[2:])

    def encode_picture(self, pipe: Pipeline, pixels: Tensor) -> Tensor:
        """Encode pixels in [-1, 1], (rows, 3, [frames,] height, width), to a grid of latents."""
        if getattr(pipe, "vae", None) is None:
            raise ModelError(f"This {type(pipe).__name__} has no VAE to encode a picture with.")
        return self.normalised(pipe.vae, _posterior_mean(pipe, pixels))

    def normalised(self, vae: Any, grid: Tensor) -> Tensor:
        """Rescale a VAE's latents to the scale that the denoiser expects."""
        config = vae.config
        centred = standardised(grid, config.get("latents_mean"), config.get("latents_std"))
        return (centred - (config.get("shift_factor") or 0)) * config.get("scaling_factor", 1)


class SelfThenCross(Family):
    """Describes models whose blocks have self-attention `attn1`, then cross-attention `attn2`."""

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        return "cross" if name.endswith("attn2") else "self"


class UNet(Family):
    halves_grid = True

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        return "cross" if model.get_submodule(name).is_cross_attention else "self"

    def run_order(self, name: str) -> int:
        return name.startswith("up_blocks") - name.startswith("down_blocks")

    def patch(self, config: Any) -> Grid:
        return (1, 1, 1)

    def inner_ends(self, model: Denoiser, after_skip: bool) -> tuple[Any, ...]:
        if not getattr(down := model.down_blocks[0], "downsamplers", None):
            return ()
        layers = getattr(up := model.up_blocks[-2], "attentions", up.resnets)
        return (down, layers[-2]) if after_skip else (down.downsamplers[0], layers[-1])

    def gpu_dtype(self, config: Any) -> torch.dtype:
        return torch.float16


class TwoCallGuidance(Family):
    """Describes pipelines that guide with two forward passes a step, the positive one first."""

    def is_guided(self, request: Request) -> bool:
        if request.guiders or hasattr(request.pipe, "do_classifier_free_guidance"):
            return super().is_guided(request)
        # Here `guidance_scale` is an input of a distilled model, and makes no second branch.
        given = request.arguments
        negatives = (given.get("negative_prompt"), given.get("negative_prompt_embeds"))
        return given.get("true_cfg_scale", 1) > 1 and any(x is not None for x in negatives)

    def parts(self, request: Request, evaluation: int, rows_per_output: float) -> tuple[Part, ...]:
        return ("negative",) if evaluation == 1 and self.is_guided(request) else ("positive",)

    def guidance_argument(self, pipe: Pipeline) -> str:
        is_plain = hasattr(type(pipe), "do_classifier_free_guidance")
        return "guidance_scale" if is_plain else "true_cfg_scale"


class Packed(Family):
    """Describes pipelines that pack 2×2 latent cells into a token, and count time from 0 to 1."""

    def model_time(self, timestep: Tensor, config: Any) -> Tensor:
        return timestep / 1000

    def to_grid(self, given: Tensor, size: Grid) -> Tensor:
        _, height, width = size
        tokens = given[:, : height * width // 4].mT.unflatten(2, (height // 2, width // 2))
        return torch.pixel_shuffle(tokens, 2)[:, :, None]

    def from_grid(self, grid: Tensor, like: Tensor) -> Tensor:
        tokens = torch.pixel_unshuffle(grid[:, :, 0], 2).flatten(2).mT
        return torch.cat([tokens, like[:, tokens.shape[1] :]], 1)


class PictureLast(Family):
    """Describes pipelines whose latents are tokens, with the picture's after any references'."""

    side: ClassVar[int] = 1  # of a token, in latent cells

    def to_grid(self, given: Tensor, size: Grid) -> Tensor:
        frames, height, width = size[0], size[1] // self.side, size[2] // self.side
        own = given[..., -frames * height * width :, :]
        tokens = own.reshape(-1, frames, height, width, given.shape[-1]).movedim(4, 2)
        return torch.pixel_shuffle(tokens, self.side).transpose(1, 2)

    def from_grid(self, grid: Tensor, like: Tensor) -> Tensor:
        tokens = torch.pixel_unshuffle(grid.transpose(1, 2), self.side).movedim(2, 4)
        own = tokens.reshape(*like.shape[:-2], -1, like.shape[-1])
        return torch.cat([like[..., : -own.shape[-2], :], own], -2)


class Unknown(Family):
    """Stands in for a model with no registered family. Trial passes infer its token layout."""

    text = ((TracedStream(),),)
    halves_grid = True
    has_start_token = True  # as with CLIP
    is_guess = True
    limits = "diffattn has no description of this model. Give one with diffattn.families.register."

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        is_cross = getattr(model.get_submodule(name), "is_cross_attention", False)
        return "cross" if is_cross else "self"

    def main_call(self, module: Any) -> int:
        return self.BY_SHAPE

    def patch(self, config: Any) -> Grid:
        size = config.get("patch_size")
        return (1, size, size) if isinstance(size, int) else (1, 1, 1)

    def latent_size(self, inputs: Arguments) -> Grid:
        # The axes of a video come in several orders, so only pictures are guessed at.
        is_picture = getattr(inputs["latents"], "ndim", 0) == 4
        return super().latent_size(inputs) if is_picture else (0, 0, 0)

    def text_length(self, inputs: Arguments) -> int:
        return 0

    def trained_latent_size(self, config: Any) -> TrainedSize | None:
        is_square = isinstance(config.get("sample_size"), int)
        return super().trained_latent_size(config) if is_square else None


def _posterior_mean(pipe: Pipeline, pixels: Tensor) -> Tensor:
    """Encode pixels to the VAE's unscaled mean: (rows, channels, frames, height, width)."""
    vae, dtype = pipe.vae, pipe.vae.dtype
    if pixels.ndim == 4 and any(isinstance(each, torch.nn.Conv3d) for each in vae.modules()):
        pixels = pixels[:, :, None]
    overflows = dtype == torch.float16 and vae.config.get("force_upcast")
    try:
        if overflows:
            vae.float()
        encoded = vae.encode(pixels.to(compat.execution_device(pipe), vae.dtype))
    finally:
        if overflows:
            vae.half()
    mean = encoded.latent_dist.mode() if hasattr(encoded, "latent_dist") else encoded[0]
    return (mean if mean.ndim == 5 else mean[:, :, None]).float()


def standardised(
    grid: Tensor, mean: Sequence[float] | Tensor | None, spread: Sequence[float] | Tensor | None
) -> Tensor:
    if mean is None or spread is None:
        return grid
    centre, unit = (torch.as_tensor(x).to(grid).view(-1, 1, 1, 1) for x in (mean, spread))
    return (grid - centre) / unit


def _cast_like(value: Any, other: Any) -> Any:
    return value.to(other) if isinstance(value, Tensor) and isinstance(other, Tensor) else value
