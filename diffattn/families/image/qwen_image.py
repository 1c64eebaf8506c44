import math
from typing import Any

from diffattn.families.base import Extras, Grid, Packed, Rotary, TrainedSize, TwoCallGuidance
from diffattn.families.streams import Arguments, Branch, Request, Stream


class _Templated(Stream):
    drops_padding = True

    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        return request.pipe.prompt_template_encode.format(text)

    def window(self, length: int, request: Request) -> range:
        start = request.pipe.prompt_template_encode_start_idx
        return range(start, min(length, start + request.arguments["max_sequence_length"]))


class QwenImage(Packed, TwoCallGuidance):
    denoiser = "QwenImageTransformer2DModel"
    text = ((_Templated(),),)
    encoded = ("encoder_hidden_states", "encoder_hidden_states_mask")
    listed_inputs = ("img_shapes",)

    def latent_size(self, inputs: Arguments) -> Grid:
        frames, height, width = _grids(inputs)[0]
        return (frames, 2 * height, 2 * width)

    def extras(self, inputs: Arguments) -> Extras:
        return Extras(references=sum(map(math.prod, _grids(inputs)[1:])))

    def trained_latent_size(self, config: Any) -> TrainedSize:
        return (1, 166, 166)  # 1328 × 1328 pixels; the configuration does not record it

    def rotary(self, config: Any) -> Rotary:
        return Rotary(config.axes_dims_rope, 10_000, is_centred=True)


def _grids(inputs: Arguments) -> list[Grid]:
    """The picture's, then those of any references."""
    first_row = inputs["img_shapes"][0]
    return first_row if isinstance(first_row, list) else [first_row]
