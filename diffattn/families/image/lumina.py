import math
from typing import Any

import torch

from diffattn.families.base import Kind, TwoCallGuidance
from diffattn.families.streams import Arguments, Request, TracedStream
from diffattn.families.tokens import Order, Tokens
from diffattn.protocols import Denoiser


class Lumina2(TwoCallGuidance):
    """Each row has its own words, then the picture, then the padding."""

    denoiser = "Lumina2Transformer2DModel"
    text = ((TracedStream(),),)
    takes_step_hooks = False

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        kinds: dict[str, Kind] = {"noise_refiner": "self", "layers": "joint"}
        return kinds.get(name.partition(".")[0])  # the other refiner sees no picture

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        found, words = super().tokens(inputs, config, request), inputs["encoder_attention_mask"]
        lengths = words.sum(1, keepdim=True).long().cpu()
        text = torch.arange(int(lengths.max()))
        if lengths.min() < len(text):
            picture = torch.arange(math.prod(found.latent_size) // config.patch_size**2)
            places = torch.cat([text + (text >= lengths) * len(picture), picture + lengths], 1)
            found = found._replace(order=Order.of_rows(places))
        return found._replace(text_length=len(text))
