"""The families of video models."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn import compat
from diffattn.errors import ModelError, PromptError
from diffattn.families.base import (
    Family,
    Kind,
    Part,
    PictureLast,
    Rotary,
    SelfThenCross,
    TrainedSize,
    TwoCallGuidance,
    standardised,
)
from diffattn.families.streams import (
    Arguments,
    Branch,
    CroppedStream,
    Request,
    Stream,
    TracedStream,
)
from diffattn.families.token_layout import Extras, Grid, Order, Tokens
from diffattn.protocols import Denoiser, Pipeline

# By blocks and heads. The 14B models come in several sizes that share one configuration.
_WAN_TRAINED_SIZES = {
    (30, 12): (21, 60, 104),  # 1.3B: 81 frames of 832 × 480
    (30, 24): (31, 44, 80),  # 5B: 121 frames of 1280 × 704, with a stride of 16
}


class _WanStream(Stream):
    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean

        return prompt_clean(text)


class Wan(SelfThenCross, TwoCallGuidance):
    """Supports Wan 2.1 and 2.2, both text-to-video and image-to-video."""

    denoiser = "WanTransformer3DModel"
    text = ((_WanStream(),),)
    fps = 16
    float32_components = ("vae", "image_encoder")

    def main_call(self, module: Any) -> int:
        return 0 if module.add_k_proj is None else 1  # after the one for the starting picture

    def patch(self, config: Any) -> Grid:
        return tuple(config.patch_size)

    def trained_latent_size(self, config: Any) -> TrainedSize | None:
        return _WAN_TRAINED_SIZES.get((config.num_layers, config.num_attention_heads))

    def rotary(self, config: Any) -> Rotary:
        side = 2 * (config.attention_head_dim // 6)
        return Rotary((config.attention_head_dim - 2 * side, side, side), 10_000)

    def from_picture(self, pipeline_config: Any) -> str | None:
        return "WanImageToVideoPipeline" if pipeline_config.get("expand_timesteps") else None

    def to_grid(self, given: Tensor, size: Grid) -> Tensor:
        return given[:, :, -size[0] :]  # any frames before those are references

    def from_grid(self, grid: Tensor, like: Tensor) -> Tensor:
        return torch.cat([like[:, : grid.shape[1], : -grid.shape[2]], grid], 2)


class WanVACE(Wan):
    """Supports Wan VACE, whose control blocks run first, on the video's own token grid."""

    denoiser = "WanVACETransformer3DModel"
    shared_inputs = ("control_hidden_states_scale",)

    def run_order(self, name: str) -> int:
        return -name.startswith("vace_blocks")

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        found = super().tokens(inputs, config, request)
        if not (request and request.arguments.get("reference_images")):
            return found
        frames = (request.arguments["num_frames"] - 1) // self.vae_stride(request.pipe)[0] + 1
        return _with_reference_frames(found, found.latent_size[0] - frames, config)


class WanAnimate(Wan):
    """Supports Wan Animate, whose first frame is the character. Long clips run in segments."""

    denoiser = "WanAnimateTransformer3DModel"

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        return None if name.startswith("face_adapter") else super().kind(name, model)

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        found = _with_reference_frames(super().tokens(inputs, config, request), 1, config)
        given = request.arguments if request else {}
        frames = 0 if given.get("pose_video") is None else len(given["pose_video"])
        return found._replace(is_tile=frames > given.get("segment_frame_length", frames))


