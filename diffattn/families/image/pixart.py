from typing import Any

import torch
from torch import Tensor

from diffattn import compat
from diffattn.families.base import Family, Kind, SelfThenCross
from diffattn.families.streams import Branch, CroppedStream, Request, Stream
from diffattn.protocols import Denoiser


class _Cleaned(Stream):
    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        return compat.cleaned_caption(request.pipe, text, request.arguments["clean_caption"])


class PixArt(SelfThenCross):
    """PixArt-α and PixArt-Σ."""

    denoiser = "PixArtTransformer2DModel"
    text = ((_Cleaned(),),)
    encoded = ("encoder_hidden_states", "encoder_attention_mask")
    patch_ends = ("pos_embed", "proj_out")

    def gpu_dtype(self, config: Any) -> torch.dtype:
        return torch.float16


class _Instructed(_Cleaned, CroppedStream):
    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        instruction = branch == "positive" and request.arguments["complex_human_instruction"]
        return "\n".join(instruction or ()) + super().prepare(text, request, branch)


class Sana(Family):
    denoiser = "SanaTransformer2DModel"
    text = ((_Instructed(),),)
    usual_stride = (1, 32)
    encoded = ("encoder_hidden_states", "encoder_attention_mask")
    limits = "Sana's self-attention is linear, and has no softmax to edit."

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        return "cross" if name.endswith("attn2") else None

    def is_guided(self, request: Request) -> bool:
        # Sprint has a guidance scale and no negative branch.
        return bool(getattr(request.pipe, "do_classifier_free_guidance", False))

    def model_time(self, timestep: Tensor, config: Any) -> Tensor:
        return timestep * config.timestep_scale
