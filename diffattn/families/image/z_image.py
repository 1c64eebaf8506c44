import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from diffattn.errors import ModelError
from diffattn.families.base import Extras, Family, Grid, Kind, Part, Rotary, TrainedSize
from diffattn.families.streams import Arguments, ChatStream, Request
from diffattn.protocols import Denoiser, Pipeline

MULTIPLE = 32  # learned tokens fill up the picture and the text to a multiple of this


class _Thinking(ChatStream):
    thinking = True
    drops_padding = True


class ZImage(Family):
    denoiser = "ZImageTransformer2DModel"
    text = ((_Thinking(),),)
    text_first = False
    text_input = "cap_feats"
    encoded = ("cap_feats",)
    listed_inputs = ("latents", "cap_feats")
    prediction_sign = -1
    guides_above = 0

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
        return MULTIPLE * math.ceil(max(map(len, inputs["cap_feats"])) / MULTIPLE)

    def extras(self, inputs: Arguments) -> Extras:
        return Extras(after=-(math.prod(self.latent_size(inputs)) // 4) % MULTIPLE)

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

    def with_timestep(self, inputs: Arguments, timestep: Tensor, config: Any) -> Arguments:
        return {"t": (1 - timestep / 1000).to(inputs["t"]).expand_as(inputs["t"])}

    def to_grid(self, given: Any, size: Grid) -> Tensor:
        return torch.stack(given) if isinstance(given, list) else super().to_grid(given, size)

    def from_grid(self, grid: Tensor, like: Any) -> Any:
        return list(grid) if isinstance(like, list) else super().from_grid(grid, like)
