"""What the core needs to know about a family of models."""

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
from diffattn.families.tokens import Extras, Grid, Tokens
from diffattn.protocols import Denoiser, Pipeline

__all__ = ["Branch", "Extras", "Family", "Grid", "Kind", "Part", "Rotary", "TrainedSize"]

TrainedSize = tuple[int | None, int | None, int | None]  # None for an axis that cannot vary
Kind = Literal["self", "cross", "joint"]
# A perturbed part reads the positive prompt through a weakened model, as in PAG.
Part = Literal["positive", "negative", "perturbed"]


class Rotary(NamedTuple):
    """Rotary positions that turn neighbouring channels in pairs, by the token's row and column."""

    channels: Sequence[int]  # of a head: for time, rows, columns and any further axes
    base: float
    is_centred: bool = False  # whether the middle is at 0, and the text starts at the far corner


class Family:
    """A description of one denoiser class and of the pipelines around it.

    The defaults fit an image transformer with joint attention and batched guidance. `inputs` are
    the arguments of the denoiser's forward pass by name, with the first of them as "latents".
    """

    BY_SHAPE: ClassVar[int] = -1  # see main_call

    denoiser: ClassVar[str]  # the name of its class
    # Segments follow one another in the text; the streams of one segment share their positions.
    text: ClassVar[tuple[tuple[Stream, ...], ...]] = ((Stream(),),)
    text_first: ClassVar[bool] = True  # in joint attention
    fps: ClassVar[int | None] = None  # of its videos; None for pictures
    is_audio: ClassVar[bool] = False
    halves_grid: ClassVar[bool] = False  # whether deeper layers work on coarser grids
    usual_stride: ClassVar[tuple[int, int]] = (4, 8)  # of its VAE, in time and in space
    float32_components: ClassVar[tuple[str, ...]] = ()
    guides_above: ClassVar[float] = 1  # the guidance scale that leaves out the negative branch
    controlnet: ClassVar[str | None] = None  # the class that reads one from a single file
    limits: ClassVar[str] = ""  # a sentence on the layers that `kind` leaves out
    is_guess: ClassVar[bool] = False  # whether its tokens are to be found by probing
    # The rest is for processors that change the denoiser's inputs, or run it themselves.
    takes_step_hooks: ClassVar[bool] = True  # False where the rest has not been described
    text_input: ClassVar[str] = "encoder_hidden_states"
    # The inputs that the results of `encode_prompt` become, in order; None for those left out.
    encoded: ClassVar[tuple[str | None, ...]] = ("encoder_hidden_states",)
    shared_inputs: ClassVar[tuple[str, ...]] = ()  # with no axis of rows
    listed_inputs: ClassVar[tuple[str, ...]] = ()  # lists with an item for each row
    prediction_sign: ClassVar[int] = 1  # between the denoiser and the scheduler
    # Where positions are added to patches: the module that does so, and the one that undoes it.
    patch_ends: ClassVar[tuple[str, str] | None] = None

    @property
    def is_video(self) -> bool:
        return self.fps is not None

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        """The role of the attention module of this name, or None to leave it alone."""
        return "joint"

    def run_order(self, name: str) -> int:
        """A sort key, for models that define their layers in another order than they run them."""
        return 0

    def main_call(self, module: Any) -> int | None:
        """Which of a layer's attention calls is ours, or None if it makes one for each row.

        With BY_SHAPE it is the one that has all the keys of the tokens' `order`.
        """
        return 0

    def patch(self, config: Any) -> Grid:
        """Latent cells per token."""
        return (1, config.patch_size, config.patch_size)

    def latent_size(self, inputs: Arguments) -> Grid:
        frames, height, width = (1, 1, *inputs["latents"].shape[2:])[-3:]
        return (frames, height, width)

    def text_length(self, inputs: Arguments) -> int:
        return inputs[self.text_input].shape[1]

    def extras(self, inputs: Arguments) -> Extras:
        return Extras()

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        """The three above, for a model whose inputs alone do not tell them, or their order."""
        return Tokens(self.latent_size(inputs), self.extras(inputs), self.text_length(inputs))

    def trained_latent_size(self, config: Any) -> TrainedSize | None:
        size = config.get("sample_size")
        if size is None:
            return None
        height, width = (size, size) if isinstance(size, int) else size
        return (1, height, width)

    def checkpoint(self, config: Any) -> str | None:
        """The published model that has this configuration, for settings that were tuned on it."""
        return None

    def rotary(self, config: Any) -> Rotary | None:
        return None

    def resamplers(self, model: Denoiser) -> tuple[Any, Any] | None:
        """The modules that first halve the grid and last double it, if it is ever halved."""
        return None

    def time_shift(self, scheduler_config: Any, tokens: int) -> float:
        """By how much the pipeline shifts its timesteps for this many tokens, up to a constant."""
        if not (config := scheduler_config).get("use_dynamic_shifting"):
            return 1.0
        span = config.max_image_seq_len - config.base_image_seq_len
        return math.exp(tokens * (config.max_shift - config.base_shift) / span)

    def vae_stride(self, pipe: Pipeline | None) -> tuple[int, int]:
        """Frames and pixels per latent cell. `pipe` is None for a bare denoiser."""
        in_time, in_space = self.usual_stride
        in_space = getattr(pipe, "vae_scale_factor", in_space)
        return (
            getattr(pipe, "vae_scale_factor_temporal", in_time),
            getattr(pipe, "vae_scale_factor_spatial", in_space),
        )

    def is_guided(self, request: Request) -> bool:
        """Whether this call of the pipeline has a negative branch."""
        if request.guiders:
            return any(map(compat.reads_negative, request.guiders))
        by_scale = (request.arguments.get("guidance_scale") or 0) > 1
        return bool(getattr(request.pipe, "do_classifier_free_guidance", by_scale))

    def parts(self, request: Request, evaluation: int, rows_per_output: float) -> tuple[Part, ...]:
        """The equal parts of the batch, in the given evaluation since the last scheduler step."""
        parts: tuple[Part, ...] = (
            ("negative", "positive") if self.is_guided(request) else ("positive",)
        )
        has_pag = getattr(request.pipe, "do_perturbed_attention_guidance", False)
        return (*parts, "perturbed") if has_pag else parts

    def gpu_dtype(self, config: Any) -> torch.dtype:
        return torch.bfloat16

    def from_picture(self, pipeline_config: Any) -> str | None:
        """The pipeline class in which these same weights make a video from a picture."""
        return None

    def guidance_scale(self, request: Request) -> float:
        """The w of this call's prediction, negative + w · (positive − negative)."""
        name = self.guidance_argument(request.pipe)
        return request.arguments[name] if self.is_guided(request) else 1.0

    def unguided(self, pipe: Pipeline) -> dict[str, float]:
        """The arguments that leave a call of the pipeline without a negative branch."""
        known = inspect.signature(pipe.__call__).parameters
        return {name: 1.0 for name in [self.guidance_argument(pipe)] if name in known}

    def guidance_argument(self, pipe: Pipeline) -> str:
        return "guidance_scale"

    def encode_text(self, request: Request) -> Arguments:
        """The denoiser's inputs that come from this call's `prompt`."""
        pipe, given = request
        if compat.is_modular(pipe):
            return encode_with_blocks(request, self.encoded)
        options = [value for name, value in given.items() if name.endswith("attention_kwargs")]
        offered = {
            **given,
            "prompt": list(given["prompt"]),  # some pipelines write to it
            "device": compat.execution_device(pipe),
            "do_classifier_free_guidance": False,
            "lora_scale": next((each.get("scale") for each in options if each), None),
        }
        names = inspect.signature(pipe.encode_prompt).parameters
        offered |= {name: 1 for name in names if name.endswith("_per_prompt")}
        results = pipe.encode_prompt(**{name: offered[name] for name in names if name in offered})
        results = results if isinstance(results, tuple) else (results,)
        return {name: each for name, each in zip(self.encoded, results, strict=False) if name}

    def with_text(self, inputs: Arguments, text: Arguments) -> Arguments:
        """The inputs that change for a result of `encode_text` with as many rows."""
        return {name: _cast_like(value, inputs.get(name)) for name, value in text.items()}

    def embeddings(self, inputs: Arguments) -> Tensor:
        """The text: (rows, tokens, channels)."""
        return inputs[self.text_input]

    def with_embeddings(self, inputs: Arguments, embeddings: Tensor) -> Arguments:
        return {self.text_input: embeddings}

    def with_timestep(self, inputs: Arguments, timestep: Tensor, config: Any) -> Arguments:
        """The inputs that change for one of the scheduler's timesteps."""
        given = torch.as_tensor(inputs["timestep"])
        return {"timestep": self.model_time(timestep, config).to(given).expand_as(given)}

    def model_time(self, timestep: Tensor, config: Any) -> Tensor:
        return timestep

    def latent_channels(self, config: Any) -> int:
        """Beyond these, inputs hold conditions and outputs hold variances."""
        return min(config.in_channels, config.get("out_channels") or config.in_channels)

    def to_grid(self, given: Any, size: Grid) -> Tensor:
        """From latents as the pipeline holds them to (rows, channels, frames, height, width)."""
        return given.reshape(*given.shape[:2], *size)

    def from_grid(self, grid: Tensor, like: Any) -> Any:
        """The reverse. Any tokens of other pictures come from `like`."""
        return grid.reshape(*grid.shape[:2], *like.shape[2:])

    def encode_picture(self, pipe: Pipeline, pixels: Tensor) -> Tensor:
        """From (rows, 3, [frames,] height, width) in [-1, 1] to a grid of clean latents."""
        if getattr(pipe, "vae", None) is None:
            raise ModelError(f"This {type(pipe).__name__} has no VAE to encode a picture with.")
        return self.normalised(pipe.vae, _posterior_mean(pipe, pixels))

    def normalised(self, vae: Any, grid: Tensor) -> Tensor:
        """The VAE's latents on the denoiser's scale."""
        config = vae.config
        centred = standardised(grid, config.get("latents_mean"), config.get("latents_std"))
        return (centred - (config.get("shift_factor") or 0)) * config.get("scaling_factor", 1)


