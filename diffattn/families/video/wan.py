from typing import Any

from diffattn.families.base import Kind, Rotary, SelfThenCross, TrainedSize, TwoCallGuidance
from diffattn.families.streams import Arguments, Branch, Request, Stream
from diffattn.families.tokens import Extras, Grid, Tokens
from diffattn.protocols import Denoiser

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


class WanVACE(Wan):
    """Its control blocks run first, on tokens in the video's own grid."""

    denoiser = "WanVACETransformer3DModel"
    takes_step_hooks = False

    def run_order(self, name: str) -> int:
        return -name.startswith("vace_blocks")

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        found = super().tokens(inputs, config, request)
        if not (request and request.arguments.get("reference_images")):
            return found
        frames = (request.arguments["num_frames"] - 1) // self.vae_stride(request.pipe)[0] + 1
        return _behind_references(found, found.latent_size[0] - frames, config)


class WanAnimate(Wan):
    """The character's picture is the first frame. A long clip is made in segments."""

    denoiser = "WanAnimateTransformer3DModel"
    takes_step_hooks = False

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        return None if name.startswith("face_adapter") else super().kind(name, model)

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        found = _behind_references(super().tokens(inputs, config, request), 1, config)
        given = request.arguments if request else {}
        frames = 0 if given.get("pose_video") is None else len(given["pose_video"])
        return found._replace(is_tile=frames > given.get("segment_frame_length", frames))


def _behind_references(tokens: Tokens, references: int, config: Any) -> Tokens:
    """The first frames are reference pictures, and no part of the clip."""
    (frames, height, width), (_, high, wide) = tokens.latent_size, config.patch_size
    before = Extras(before=references * (height // high) * (width // wide))
    return tokens._replace(latent_size=(frames - references, height, width), extras=before)
