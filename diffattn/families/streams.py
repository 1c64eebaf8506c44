"""How a pipeline turns a prompt into the tokens that its denoiser sees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from diffattn import compat
from diffattn.errors import ModelError
from diffattn.protocols import Pipeline

Branch = Literal["positive", "negative"]
Arguments = Mapping[str, Any]
# What a modular pipeline's blocks call each input of the denoiser.
_BLOCK_OUTPUTS = {
    "encoder_hidden_states": "prompt_embeds",
    "cap_feats": "prompt_embeds",
    "text_embeds": "pooled_prompt_embeds",
    "pooled_projections": "pooled_prompt_embeds",
    "encoder_hidden_states_mask": "prompt_embeds_mask",
    "encoder_attention_mask": "prompt_attention_mask",
}


class Request(NamedTuple):
    """One call of a pipeline."""

    pipe: Pipeline
    arguments: Arguments  # with the defaults filled in

    @property
    def guiders(self) -> list[Any]:
        """The parts of the pipeline that decide its guidance branches, where it has such."""
        from diffusers.guiders import BaseGuidance

        return [each for each in vars(self.pipe).values() if isinstance(each, BaseGuidance)]


@dataclass(frozen=True)
class Stream:
    """One text encoder's view of the prompt. The strings name parts of the pipeline."""

    tokenizer: str = "tokenizer"
    encoder: str = "text_encoder"
    argument: str = "prompt"  # falls back to `prompt`; the negative one is `negative_` + this

    drops_padding: ClassVar[bool] = False  # so that padding on the left shifts nothing

    def is_traced(self, request: Request) -> bool:
        """Whether to go by the token ids and embeddings that are seen, and by nothing below."""
        return False

    def argument_in(self, request: Request) -> str:
        """Return the name of the argument whose text this encoder is given in this call."""
        return self.argument

    def prepare(self, text: str, request: Request, branch: Branch) -> str:
        """What the tokenizer is given for this prompt: cleaned, and set in any template."""
        return text

    def window(self, length: int, request: Request) -> range:
        """Which of the encoder's `length` tokens go on to the denoiser."""
        return range(length)


class TracedStream(Stream):
    """Any template and crop, as long as the denoiser is given the encoder's own output."""

    def is_traced(self, request: Request) -> bool:
        return True


class ChatStream(Stream):
    """The prompt as a user's message in the tokenizer's chat template."""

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
    """The encoder reads an instruction first, and only its last tokens go on."""

    def window(self, length: int, request: Request) -> range:
        return range(length - request.arguments["max_sequence_length"], length)


SECOND_STREAM = Stream("tokenizer_2", "text_encoder_2", "prompt_2")


def encode_with_blocks(request: Request, names: Sequence[str | None]) -> Arguments:
    """Those of these inputs of the denoiser that depend on the words of this call's `prompt`."""
    from diffusers.modular_pipelines import PipelineState

    pipe, given = request
    block = compat.modular_blocks(pipe)[0].sub_blocks.get("text_encoder")
    if block is None:
        raise ModelError(
            f"A processor encodes text of its own, and this {type(pipe).__name__} has no block "
            "named text_encoder. Attach to a pipeline that has one."
        )
    state = PipelineState()
    for each in block.inputs:
        state.set(each.name, given.get(each.name, each.default), each.kwargs_type)
    state.set("prompt", list(given["prompt"]))  # some blocks write to it
    _, state = block(pipe, state)
    return {
        name: state.get(_BLOCK_OUTPUTS[name]) for name in names if name and name in _BLOCK_OUTPUTS
    }
