from typing import Any

from diffattn.families.base import Grid, Kind, Rotary, TrainedSize, TwoCallGuidance
from diffattn.families.streams import Branch, CroppedStream, Request
from diffattn.protocols import Denoiser


class _Templated(CroppedStream):
    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        return request.arguments["prompt_template"]["template"].format(text)


class HunyuanVideo(TwoCallGuidance):
    """Only Llama's tokens reach attention; CLIP gives the pooled vector."""

    denoiser = "HunyuanVideoTransformer3DModel"
    text = ((_Templated(),),)
    text_first = False
    fps = 24
    encoded = ("encoder_hidden_states", "pooled_projections", "encoder_attention_mask")

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        return None if name.startswith("context_embedder") else "joint"  # it refines text alone

    def patch(self, config: Any) -> Grid:
        return (config.patch_size_t, config.patch_size, config.patch_size)

    def trained_latent_size(self, config: Any) -> TrainedSize:
        return (33, 90, 160)  # 129 frames of 1280 × 720; the configuration does not record it

    def rotary(self, config: Any) -> Rotary:
        return Rotary(config.rope_axes_dim, config.rope_theta)
