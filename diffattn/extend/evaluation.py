"""One evaluation of the denoiser, as a processor's step hooks see it."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from diffattn import hooks
from diffattn.errors import PromptError, SettingError
from diffattn.extend.batch import Batch, Keys
from diffattn.extend.call import Call
from diffattn.extend.edits import Edit
from diffattn.extend.geometry import Geometry
from diffattn.extend.layers import Layer
from diffattn.extend.passes import EncodedText, Pass
from diffattn.extend.report import Log
from diffattn.extend.schedule import Schedule
from diffattn.families.base import Family
from diffattn.families.streams import Branch, Request
from diffattn.images.pictures import resized_mask
from diffattn.prompts.encoding import Prompts
from diffattn.prompts.weighting import weighted
from diffattn.prompts.words import Marked, Target
from diffattn.protocols import Denoiser, Pipeline

HALF_PRECISION_GAIN = 1024
Editor = Callable[[Call], Iterable[Edit] | None]  # like Processor.edits
Kinds = type | tuple[type, ...]


class Stepped(NamedTuple):
    """One step of the scheduler. All three are (outputs, channels, frames, height, width)."""

    before: Tensor
    prediction: Tensor  # after classifier-free guidance
    latents: Tensor


class SidePasses(Protocol):
    """Runs the denoiser for one processor. Evaluation's methods of these names say how."""

    def run(self, inputs: Pass, edits: Editor | None, joined_by: Kinds) -> Tensor: ...
    def watch(self, inputs: Pass, edits: Editor, joined_by: Kinds) -> None: ...
    def gradients(self) -> contextlib.AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Evaluation:
    """The pipeline's evaluation of its denoiser that is about to run, or has just been used."""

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
    _side_passes: SidePasses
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
        """float32 (outputs, channels, frames, height, width)."""
        return self.inputs.latents[: self.batch.outputs]

    def find(self, words: Iterable[Target]) -> Keys:
        """The words' positions in each row's text. Rows outside our branches have none."""
        return self.batch.find(tuple(words), self._branches, 0, self.latents.device)

    def encode(self, texts: str | Sequence[str | Marked]) -> EncodedText:
        """As the pipeline would encode its prompt, markup and all. Gradients pass, if they are on.

        A Marked text has been parsed already.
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
        """An RGB picture's clean latents at the output's size: (1, channels, 1, height, width)."""
        (height, width), stride = self.latents.shape[3:], self.geometry.vae_stride[1]
        scaled = picture.resize((width * stride, height * stride), Image.Resampling.LANCZOS)
        pixels = torch.tensor(np.asarray(scaled)).permute(2, 0, 1)[None] / 127.5 - 1
        return self.family.encode_picture(self.pipe, pixels).to(self.latents)

    def encode_mask(self, mask: Image.Image) -> Tensor:
        """1 on the cells of the latents that the mask touches, and 0 elsewhere: (height, width)."""
        height, width = self.latents.shape[3:]
        return torch.tensor(np.asarray(resized_mask(mask, (width, height))) > 0).to(self.latents)

    def around(self, module: torch.nn.Module, wrapper: Callable[..., Tensor]) -> None:
        """`wrapper(forward, ...)` stands in for a module in this evaluation and its side passes."""
        thread = threading.get_ident()

        @torch.compiler.disable
        def on_this_thread(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            is_ours = threading.get_ident() == thread
            return wrapper(forward, *args, **kwargs) if is_ours else forward(*args, **kwargs)

        self._until_next.enter_context(hooks.around(module, "forward", on_this_thread))

    def run(self, inputs: Pass, edits: Editor | None = None, joined_by: Kinds = ()) -> Tensor:
        """A side pass's prediction, as the scheduler takes it: (rows, channels, *grid).

        `edits` stands in for the processor's own method of that name. Other processors sit out,
        except those of the classes `joined_by`, which get a fresh state.
        """
        return self._side_passes.run(inputs, edits, joined_by)

    def watch(self, inputs: Pass, edits: Editor, joined_by: Kinds = ()) -> None:
        """A side pass that ends with the last of the processor's layers."""
        self._side_passes.watch(inputs, edits, joined_by)

    def gradients(self) -> contextlib.AbstractContextManager[None]:
        """Within it, side passes can be differentiated by their inputs."""
        return self._side_passes.gradients()

    def gradient(self, loss: Tensor, *inputs: Tensor) -> list[Tensor]:
        """The loss's gradient by each input, kept from rounding to 0 in float16."""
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

    def try_step(self, prediction: Tensor, latents: Tensor | None = None) -> Tensor:
        """The latents that the scheduler would step to with this prediction. Gradients pass."""
        stock = self.schedule.scheduler
        scheduler = object.__new__(type(stock))
        # Lists hold the history of multistep solvers. What shadows a method is a hook of ours.
        vars(scheduler).update(
            (name, copy.copy(value) if isinstance(value, list) else value)
            for name, value in vars(stock).items()
            if not callable(getattr(type(stock), name, None))
        )
        sample = self.latents if latents is None else latents
        timestep = stock.timesteps[self.inputs.index]
        return scheduler.step(prediction, timestep, sample, return_dict=False)[0]
