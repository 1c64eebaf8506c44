"""How a pipeline turns a prompt into the tokens that its denoiser sees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from diffattn import compat
from diffattn.errors import ModelError
from diffattn.protocols import Pipeline

Branch = Literal["positive", "negative"]
Arguments = Mapping[str, Any]
# What a modular pipeline's blocks may call each input of the denoiser. The first found counts.
_BLOCK_OUTPUTS = {
    "encoder_hidden_states": "connector_prompt_embeds prompt_embeds",
    "encoder_hidden_states_2": "prompt_embeds_2",
    "audio_encoder_hidden_states": "connector_audio_prompt_embeds",
    "cap_feats": "prompt_embeds",
    "text_embeds": "pooled_prompt_embeds",
    "pooled_projections": "pooled_prompt_embeds",
    "encoder_hidden_states_mask": "prompt_embeds_mask",
    "encoder_attention_mask": "connector_attention_mask prompt_attention_mask prompt_embeds_mask",
    "encoder_attention_mask_2": "prompt_embeds_mask_2",
    "img_mask": "image_pad_mask",
    "token_tags": "text_token_tags",
}


class Request(NamedTuple):
    """Holds the pipeline and the arguments of one generation."""

    pipe: Pipeline
    arguments: Arguments  # with the defaults filled in

    @property
    def guiders(self) -> list[Any]:
        """Return the pipeline's diffusers guiders, which decide its guidance branches."""
        from diffusers.guiders import BaseGuidance

        return [each for each in vars(self.pipe).values() if isinstance(each, BaseGuidance)]


@dataclass(frozen=True)
class Stream:
    """Describes how one text encoder reads the prompt. The strings name pipeline components."""

    tokenizer: str = "tokenizer"
    encoder: str = "text_encoder"
    argument: str = "prompt"  # falls back to `prompt`; the negative one is `negative_` + this

    drops_padding: ClassVar[bool] = False  # so that padding on the left shifts nothing

    def is_traced(self, request: Request) -> bool:
        """Return whether words' token positions must be found by watching the text encoder run.

        If not, they are computed by tokenizing the prompt as the pipeline does.
        """
        return False

    def argument_in(self, request: Request) -> str:
        """Return the name of the argument whose text this encoder is given in this call."""
        return self.argument

    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        """Return the text that the tokenizer gets for a prompt, cleaned and in any template."""
        return text

    def window(self, length: int, request: Request) -> range:
        """Return which of the encoder's `length` tokens go on to the denoiser."""
        return range(length)


class TracedStream(Stream):
    """Finds words by watching the encoder, whose output must reach the denoiser unchanged."""

    def is_traced(self, request: Request) -> bool:
        return True


class ChatStream(Stream):
    """Wraps the prompt as a user's message in the tokenizer's chat template."""

    thinking: ClassVar[bool] = False

    def is_traced(self, request: Request) -> bool:
        return compat.is_modular(request.pipe)  # its blocks keep their templates to themselves

    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        return getattr(request.pipe, self.tokenizer).apply_chat_template(
            [{"role": "user", "content": text}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=self.thinking,
        )


class CroppedStream(Stream):
    """Keeps only the encoder's last tokens, for pipelines that put an instruction first."""

    def window(self, length: int, request: Request) -> range:
        return range(length - request.arguments["max_sequence_length"], length)


SECOND_STREAM = Stream("tokenizer_2", "text_encoder_2", "prompt_2")


def encode_with_blocks(request: Request, names: Sequence[str | None]) -> Arguments:
    """Encode `prompt` with a modular pipeline's blocks, and return the named denoiser inputs."""
    from diffusers.modular_pipelines import PipelineState

    pipe, given = request
    blocks = compat.modular_blocks(pipe)[0].sub_blocks
    if "text_encoder" not in blocks:
        raise ModelError(
            f"A processor encodes text of its own, and this {type(pipe).__name__} has no block "
            "named text_encoder. Attach to a pipeline that has one."
        )
    # The first prepares the pictures that the encoder reads with the words.
    chosen = [blocks[name] for name in ("before_encode", "text_encoder") if name in blocks]
    state, texts = PipelineState(), list(given["prompt"])  # some blocks write to it
    for each in (each for block in chosen for each in block.inputs):
        state.set(each.name, given.get(each.name, each.default), each.kwargs_type)
    state.set("prompt", texts[0] if len(texts) == 1 else texts)  # some take no list
    state.set("negative_prompt", None)
    for block in chosen:
        _, state = block(pipe, state)
    return {
        name: next((x for x in map(state.get, outputs.split()) if x is not None), None)
        for name, outputs in _BLOCK_OUTPUTS.items()
        if name in names
    }
