"""A stock pipeline, classic or modular, and a call of it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import diffusers as d
import torch

DENOISERS = ("unet", "transformer", "transformer_2", "transformer_ref")
PROJECTIONS = ("to_q", "to_k", "to_out", "add_k_proj", "img_qkv_proj", "out_layer.weight")


@dataclass(frozen=True)
class Job:
    build: Callable
    arguments: dict
    grid: tuple  # (frames, height, width) of the generated picture's tokens, without references
    takes_negative: bool = True
    takes_list: bool = True
    amplify: bool = True  # False where `build` returns weights that are amplified already
    finish: Callable = torch.as_tensor  # what is done to a modular pipeline's latents

    def pipe(self):
        torch.manual_seed(0)
        pipe = self.build()
        pipe.set_progress_bar_config(disable=True)
        if isinstance(pipe, d.ModularPipeline):
            silence(pipe._blocks)  # `blocks` is a copy
        for name, part in pipe.components.items():
            if isinstance(part, torch.nn.Module):
                part.eval().requires_grad_(False)
                if self.amplify and name in DENOISERS:
                    amplify(part)
        return pipe

    def run(self, pipe, prompt, negative=None, **changes):
        arguments = {"prompt": copy.copy(prompt), "num_inference_steps": 2, "output_type": "latent"}
        arguments |= {"generator": torch.Generator().manual_seed(1), **self.arguments}
        arguments |= {} if negative is None else {"negative_prompt": copy.copy(negative)}
        arguments |= changes
        if isinstance(prompt, list) and isinstance(arguments.get("negative_prompt"), str):
            arguments["negative_prompt"] = [arguments["negative_prompt"]] * len(prompt)
        if isinstance(pipe, d.ModularPipeline):
            if "output_type" not in changes and "decode" not in pipe._blocks.sub_blocks:
                del arguments["output_type"]
            if "output" in arguments:
                return pipe(**arguments)
            return self.finish(pipe(output="latents", **arguments))
        result = pipe(return_dict=False, **arguments)
        return result if isinstance(result, torch.Tensor) else result[0]


def silence(block):
    """A modular pipeline passes the setting on to its outermost blocks only."""
    if hasattr(block, "set_progress_bar_config"):
        block.set_progress_bar_config(disable=True)
    for inner in block.sub_blocks.values():
        silence(inner)


def amplify(model):
    """Fresh weights attend almost evenly and count for little, which would hide mistakes."""
    for name, weight in model.named_parameters():
        if not weight.any() and not name.endswith("bias"):
            weight.normal_(std=0.2)
        if any(part in name for part in PROJECTIONS):
            weight *= 2.5


def assembled(cls, parts, decodes=True):
    """A modular pipeline of its default blocks, with those of `parts` that it has a place for."""
    blocks = getattr(d, cls.default_blocks_name)()
    blocks.sub_blocks.pop("prompt_upsampler", None)  # a language model that rewrites the prompt
    if not decodes:
        blocks.sub_blocks.pop("decode")
    pipe = cls(blocks=blocks)
    known = {*pipe.component_names, *pipe._config_specs, *pipe._component_specs}
    pipe.update_components(**{k: v for k, v in parts.items() if k in known and v is not None})
    return pipe
