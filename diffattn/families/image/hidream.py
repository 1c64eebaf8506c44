import math
from typing import Any

from diffattn.families.base import Family, TrainedSize
from diffattn.families.streams import Arguments, Request, Stream
from diffattn.families.tokens import Extras, Tokens

_T5 = Stream("tokenizer_3", "text_encoder_3", "prompt_3")
_LLAMA = Stream("tokenizer_4", "text_encoder_4", "prompt_4")


class HiDream(Family):
    """Each word is there three times: from T5, from Llama's last layer and from this block's."""

    denoiser = "HiDreamImageTransformer2DModel"
    text = ((_T5,), (_LLAMA,), (_LLAMA,))
    text_first = False
    takes_step_hooks = False

    def text_length(self, inputs: Arguments) -> int:
        llama = inputs["encoder_hidden_states_llama3"]  # layers, rows, tokens, channels
        return inputs["encoder_hidden_states_t5"].shape[1] + 2 * llama.shape[2]

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        found, area = super().tokens(inputs, config, request), config.patch_size**2
        # A picture that is not square is filled up to the largest.
        filling = (math.prod(config.max_resolution) - math.prod(found.latent_size)) // area
        _, height, width = found.latent_size
        return found._replace(extras=Extras(after=0 if height == width else filling))

    def trained_latent_size(self, config: Any) -> TrainedSize:
        height, width = config.max_resolution
        return (1, height, width)
