"""Encoding text with the blocks of a modular pipeline, which has no `encode_prompt`."""

from collections.abc import Sequence

from diffattn import compat
from diffattn.errors import ModelError
from diffattn.families.streams import Arguments, Request

# By the denoiser's name for an input, the blocks' name for it.
_OUTPUTS = {
    "encoder_hidden_states": "prompt_embeds",
    "cap_feats": "prompt_embeds",
    "text_embeds": "pooled_prompt_embeds",
    "pooled_projections": "pooled_prompt_embeds",
    "encoder_hidden_states_mask": "prompt_embeds_mask",
    "encoder_attention_mask": "prompt_attention_mask",
}


def encode_text(request: Request, names: Sequence[str | None]) -> Arguments:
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
    return {name: state.get(_OUTPUTS[name]) for name in names if name and name in _OUTPUTS}
