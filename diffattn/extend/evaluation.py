"""One forward pass of the denoiser, as a processor's step hooks see it."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from diffattn.errors import PromptError, SettingError
from diffattn.extend.batch import Batch, Keys
from diffattn.extend.call import Call
from diffattn.extend.edits import Edit
from diffattn.extend.forward_passes import EncodedText, Pass
from diffattn.extend.layers import Layer
from diffattn.extend.picture_geometry import Geometry
from diffattn.extend.report import Log
from diffattn.extend.schedule import Schedule
from diffattn.families.base import Family
from diffattn.families.streams import Branch, Request
from diffattn.hooks import around as around
from diffattn.images.pictures import resized_mask
from diffattn.prompts.encoding import Prompts
from diffattn.prompts.weighting import weighted
from diffattn.prompts.words import Marked, Target
from diffattn.protocols import Denoiser, Pipeline

HALF_PRECISION_GAIN = 1024
Editor = Callable[[Call], Iterable[Edit] | None]  # like Processor.edits
Kinds = type | tuple[type, ...]


class Stepped(NamedTuple):
    """Holds one step of the scheduler, as tensors of (outputs, channels, frames, height, width)."""

    before: Tensor
    prediction: Tensor  # after classifier-free guidance
    latents: Tensor


@dataclass(frozen=True)
class Evaluation:
    """Tells a step hook about the present forward pass, and runs extra ones ("side passes")."""

    inputs: Pass
    denoiser: Denoiser
    step: int
    steps: int
    _prompts: Prompts  # of the pipeline's call
    # The rest is this processor's own.
    layers: list[Layer]
    state: Any
    log: Log
    _branches: tuple[Branch, ...]
    _require: Callable[[Sequence[Target], Batch], None]  # as in Call
    _until_next: contextlib.ExitStack  # closed before the next evaluation

    @property
    def request(self) -> Request:
        return self._prompts.request

    @property
    def pipe(self) -> Pipeline:
        return self.request.pipe

    @property
    def family(self) -> Family:
        return self.geometry.family

    @property
    def geometry(self) -> Geometry:
        return self.inputs.geometry

    @property
    def batch(self) -> Batch:
        return self.inputs.batch

    @property
    def schedule(self) -> Schedule:
        return self.inputs.schedule

    @property
    def latents(self) -> Tensor:
        """Return the latents as float32 (outputs, channels, frames, height, width)."""
        return self.inputs.latents[: self.batch.outputs]

    def find(self, words: Iterable[Target]) -> Keys:
        """Return the words' token positions for each batch row in the processor's branches."""
        words = (words,) if isinstance(words, str) else tuple(words)
        self._require(words, self.batch)
        return self.batch.find(words, self._branches, 0, self.latents.device)

    def encode(self, texts: str | Sequence[str | Marked]) -> EncodedText:
        """Encode texts as the pipeline encodes its prompt, markup included.

        Gradients pass, if they are on. A Marked text counts as parsed already.
        """
        prompts = self._prompts.others([texts] if isinstance(texts, str) else texts)
        if any(each.at for each in prompts.given["prompt"]):
            raise PromptError(
                f"The text of {self.log.processor} cannot change with the step. Use `during=`."
            )
        arguments = prompts.encoded()
        z = self.family.embeddings(arguments)
        if any(each.weights_embeddings for each in prompts.given["prompt"]):
            empty = functools.cache(lambda: self.encode("").embeddings[0])
            rows = [weighted(x, prompts.tokenized("positive", n), empty) for n, x in enumerate(z)]
            z = torch.stack(rows)
            arguments = {**arguments, **self.family.with_embeddings(arguments, z)}
        return EncodedText(z, arguments, prompts)

    def encode_picture(self, picture: Image.Image) -> Tensor:
        """Return an RGB picture's latents at the output's size: (1, channels, 1, height, width)."""
        (height, width), stride = self.latents.shape[3:], self.geometry.vae_stride[1]
        scaled = picture.resize((width * stride, height * stride), Image.Resampling.LANCZOS)
        pixels = torch.tensor(np.asarray(scaled)).permute(2, 0, 1)[None] / 127.5 - 1
        return self.family.encode_picture(self.pipe, pixels).to(self.latents)

    def encode_mask(self, mask: Image.Image) -> Tensor:
        """Return 1 on the latent cells that the mask touches, and 0 elsewhere: (height, width)."""
        height, width = self.latents.shape[3:]
        return torch.tensor(np.asarray(resized_mask(mask, (width, height))) > 0).to(self.latents)

    def around(self, module: torch.nn.Module, wrapper: Callable[..., Tensor]) -> None:
        """Replace the module's `forward` by `wrapper`, until the pipeline next calls the denoiser.

        `wrapper` gets the original `forward`, followed by the arguments of the call.
        """
        self._until_next.enter_context(around(module, "forward", torch.compiler.disable(wrapper)))

    def run(self, inputs: Pass, edits: Editor | None = None, joined_by: Kinds = ()) -> Tensor:
        """Run an extra forward pass, and return its prediction: (rows, channels, *grid).

        The prediction is as the scheduler takes it. `edits` stands in for the processor's own
        method of that name. Other processors do not edit the pass, except those of the classes
        `joined_by`, which get a fresh state.
        """
        raise NotImplementedError

    def watch(self, inputs: Pass, edits: Editor, joined_by: Kinds = ()) -> None:
        """Run an extra forward pass on `inputs` only so that `edits` can observe its attention.

        It stops after the processor's last layer, and returns nothing. The arguments are as in
        `run`.
        """
        raise NotImplementedError

    def gradients(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which extra forward passes have gradients for their inputs."""
        raise NotImplementedError

    def gradient(self, loss: Tensor, *inputs: Tensor) -> list[Tensor]:
        """Return the loss's gradient by each input, kept from rounding to 0 in float16."""
        if not loss.requires_grad:
            raise SettingError(
                f"The loss of {self.log.processor} has no gradient. Build it within "
                "now.gradients() and from call.attention, since Observe passes none."
            )
        gain = HALF_PRECISION_GAIN if self.denoiser.dtype == torch.float16 else 1
        gradients = torch.autograd.grad(gain * loss, inputs, materialize_grads=True)
        is_finite = torch.stack([each.isfinite().all() for each in gradients]).all()
        self.log.tally("a gradient overflowed", ~is_finite, among=torch.ones_like(is_finite))
        return [each.nan_to_num(0, 0, 0) / gain for each in gradients]


class Remainder:
    """Keeps what 16-bit latents round away of a small update, and adds it to the next one."""

    unapplied: Tensor | float = 0.0

    def rounded(self, now: Evaluation, before: Tensor, after: Tensor) -> Tensor:
        """Return the latents `after` an update, moved by only what the denoiser's dtype holds."""
        dtype = now.inputs.arguments["latents"][0].dtype
        start, wanted = before.to(dtype).float(), after - before + self.unapplied
        applied = (start + wanted).to(dtype).float() - start
        self.unapplied = wanted - applied
        return before + applied
