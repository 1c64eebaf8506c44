from typing import Any

from diffattn.families.base import Grid, Rotary, SelfThenCross, TrainedSize, TwoCallGuidance
from diffattn.families.streams import Branch, Request, Stream

# By blocks and heads. The 14B models come in several sizes that share one configuration.
_TRAINED_SIZES = {
    (30, 12): (21, 60, 104),  # 1.3B: 81 frames of 832 × 480
    (30, 24): (31, 44, 80),  # 5B: 121 frames of 1280 × 704, with a stride of 16
}


class _Cleaned(Stream):
    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        from diffusers.pipelines.wan.pipeline_wan import prompt_clean

        return prompt_clean(text)


class Wan(SelfThenCross, TwoCallGuidance):
    """Wan 2.1 and 2.2, from text or from a picture."""

    denoiser = "WanTransformer3DModel"
    text = ((_Cleaned(),),)
    fps = 16
    float32_parts = ("vae", "image_encoder")

    def main_call(self, module: Any) -> int:
        return 0 if module.add_k_proj is None else 1  # after the one for the starting picture

    def patch(self, config: Any) -> Grid:
        return tuple(config.patch_size)

    def trained_latent_size(self, config: Any) -> TrainedSize | None:
        return _TRAINED_SIZES.get((config.num_layers, config.num_attention_heads))

    def rotary(self, config: Any) -> Rotary:
        side = 2 * (config.attention_head_dim // 6)
        return Rotary((config.attention_head_dim - 2 * side, side, side), 10_000)

    def from_picture(self, pipeline_config: Any) -> str | None:
        return "WanImageToVideoPipeline" if pipeline_config.get("expand_timesteps") else None
