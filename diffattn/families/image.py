"""The families of image models, other than FLUX."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from diffattn import compat
from diffattn.errors import ModelError
from diffattn.families.base import (
    Family,
    Kind,
    Packed,
    Part,
    PictureLast,
    Rotary,
    SelfThenCross,
    TrainedSize,
    TwoCallGuidance,
    UNet,
)
from diffattn.families.streams import (
    SECOND_STREAM,
    Arguments,
    Branch,
    ChatStream,
    CroppedStream,
    Request,
    Stream,
    TracedStream,
)
from diffattn.families.token_layout import Extras, Grid, Order, Tokens
from diffattn.protocols import Denoiser, Pipeline

Z_IMAGE_MULTIPLE = 32  # learned tokens fill up the picture and the text to a multiple of this
_HIDREAM_T5 = Stream("tokenizer_3", "text_encoder_3", "prompt_3")
_HIDREAM_LLAMA = Stream("tokenizer_4", "text_encoder_4", "prompt_4")


class _SecondClip(Stream):
    """Supports SDXL's second text encoder, which reads `prompt` itself in the refiner."""

    def argument_in(self, request: Request) -> str:
        return "prompt" if getattr(request.pipe, "tokenizer", None) is None else self.argument


class StableDiffusion(UNet):
    """Supports SD 1.5, SD 2 and SDXL. SDXL concatenates its two CLIPs along channels."""

    denoiser = "UNet2DConditionModel"
    text = ((Stream(), _SecondClip("tokenizer_2", "text_encoder_2", "prompt_2")),)
    encoded = ("encoder_hidden_states", None, "text_embeds")
    has_start_token = True
    controlnet = "ControlNetModel"

    def is_guided(self, request: Request) -> bool:
        if hasattr(request.pipe, "get_views"):  # the panorama pipeline, whose own flag is never set
            return request.arguments["guidance_scale"] > 1
        return super().is_guided(request)

    def with_text(self, inputs: Arguments, text: Arguments) -> Arguments:
        changed = dict(super().with_text(inputs, text))
        if (pooled := changed.pop("text_embeds", None)) is not None:  # SDXL
            added = inputs["added_cond_kwargs"]
            changed["added_cond_kwargs"] = {**added, "text_embeds": pooled.to(added["text_embeds"])}
        return changed


class StableDiffusion3(Family):
    """Supports SD3 and SD3.5, whose tokens are the picture's, then two CLIPs', then T5's."""

    denoiser = "SD3Transformer2DModel"
    text = ((Stream(), SECOND_STREAM), (Stream("tokenizer_3", "text_encoder_3", "prompt_3"),))
    text_first = False
    encoded = ("encoder_hidden_states", None, "pooled_projections")
    patch_ends = ("pos_embed", "proj_out")

    def kind(self, name: str, model: Denoiser) -> Kind:
        return "self" if name.endswith("attn2") else "joint"

    def parts(self, request: Request, evaluation: int, rows_per_output: float) -> tuple[Part, ...]:
        is_skip_layer_guidance = evaluation > 0
        return ("perturbed",) if is_skip_layer_guidance else super().parts(request, 0, 0)


class UnconditionalUNet(UNet):
    """Supports UNets that read no text, as in the DDPM and DDIM pipelines."""

    denoiser = "UNet2DModel"
    text = ()
    limits = "This model reads no text."

    def text_length(self, inputs: Arguments) -> int:
        return 0

    def vae_stride(self, pipe: Pipeline | None) -> tuple[int, int]:
        autoencoder = getattr(pipe, "vqvae", None)
        return (1, 2 ** (len(autoencoder.config.block_out_channels) - 1) if autoencoder else 1)

    def gpu_dtype(self, config: Any) -> torch.dtype:
        return torch.float32

    def encode_picture(self, pipe: Pipeline, pixels: Tensor) -> Tensor:
        if hasattr(pipe, "vqvae"):
            return super().encode_picture(pipe, pixels)
        return pixels[:, :, None].to(compat.execution_device(pipe), torch.float32)


class _PixArtStream(Stream):
    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        return compat.cleaned_caption(request.pipe, text, request.arguments["clean_caption"])


class PixArt(SelfThenCross):
    """Supports PixArt-α and PixArt-Σ."""

    denoiser = "PixArtTransformer2DModel"
    text = ((_PixArtStream(),),)
    encoded = ("encoder_hidden_states", "encoder_attention_mask")
    patch_ends = ("pos_embed", "proj_out")

    def gpu_dtype(self, config: Any) -> torch.dtype:
        return torch.float16


class _SanaStream(_PixArtStream, CroppedStream):
    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        instruction = branch == "positive" and request.arguments["complex_human_instruction"]
        return "\n".join(instruction or ()) + super().prepare(text, request, branch)