class SelfThenCross(Family):
    """Blocks of self-attention, `attn1`, and cross-attention, `attn2`."""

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

    def resamplers(self, model: Denoiser) -> tuple[Any, Any] | None:
        down = getattr(model.down_blocks[0], "downsamplers", None)
        up = down and getattr(model.up_blocks[-2], "upsamplers", None)
        return (down[0], up[0]) if down and up else None

    def gpu_dtype(self, config: Any) -> torch.dtype:
        return torch.float16


class TwoCallGuidance(Family):
    """Guidance by two evaluations per step, the positive one first."""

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
    """The pipeline makes each 2×2 latent cells one token, and counts time from 0 to 1."""

    def model_time(self, timestep: Tensor, config: Any) -> Tensor:
        return timestep / 1000

    def to_grid(self, given: Tensor, size: Grid) -> Tensor:
        _, height, width = size
        tokens = given[:, : height * width // 4].mT.unflatten(2, (height // 2, width // 2))
        return torch.pixel_shuffle(tokens, 2)[:, :, None]

    def from_grid(self, grid: Tensor, like: Tensor) -> Tensor:
        tokens = torch.pixel_unshuffle(grid[:, :, 0], 2).flatten(2).mT
        return torch.cat([tokens, like[:, tokens.shape[1] :]], 1)


class Unknown(Family):
    """Any other model. Its kinds of attention and its tokens are found by probing it."""

    text = ((TracedStream(),),)
    halves_grid = True
    is_guess = True
    takes_step_hooks = False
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
    """(rows, channels, frames, height, width), in the VAE's own scale."""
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
