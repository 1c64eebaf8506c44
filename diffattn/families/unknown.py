from typing import Any

from diffattn.families.base import Family, Grid, Kind, TrainedSize
from diffattn.families.streams import Arguments, TracedStream
from diffattn.protocols import Denoiser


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
