"""FLUX and the models that derive from it."""

from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.families.base import Kind, Packed, Rotary, TrainedSize, TwoCallGuidance, standardised
from diffattn.families.streams import (
    SECOND_STREAM,
    Arguments,
    Branch,
    ChatStream,
    Request,
    Stream,
    TracedStream,
)
from diffattn.families.token_layout import Extras, Grid, Order, Tokens
from diffattn.protocols import Denoiser


class Flux(Packed, TwoCallGuidance):
    """Supports FLUX.1, including Fill and Kontext. Only T5's tokens reach attention."""

    denoiser = "FluxTransformer2DModel"
    text = ((SECOND_STREAM,),)
    encoded: ClassVar[tuple[str, ...]] = ("encoder_hidden_states", "pooled_projections", "txt_ids")
    shared_inputs: ClassVar[tuple[str, ...]] = ("img_ids", "txt_ids")

    def patch(self, config: Any) -> Grid:
        return (1, 2, 2)  # the pipeline packs the latents itself

    def latent_size(self, inputs: Arguments) -> Grid:
        # They are counted along the first row and column, as bfloat16 rounds places above 256.
        columns, rows = (_places(inputs)[:, 1:3] == 0).sum(0).tolist()
        return (1, 2 * rows, 2 * columns)

    def extras(self, inputs: Arguments) -> Extras:
        return Extras(references=inputs["latents"].shape[1] - len(_places(inputs)))

    def trained_latent_size(self, config: Any) -> TrainedSize | None:
        # 1024 × 1024 pixels, unless it is recorded. diffusers keeps such a key without a warning.
        side = config.get("_sample_size", 128)
        return (1, side, side)

    def checkpoint(self, config: Any) -> str | None:
        return "FLUX.1" if (config.num_layers, config.num_single_layers) == (19, 38) else None

    def rotary(self, config: Any) -> Rotary:
        return Rotary(config.axes_dims_rope, config.get("rope_theta", 10_000))

    def held_mu(self, scheduler_config: Any, tokens: int, steps: int) -> float | None:
        is_dynamic = scheduler_config.get("use_dynamic_shifting")
        return self._mu(scheduler_config, tokens, steps) if is_dynamic else None

    def _mu(self, config: Any, tokens: int, steps: int) -> float:
        lengths = (config.base_image_seq_len, config.max_image_seq_len)
        return float(np.interp(tokens, lengths, (config.base_shift, config.max_shift)))

    def latent_channels(self, config: Any) -> int:
        return super().latent_channels(config) // 4


def _places(inputs: Arguments) -> Tensor:
    """Return the coordinates of the picture's tokens, leaving out those of reference pictures."""
    places = inputs["img_ids"] if inputs["img_ids"].ndim == 2 else inputs["img_ids"][0]
    return places[places[:, 0] == 0]


class _Flux2Stream(ChatStream):
    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        pipe = request.pipe
        if not hasattr(pipe, "system_message"):  # Klein
            return super().prepare(text, request, branch)
        from diffusers.pipelines.flux2.pipeline_flux2 import format_input

        (messages,) = format_input([text], pipe.system_message)
        return pipe.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=False
        )


class Flux2(Flux):
    """Supports FLUX.2 and Klein, where the chat template's tokens stay in the text."""

    denoiser = "Flux2Transformer2DModel"
    text = ((_Flux2Stream(),),)
    encoded = ("encoder_hidden_states", "txt_ids")
    shared_inputs = ()
    largest_side = 256  # 4 megapixels

    def tokens(self, inputs: Arguments, config: Any, request: Request | None) -> Tokens:
        found, cache = super().tokens(inputs, config, request), inputs.get("kv_cache")
        references = cache.num_ref_tokens if cache else inputs.get("num_ref_tokens")
        if not references:
            return found
        # klein-kv has them as keys between the text and the picture, and not as queries.
        text, picture = found.text_length, len(_places(inputs))
        count = text + references + picture
        keys = [*range(text), *range(text + references, count)]
        return found._replace(extras=Extras(), order=Order.of_keys(keys, count, range(len(keys))))

    def leading_tokens(self, inputs: Arguments) -> int:
        return 0 if inputs.get("kv_cache") else inputs.get("num_ref_tokens") or 0

    def time_shift(self, scheduler_config: Any, tokens: int) -> float:
        return tokens**0.5  # its own rule was fitted up to 4 megapixels, so count it as right

    def _mu(self, config: Any, tokens: int, steps: int) -> float:
        from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu

        return compute_empirical_mu(tokens, steps)

    def normalised(self, vae: Any, grid: Tensor) -> Tensor:
        spread = (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()  # of each cell of a token
        tokens = torch.pixel_unshuffle(grid[:, :, 0], 2)[:, :, None]
        tokens = standardised(tokens, vae.bn.running_mean, spread)
        return torch.pixel_shuffle(tokens[:, :, 0], 2)[:, :, None]


class Flux3(Flux):
    """Supports FLUX.3, where picture, text and references attend apart, and then jointly."""

    denoiser = "Flux3Transformer2DModel"
    text = ((TracedStream(),),)
    encoded = ("encoder_hidden_states",)
    shared_inputs = ("img_ids", "txt_ids", "image_cond_ids")
    normalised = Flux2.normalised
    held_mu = Packed.held_mu

    def kind(self, name: str, model: Denoiser) -> Kind | None:
        if name.startswith("mode_blocks.image."):
            return "self"
        return "joint" if name.startswith("single_transformer_blocks") else None

    def latent_size(self, inputs: Arguments) -> Grid:
        rows, columns = (len(axis.unique()) for axis in _places(inputs).T[1:3])  # they are scaled
        return (1, 2 * rows, 2 * columns)

    def extras(self, inputs: Arguments) -> Extras:
        references = inputs.get("image_cond_hidden_states")
        return Extras(references=0 if references is None else references.shape[1])

    def checkpoint(self, config: Any) -> None:
        return None

    def trained_latent_size(self, config: Any) -> None:
        return None

    def rotary(self, config: Any) -> Rotary:
        return super().rotary(config)._replace(spacing=0.5)

    def with_text(self, inputs: Arguments, text: Arguments) -> Arguments:
        places = torch.arange(self.text_length(text), device=inputs["txt_ids"].device)
        return super().with_text(inputs, {**text, "txt_ids": F.pad(places[:, None], (3, 0))})


class Chroma(Flux):
    """Supports Chroma: FLUX.1 without CLIP's pooled vector, and with classifier-free guidance."""

    denoiser = "ChromaTransformer2DModel"
    text = ((Stream(),),)
    encoded = ("encoder_hidden_states", "txt_ids", "attention_mask")

    def with_text(self, inputs: Arguments, text: Arguments) -> Arguments:
        mask = F.pad(text["attention_mask"], (0, inputs["latents"].shape[1]), value=1)
        return super().with_text(inputs, {**text, "attention_mask": mask})

    def checkpoint(self, config: Any) -> None:
        return None