class Sana(Family):
    denoiser = "SanaTransformer2DModel"
    text = ((_SanaStream(),),)
    has_start_token = True
    usual_stride = (1, 32)
    encoded = ("encoder_hidden_states", "encoder_attention_mask")
    encoded_negative = (None, None, *encoded)
    limits = "Sana's self-attention is linear, and has no softmax to edit."

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        return "cross" if name.endswith("attn2") else None

    def is_guided(self, request: Request) -> bool:
        # Sprint has a guidance scale and no negative branch.
        return bool(getattr(request.pipe, "do_classifier_free_guidance", False))

    def model_time(self, timestep: Tensor, config: Any) -> Tensor:
        return timestep * config.timestep_scale


class _QwenImageStream(Stream):
    drops_padding = True

    def is_traced(self, request: Request) -> bool:
        # In editing, a varying number of tokens of the pictures comes before the words.
        return compat.is_modular(request.pipe) or hasattr(request.pipe, "processor")

    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        return request.pipe.prompt_template_encode.format(text)

    def window(self, length: int, request: Request) -> range:
        start = request.pipe.prompt_template_encode_start_idx
        return range(start, min(length, start + request.arguments["max_sequence_length"]))


class QwenImage(Packed, TwoCallGuidance):
    denoiser = "QwenImageTransformer2DModel"
    text = ((_QwenImageStream(),),)
    encoded = ("encoder_hidden_states", "encoder_hidden_states_mask")
    listed_inputs = ("img_shapes",)
    normalises_text = True

    def latent_size(self, inputs: Arguments) -> Grid:
        frames, height, width = _qwen_grids(inputs)[0]
        return (frames, 2 * height, 2 * width)

    def extras(self, inputs: Arguments) -> Extras:
        return Extras(references=sum(map(math.prod, _qwen_grids(inputs)[1:])))

    def trained_latent_size(self, config: Any) -> TrainedSize:
        return (1, 166, 166)  # 1328 × 1328 pixels; the configuration does not record it

    def rotary(self, config: Any) -> Rotary:
        return Rotary(config.axes_dims_rope, 10_000, is_centred=True)


