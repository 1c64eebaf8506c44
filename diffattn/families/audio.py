"""The families of audio models."""

from typing import Any

import torch
from torch import Tensor

from diffattn.errors import ModelError
from diffattn.families.base import Extras, Family, Grid, Kind, SelfThenCross, TrainedSize, UNet
from diffattn.families.streams import Arguments, Stream
from diffattn.protocols import Denoiser, Pipeline


class _Audio(Family):
    is_audio = True

    def encode_picture(self, pipe: Pipeline, pixels: Tensor) -> Tensor:
        raise ModelError("This model makes sound, so it cannot take a picture.")


class AudioLDM2(_Audio, UNet):
    """Supports AudioLDM2, whose latents are a spectrogram with time down the height."""

    denoiser = "AudioLDM2UNet2DConditionModel"
    text = ((Stream("tokenizer_2", "text_encoder_2"),),)
    usual_stride = (1, 4)
    text_input = "encoder_hidden_states_1"
    encoded = ("encoder_hidden_states_1", "encoder_attention_mask_1", "encoder_hidden_states")

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        if super().kind(name, model) == "self":
            return "self"
        # The first two of each run of transformers read GPT-2's summary, which holds no words.
        block, _, rest = name.partition(".attentions.")
        place = int(rest.partition(".")[0]) % len(model.get_submodule(block).cross_attention_dim)
        return "cross" if place > 1 else None

    def trained_latent_size(self, config: Any) -> TrainedSize:
        return (1, config.sample_size, None)


class StableAudio(_Audio, SelfThenCross):
    """Supports Stable Audio, whose latents are one row of tokens in time."""

    denoiser = "StableAudioDiTModel"
    shared_inputs = ("rotary_embedding",)

    def patch(self, config: Any) -> Grid:
        return (1, 1, 1)

    def extras(self, inputs: Arguments) -> Extras:
        return Extras(before=1)  # it carries the timestep and the duration

    def trained_latent_size(self, config: Any) -> TrainedSize:
        return (1, 1, int(config.sample_size))

    def gpu_dtype(self, config: Any) -> torch.dtype:
        return torch.float16

    def with_text(self, inputs: Arguments, text: Arguments) -> Arguments:
        duration = self.embeddings(inputs)[:, -2:]  # its start and its end follow the words
        return {self.text_input: torch.cat([self.embeddings(text).to(duration), duration], 1)}
