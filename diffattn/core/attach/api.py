"""The two ways of putting processors on a model."""

from typing import Any

import torch

from diffattn.core.attach.attachment import Attachment
from diffattn.core.attach.on_denoiser import AttnProcessors, OnDenoiser
from diffattn.core.attach.on_pipeline import OnPipeline
from diffattn.core.vocabulary.processor import Processor
from diffattn.errors import ModelError


def attach(target: Any, *processors: Processor) -> Attachment:
    """Apply processors to a diffusers pipeline, or to a bare denoiser, until they are detached.

    A bare denoiser has no prompt, so there words are given as token positions.
    """
    if isinstance(target, torch.nn.Module):
        return OnDenoiser(target, processors, install=True)
    return OnPipeline(target, processors)


def attn_processors(model: torch.nn.Module, *processors: Processor) -> AttnProcessors:
    """The processors as a dict for `model.set_attn_processor`, for use in a loop of your own."""
    if not isinstance(model, torch.nn.Module):
        raise ModelError(
            "attn_processors takes a denoiser, such as pipe.unet. For a pipeline, use attach()."
        )
    return AttnProcessors(OnDenoiser(model, processors, install=False))