def _with_reference_frames(tokens: Tokens, references: int, config: Any) -> Tokens:
    """Return the layout with its first `references` latent frames counted as extra tokens."""
    (frames, height, width), (_, high, wide) = tokens.latent_size, config.patch_size
    before = Extras(before=references * (height // high) * (width // wide))
    return tokens._replace(latent_size=(frames - references, height, width), extras=before)


class CogVideoX(Family):
    denoiser = "CogVideoXTransformer3DModel"
    fps = 8
    shared_inputs = ("image_rotary_emb", "ofs")

    def patch(self, config: Any) -> Grid:
        return (config.patch_size_t or 1, config.patch_size, config.patch_size)

    def latent_size(self, inputs: Arguments) -> Grid:
        _, frames, _, height, width = inputs["latents"].shape
        return (frames, height, width)

    def trained_latent_size(self, config: Any) -> TrainedSize:
        if config.patch_size_t:  # CogVideoX 1.5 records the size of its RoPE table instead
            return (21, 96, 170)  # 81 frames of 1360 × 768
        frames = (config.sample_frames - 1) // config.temporal_compression_ratio + 1
        return (frames, config.sample_height, config.sample_width)

    def gpu_dtype(self, config: Any) -> torch.dtype:
        # The 2B model, the only one without RoPE, was trained in float16.
        return torch.bfloat16 if config.get("use_rotary_positional_embeddings") else torch.float16

    def to_grid(self, given: Tensor, size: Grid) -> Tensor:
        return given.transpose(1, 2)

    def from_grid(self, grid: Tensor, like: Tensor) -> Tensor:
        return grid.transpose(1, 2)


class _HunyuanStream(CroppedStream):
    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        return request.arguments["prompt_template"]["template"].format(text)


class HunyuanVideo(TwoCallGuidance):
    """Supports HunyuanVideo. Only Llama's tokens reach attention; CLIP gives a pooled vector."""

    denoiser = "HunyuanVideoTransformer3DModel"
    text: ClassVar[tuple[tuple[Stream, ...], ...]] = ((_HunyuanStream(),),)
    text_first = False
    fps = 24
    encoded: ClassVar[tuple[str, ...]] = (
        "encoder_hidden_states",
        "pooled_projections",
        "encoder_attention_mask",
    )

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        return None if name.startswith("context_embedder") else "joint"  # it refines text alone

    def patch(self, config: Any) -> Grid:
        return (config.patch_size_t, config.patch_size, config.patch_size)

    def trained_latent_size(self, config: Any) -> TrainedSize | None:
        return (33, 90, 160)  # 129 frames of 1280 × 720; the configuration does not record it

    def rotary(self, config: Any) -> Rotary:
        return Rotary(config.rope_axes_dim, config.rope_theta)


class HunyuanVideo15(HunyuanVideo):
    """Supports HunyuanVideo 1.5, whose tokens are video, picture, ByT5, Qwen, then padding."""

    denoiser = "HunyuanVideo15Transformer3DModel"
    text = ((TracedStream(),),)
    usual_stride = (4, 16)
    encoded = (
        "encoder_hidden_states", "encoder_attention_mask",
        "encoder_hidden_states_2", "encoder_attention_mask_2",
    )  # fmt: skip

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        found, seen = super().tokens(inputs, config, request), inputs["image_embeds"]
        masks = [inputs["encoder_attention_mask_2"], inputs["encoder_attention_mask"]]
        kept = torch.cat([seen.any().expand(seen.shape[:2]), *(each.bool() for each in masks)], 1)
        places = (~kept).cpu().int().argsort(dim=1, stable=True).argsort(1)
        video = torch.arange(math.prod(found.latent_size) // math.prod(self.patch(config)))
        order = Order.of_rows(torch.cat([video.expand(len(kept), -1), len(video) + places], 1))
        return found._replace(extras=Extras(after=kept.shape[1] - found.text_length), order=order)

    def trained_latent_size(self, config: Any) -> None:
        return None  # it comes in several sizes, each trained at many shapes


class LTXVideo(SelfThenCross):
    """Supports LTX-Video, which was trained at many sizes and so has no one training size."""

    denoiser = "LTXVideoTransformer3DModel"
    fps = 25
    usual_stride = (8, 32)
    encoded: ClassVar[tuple[str, ...]] = ("encoder_hidden_states", "encoder_attention_mask")

    def patch(self, config: Any) -> Grid:
        return (config.patch_size_t, config.patch_size, config.patch_size)

    def latent_size(self, inputs: Arguments) -> Grid:
        if inputs.get("num_frames") is None:
            raise ModelError(
                "This pipeline does not tell LTX-Video its grid. Use LTXPipeline or "
                "LTXImageToVideoPipeline."
            )
        return (inputs["num_frames"], inputs["height"], inputs["width"])

    def vae_stride(self, pipe: Pipeline | None) -> tuple[int, int]:
        if pipe is None:
            return self.usual_stride
        return (pipe.vae_temporal_compression_ratio, pipe.vae_spatial_compression_ratio)

    def to_grid(self, given: Tensor, size: Grid) -> Tensor:
        return given.mT.unflatten(2, size)

    def from_grid(self, grid: Tensor, like: Tensor) -> Tensor:
        return grid.flatten(2).mT

    def normalised(self, vae: Any, grid: Tensor) -> Tensor:
        return standardised(grid, vae.latents_mean, vae.latents_std) * vae.config.scaling_factor

    def from_picture(self, pipeline_config: Any) -> str:
        return "LTXImageToVideoPipeline"


class _LTX2Stream(Stream):
    drops_padding = True  # the connectors move the words to the front

    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        return text.strip()


class LTX2(LTXVideo):
    """Supports LTX-2. Only the video's attention is edited, and not the sound's."""

    denoiser = "LTX2VideoTransformer3DModel"
    text = ((_LTX2Stream(),),)
    has_start_token = True
    fps = 24
    has_sound = True
    encoded = ("encoder_hidden_states", "encoder_attention_mask", "audio_encoder_hidden_states")

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        return super().kind(name, model) if name.endswith((".attn1", ".attn2")) else None

    def extras(self, inputs: Arguments) -> Extras:
        return Extras(after=inputs["latents"].shape[1] - math.prod(self.latent_size(inputs)))

    def parts(self, request: Request, evaluation: int, rows_per_output: float) -> tuple[Part, ...]:
        is_perturbed = evaluation and rows_per_output == 1
        return ("perturbed",) if is_perturbed else super().parts(request, 0, 0)

    def from_picture(self, pipeline_config: Any) -> str:
        return "LTX2ImageToVideoPipeline"

    def encode_text(self, request: Request, branch: Branch = "positive") -> Arguments:
        text, pipe = super().encode_text(request), request.pipe
        words, mask, sound = (text[name] for name in self.encoded)
        if not compat.is_modular(pipe):  # whose block has run the connectors
            words, sound, mask = pipe.connectors(words, mask, pipe.tokenizer.padding_side)
        text = dict(zip(self.encoded, (words, mask, sound), strict=True))
        return {**text, "audio_encoder_attention_mask": mask}

    def has_timed_text(self, model: Denoiser) -> bool:
        return model.prompt_modulation  # from LTX-2.3 on


class MiniMaxH3(PictureLast):
    """Supports MiniMax H3, whose one sequence is text, references, sound, and then video."""

    denoiser = "MiniMaxH3Transformer3DModel"
    text = ((TracedStream(),),)
    fps = 24
    usual_stride = (4, 16)
    has_sound = True
    side = 2
    encoded = ("encoder_hidden_states", "token_tags")
    shared_inputs = ("timestep", "token_tags")  # and the rest, since it has only ever one row

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        return None if name.startswith("token_refiner") else "joint"

    def patch(self, config: Any) -> Grid:
        return tuple(config.patch_size)

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        start = int(inputs["audio_indices"].max()) + 1
        sides = [len(torch.unique(axis)) for axis in inputs["position_ids"][start:].T]
        frames, height, width = (n * p for n, p in zip(sides, self.patch(config), strict=True))
        text = self.text_length(inputs)
        return Tokens((frames, height, width), Extras(before=start - text), text)

    def vae_stride(self, pipe: Pipeline | None) -> tuple[int, int]:
        return self.usual_stride

    def encode_text(self, request: Request, branch: Branch = "positive") -> Arguments:
        if not all(request.arguments["prompt"]):
            raise PromptError(
                "MiniMax H3 reads its prompt bare, so an empty one has no tokens. Keep a word in "
                'every step, and use weighting="attention" or "a1111".'
            )
        return super().encode_text(request)

    def with_text(self, inputs: Arguments, text: Arguments) -> Arguments:
        # All that follows the text moves with its end, both in the sequence and in time.
        old, new = self.text_length(inputs), self.text_length(text)
        places, times, tags = (
            inputs[x] for x in ("position_ids", "timestep_indices", "token_tags")
        )
        words = torch.arange(new, device=places.device)
        clock = torch.cat([words, places[old:, 0] + (new - old)])
        changed = {
            **text,
            "position_ids": torch.cat([clock[:, None], F.pad(places[old:, 1:], (0, 0, new, 0))], 1),
            "timestep_indices": torch.cat([times[:1].expand(new), times[old:]]),
            "token_tags": torch.cat([text["token_tags"].to(tags), tags[old:]]),
            "text_indices": words,
            **{name: inputs[name] + (new - old) for name in ("video_indices", "audio_indices")},
        }
        return super().with_text(inputs, changed)

    def encode_picture(self, pipe: Pipeline, pixels: Tensor) -> Tensor:
        clip = pixels if pixels.ndim == 5 else pixels[:, :, None]
        clip = standardised(clip / 2 + 0.5, pipe.pixel_mean, pipe.pixel_std)
        return super().encode_picture(pipe, clip)


class Mochi(Family):
    denoiser = "MochiTransformer3DModel"
    text_first = False
    fps = 30
    usual_stride = (6, 8)
    encoded = ("encoder_hidden_states", "encoder_attention_mask")

    def main_call(self, module: Any) -> None:
        return None  # each row attends on its own, with its padding taken out

    def trained_latent_size(self, config: Any) -> TrainedSize:
        return (28, 60, 106)  # 163 frames of 848 × 480; the configuration does not record it
