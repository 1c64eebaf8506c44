import math
from typing import Any

from torch import Tensor

from diffattn.errors import ModelError
from diffattn.families.base import Kind, Part, SelfThenCross
from diffattn.families.latents import standardised
from diffattn.families.streams import Arguments, Branch, Request, Stream
from diffattn.families.tokens import Extras, Grid
from diffattn.protocols import Denoiser, Pipeline


class LTXVideo(SelfThenCross):
    """It was trained at many sizes at once, so it has no one training size."""

    denoiser = "LTXVideoTransformer3DModel"
    fps = 25
    usual_stride = (8, 32)
    encoded = ("encoder_hidden_states", "encoder_attention_mask")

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


class _Connected(Stream):
    drops_padding = True  # the connectors move the words to the front

    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        return text.strip()


class LTX2(LTXVideo):
    """Only the video's attention to itself and to the text is edited, and not the sound's."""

    denoiser = "LTX2VideoTransformer3DModel"
    text = ((_Connected(),),)
    fps = 24
    takes_step_hooks = False

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        return super().kind(name, model) if name.endswith((".attn1", ".attn2")) else None

    def extras(self, inputs: Arguments) -> Extras:
        return Extras(after=inputs["latents"].shape[1] - math.prod(self.latent_size(inputs)))

    def parts(self, request: Request, evaluation: int, rows_per_output: float) -> tuple[Part, ...]:
        is_perturbed = evaluation and rows_per_output == 1
        return ("perturbed",) if is_perturbed else super().parts(request, 0, 0)

    def from_picture(self, pipeline_config: Any) -> str:
        return "LTX2ImageToVideoPipeline"
