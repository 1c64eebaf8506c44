import math
from typing import Any

from diffattn import compat
from diffattn.families.base import Packed, Rotary, TrainedSize, TwoCallGuidance
from diffattn.families.streams import Arguments, Branch, Request, Stream, TracedStream
from diffattn.families.tokens import Extras, Grid, Order, Tokens


class _Templated(Stream):
    drops_padding = True

    def is_traced(self, request: Request) -> bool:
        # In editing, a varying number of tokens of the pictures comes before the words.
        return compat.is_modular(request.pipe) or hasattr(request.pipe, "processor")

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


class QwenImage21(TwoCallGuidance):
    """The text, with references inside it, attends causally and once. The picture sees it all."""

    denoiser = "QwenImage21Transformer2DModel"
    text = ((TracedStream(),),)
    usual_stride = (1, 16)
    takes_step_hooks = False

    def main_call(self, module: Any) -> int:
        return self.BY_SHAPE

    def patch(self, config: Any) -> Grid:
        return (1, 1, 1)

    def latent_size(self, inputs: Arguments) -> Grid:
        return _grids(inputs)[-1]

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        found = super().tokens(inputs, config, request)
        # A token of the encoder that stands for a part of a reference becomes four keys.
        widths = 1 + 3 * inputs["img_mask"][0, : found.text_length].long()
        text, start = (widths.cumsum(0) - widths).tolist(), int(widths.sum())
        count = start + math.prod(found.latent_size)
        keys = [*text, *range(start, count)]
        return found._replace(order=Order.of_keys(keys, count, range(len(text), len(keys))))

    def trained_latent_size(self, config: Any) -> None:
        return None


def _grids(inputs: Arguments) -> list[Grid]:
    """The picture's and those of any references."""
    first_row = inputs["img_shapes"][0]
    return first_row if isinstance(first_row, list) else [first_row]
