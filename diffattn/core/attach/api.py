"""Putting processors on a model, and taking them off."""

from typing import Any, cast

import torch

from diffattn.core.attach.attachment import Attachment, owner_of, restore
from diffattn.core.attach.on_denoiser import AttnProcessors, OnDenoiser
from diffattn.core.attach.on_pipeline import OnPipeline
from diffattn.errors import ModelError
from diffattn.extend import Processor
from diffattn.families import denoisers_of
from diffattn.protocols import Denoiser


def attach(target: Any, *processors: Processor, chunks: bool = True) -> Attachment:
    """Apply processors to a diffusers pipeline, or to a bare denoiser, until they are detached.

    A bare denoiser has no prompt, so there words are given as token positions. With `chunks`, CLIP
    reads a long prompt in chunks, and BREAK starts a new one; without, the rest is cut off.
    """
    if isinstance(target, torch.nn.Module):
        return OnDenoiser(cast(Denoiser, target), processors, install=True)
    return OnPipeline(target, processors, chunks)


def attn_processors(model: torch.nn.Module, *processors: Processor) -> AttnProcessors:
    """The processors as a dict for `model.set_attn_processor`, for use in a loop of your own."""
    if not isinstance(model, torch.nn.Module):
        raise ModelError(
            "attn_processors takes a denoiser, such as pipe.unet. For a pipeline, use attach()."
        )
    return AttnProcessors(OnDenoiser(cast(Denoiser, model), processors, install=False))


def detach(target: Any) -> None:
    """Take all processors off a pipeline or a denoiser, without the handle. It may have none."""
    if attachment := OnPipeline.of(target):
        attachment.detach()
    models = [target] if isinstance(target, torch.nn.Module) else denoisers_of(target).values()
    for module in (each for model in models for each in model.modules()):
        if owner := owner_of(module):
            restore(module, cast(Any, module).processor)
            owner.detach()
