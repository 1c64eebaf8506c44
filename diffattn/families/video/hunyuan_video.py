import math
from typing import Any, ClassVar

import torch

from diffattn.families.base import Kind, Rotary, TrainedSize, TwoCallGuidance
from diffattn.families.streams import (
    Arguments,
    Branch,
    CroppedStream,
    Request,
    Stream,
    TracedStream,
)
from diffattn.families.tokens import Extras, Grid, Order, Tokens
from diffattn.protocols import Denoiser


class _Templated(CroppedStream):
    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        return request.arguments["prompt_template"]["template"].format(text)


class HunyuanVideo(TwoCallGuidance):
    """Only Llama's tokens reach attention; CLIP gives the pooled vector."""

    denoiser = "HunyuanVideoTransformer3DModel"
    text: ClassVar[tuple[tuple[Stream, ...], ...]] = ((_Templated(),),)
    text_first = False
    fps = 24
    encoded = ("encoder_hidden_states", "pooled_projections", "encoder_attention_mask")

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        return None if name.startswith("context_embedder") else "joint"  # it refines text alone

    def patch(self, config: Any) -> Grid:
        return (config.patch_size_t, config.patch_size, config.patch_size)

    def trained_latent_size(self, config: Any) -> TrainedSize | None:
        return (33, 90, 160)  # 129 frames of 1280 × 720; the configuration does not record it

    def rotary(self, config: Any) -> Rotary:
        return Rotary(config.rope_axes_dim, config.rope_theta)


class HunyuanVideo15(HunyuanVideo):
    """After the video come a picture's tokens, ByT5's and Qwen's, and then all their padding."""

    denoiser = "HunyuanVideo15Transformer3DModel"
    text = ((TracedStream(),),)
    usual_stride = (4, 16)
    takes_step_hooks = False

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
