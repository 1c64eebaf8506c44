from typing import Any

import torch

from diffattn.families.base import Family, Kind
from diffattn.families.streams import Arguments, Request, TracedStream
from diffattn.families.tokens import Extras, Grid, Tokens
from diffattn.protocols import Denoiser, Pipeline


class MiniMaxH3(Family):
    """One sequence: the text, any keyframes or references, the sound, and last the video."""

    denoiser = "MiniMaxH3Transformer3DModel"
    text = ((TracedStream(),),)
    fps = 24
    usual_stride = (4, 16)
    takes_step_hooks = False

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