class QwenImage21(PictureLast, TwoCallGuidance):
    """Supports Qwen-Image 2.1. Its text, reference images included, attends causally and once."""

    denoiser = "QwenImage21Transformer2DModel"
    text = ((TracedStream(),),)
    usual_stride = (1, 16)
    encoded = ("encoder_hidden_states", "encoder_hidden_states_mask", "img_mask")
    shared_inputs = ("img_mask",)  # the model reads its first row alone
    normalises_text = True
    model_time = Packed.model_time

    def main_call(self, module: Any) -> int:
        return self.BY_SHAPE

    def patch(self, config: Any) -> Grid:
        return (1, 1, 1)

    def latent_size(self, inputs: Arguments) -> Grid:
        return _qwen_grids(inputs)[-1]

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        found = super().tokens(inputs, config, request)
        # A token of the encoder that stands for a part of a reference becomes four keys.
        widths = 1 + 3 * inputs["img_mask"][0, : found.text_length].long()
        text, start = (widths.cumsum(0) - widths).tolist(), int(widths.sum())
        count = start + math.prod(found.latent_size)
        keys = [*text, *range(start, count)]
        return found._replace(order=Order.of_keys(keys, count, range(len(text), len(keys))))

    def trained_latent_size(self, config: Any) -> None:
        return None

    def rotary(self, config: Any) -> Rotary:
        return Rotary(config.axes_dims_rope, 10_000, is_centred=True, text_at_corner=False)

    def uncached(self, inputs: Arguments) -> Arguments:
        return {**inputs, "kv_cache": None, "kv_cache_mode": None}

    def with_text(self, inputs: Arguments, text: Arguments) -> Arguments:
        slots = F.pad(text["img_mask"], (0, math.prod(self.latent_size(inputs)) // 4), value=1)
        return super().with_text(inputs, {**text, "img_mask": slots})

    def encode_picture(self, pipe: Pipeline, pixels: Tensor) -> Tensor:
        opaque = torch.cat([pixels, torch.ones_like(pixels[:, :1])], 1)
        return super().encode_picture(pipe, opaque[:, :, None])


def _qwen_grids(inputs: Arguments) -> list[Grid]:
    """Return the token grid of the picture and of each reference picture."""
    first_row = inputs["img_shapes"][0]
    return first_row if isinstance(first_row, list) else [first_row]


class _ZImageStream(ChatStream):
    thinking = True
    drops_padding = True


class ZImage(Family):
    denoiser = "ZImageTransformer2DModel"
    text = ((_ZImageStream(),),)
    text_first = False
    text_input, time_input = "cap_feats", "t"
    encoded = ("cap_feats",)
    listed_inputs = ("latents", "cap_feats")
    prediction_sign = -1
    guides_above = 0
    normalises_text = True

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        kinds: dict[str, Kind] = {"noise_refiner": "self", "layers": "joint"}
        return kinds.get(name.partition(".")[0])  # the other refiners see no picture

    def patch(self, config: Any) -> Grid:
        return (1, 2, 2)

    def latent_size(self, inputs: Arguments) -> Grid:
        if isinstance(inputs["latents"][0], list):
            raise ModelError("diffattn does not support Z-Image Omni. Use the plain pipeline.")
        return tuple(inputs["latents"][0].shape[1:])

    def text_length(self, inputs: Arguments) -> int:
        return Z_IMAGE_MULTIPLE * math.ceil(max(map(len, inputs["cap_feats"])) / Z_IMAGE_MULTIPLE)

    def extras(self, inputs: Arguments) -> Extras:
        return Extras(after=-(math.prod(self.latent_size(inputs)) // 4) % Z_IMAGE_MULTIPLE)

    def trained_latent_size(self, config: Any) -> TrainedSize:
        return (1, 128, 128)  # 1024 × 1024 pixels; the configuration does not record it

    def rotary(self, config: Any) -> Rotary:
        return Rotary(config.axes_dims, config.rope_theta)

    def parts(self, request: Request, evaluation: int, rows_per_output: float) -> tuple[Part, ...]:
        # Guidance can stop in the middle of a run.
        return ("positive", "negative") if rows_per_output == 2 else ("positive",)

    def guidance_scale(self, request: Request) -> float:
        return 1 + request.arguments["guidance_scale"]

    def unguided(self, pipe: Pipeline) -> dict[str, float]:
        return {"guidance_scale": 0.0}

    def embeddings(self, inputs: Arguments) -> Tensor:
        return pad_sequence(inputs["cap_feats"], batch_first=True)

    def with_embeddings(self, inputs: Arguments, embeddings: Tensor) -> Arguments:
        pairs = zip(embeddings, inputs["cap_feats"], strict=True)
        return {"cap_feats": [new[: len(old)] for new, old in pairs]}

    def model_time(self, timestep: Tensor, config: Any) -> Tensor:
        return 1 - timestep / 1000

    def to_grid(self, given: Any, size: Grid) -> Tensor:
        return torch.stack(given) if isinstance(given, list) else super().to_grid(given, size)

    def from_grid(self, grid: Tensor, like: Any) -> Any:
        return list(grid) if isinstance(like, list) else super().from_grid(grid, like)


class Lumina2(TwoCallGuidance):
    """Supports Lumina 2, whose token sequence is the words, then the picture, then padding."""

    denoiser = "Lumina2Transformer2DModel"
    text = ((TracedStream(),),)
    encoded = ("encoder_hidden_states", "encoder_attention_mask")
    encoded_negative = (None, None, *encoded)
    prediction_sign = -1
    shifts_by_size = False  # its pipeline counts the channels instead
    normalises_text = True
    model_time = ZImage.model_time
    kind = ZImage.kind

    def text_length(self, inputs: Arguments) -> int:
        return int(inputs["encoder_attention_mask"].sum(1).max())

    def rotary(self, config: Any) -> Rotary:
        return Rotary(config.axes_dim_rope, 10_000)

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        found, words = super().tokens(inputs, config, request), inputs["encoder_attention_mask"]
        lengths = words.sum(1, keepdim=True).long().cpu()
        text = torch.arange(found.text_length)
        if lengths.min() < len(text):
            picture = torch.arange(math.prod(found.latent_size) // config.patch_size**2)
            places = torch.cat([text + (text >= lengths) * len(picture), picture + lengths], 1)
            found = found._replace(order=Order.of_rows(places))
        return found


class HiDream(Family):
    """Supports HiDream, which has each word three times: from T5 and from two Llama layers."""

    denoiser = "HiDreamImageTransformer2DModel"
    text = ((_HIDREAM_T5,), (_HIDREAM_LLAMA,), (_HIDREAM_LLAMA,))
    text_first = False
    text_input, time_input = "encoder_hidden_states_t5", "timesteps"
    encoded = (text_input, None, "encoder_hidden_states_llama3", None, "pooled_embeds")
    layered_inputs = ("encoder_hidden_states_llama3",)
    prediction_sign = -1
    shifts_by_size = False

    def text_length(self, inputs: Arguments) -> int:
        llama = inputs["encoder_hidden_states_llama3"]  # layers, rows, tokens, channels
        return inputs["encoder_hidden_states_t5"].shape[1] + 2 * llama.shape[2]

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        found, area = super().tokens(inputs, config, request), config.patch_size**2
        # A picture that is not square is filled up to the largest.
        filling = (math.prod(config.max_resolution) - math.prod(found.latent_size)) // area
        _, height, width = found.latent_size
        return found._replace(extras=Extras(after=0 if height == width else filling))

    def trained_latent_size(self, config: Any) -> TrainedSize:
        height, width = config.max_resolution
        return (1, height, width)

    def rotary(self, config: Any) -> Rotary:
        return Rotary(config.axes_dims_rope, 10_000)

    def embeddings(self, inputs: Arguments) -> Tensor:
        llama = inputs["encoder_hidden_states_llama3"][-1]
        return torch.cat([inputs[self.text_input], llama, llama], 1)

    def with_embeddings(self, inputs: Arguments, embeddings: Tensor) -> Arguments:
        raise ModelError(
            "HiDream's blocks each read another layer of Llama, so a word has no one embedding to "
            'change. Use methods that edit attention, and weighting="attention".'
        )
