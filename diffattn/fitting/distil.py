"""Training the learned weights of SLA or ReHyAt to match the frozen dense model."""

import contextlib
import functools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor
from tqdm import tqdm

from diffattn import compat
from diffattn.core.attach import attach
from diffattn.core.generation.stack import Stack
from diffattn.errors import ModelError, SettingError
from diffattn.extend.settings import changed
from diffattn.families import denoisers_of
from diffattn.fitting import Sample
from diffattn.fitting.trainable import Trainable
from diffattn.processors.sparse.learned import Learned
from diffattn.protocols import Denoiser, Pipeline


class Example(NamedTuple):
    """Holds the inputs and output of one forward pass of the dense denoiser, on the CPU."""

    denoiser: str
    args: Any
    kwargs: Any
    target: Tensor


class Distilled(NamedTuple):
    weights: Trainable
    errors: tuple[float, float]  # of the denoiser's output, relative, before and after


@torch.enable_grad()
def distil(
    pipe: Pipeline,
    samples: Sequence[Sample],
    method: Learned,
    accelerator: Accelerator,
    updates: int = 400,
    learning_rate: float = 0.003,
) -> Distilled:
    """Train a method to match the dense denoiser. Return its weights and error before and after.

    Each process records and learns from its share of the samples.
    """
    denoisers = denoisers_of(pipe)
    Stack(denoisers, [method])  # raises where it does not fit
    if len(samples) < accelerator.num_processes:
        raise SettingError("There are more processes than prompts. Give each at least one.")
    own = samples[accelerator.process_index :: accelerator.num_processes]
    hidden = not accelerator.is_main_process
    examples = [
        example
        for sample in tqdm(own, "Recording", disable=hidden)
        for example in _record(denoisers, sample, method.warmup_steps)
    ]

    def loss_of(example: Example) -> Tensor:
        args, kwargs, target = send_to_device(example[1:], compat.execution_device(pipe))
        output = _first(denoisers[example.denoiser](*args, **kwargs)).float()
        return (output - target).square().mean() / target.float().square().mean()

    @torch.no_grad()
    def error() -> float:
        some = examples[:: math.ceil(len(examples) / 16)]
        loss = torch.stack([*map(loss_of, some)]).mean()
        return accelerator.reduce(loss, "mean").sqrt().item()

    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # the same start in every process
        one_each = {each.denoiser: each for each in examples}.values()
        student = changed(method, warmup_steps=0, during=(0, 1))
        weights = Trainable(student, pipe, lambda: [*map(loss_of, one_each)])
    parameters = [*weights.parameters()]
    with contextlib.ExitStack() as undo:
        for model in denoisers.values():
            undo.enter_context(_frozen(model))
            undo.enter_context(attach(model, weights.method))
        before, rng = error(), random.Random(accelerator.process_index)
        optimiser = torch.optim.Adam(parameters, learning_rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, updates)
        for _ in tqdm(range(updates), "Distilling", disable=hidden):
            # Its root, or the few evaluations with the largest errors would decide everything.
            accelerator.backward(loss_of(rng.choice(examples)).clamp(min=1e-12).sqrt())
            _average_gradients(parameters, accelerator)
            if not torch.nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
                raise ModelError("Training diverged. Lower the learning rate, or use bfloat16.")
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
        return Distilled(weights, (before, error()))


def _record(denoisers: dict[str, Any], sample: Sample, warmup: float) -> list[Example]:
    examples: list[Example] = []

    def keep(denoiser: str, model: Denoiser, args: Any, kwargs: Any, output: Any) -> None:
        examples.append(Example(denoiser, *send_to_device((args, kwargs, _first(output)), "cpu")))

    with contextlib.ExitStack() as hooks:
        for denoiser, model in denoisers.items():
            hook = functools.partial(keep, denoiser)
            hooks.enter_context(model.register_forward_hook(hook, with_kwargs=True))
        sample([])
    return examples[min(math.floor(warmup * len(examples)), len(examples) - 1) :]


def _first(output: Any) -> Tensor:
    return torch.stack(output[0]) if isinstance(output[0], list) else output[0]


def _average_gradients(parameters: Sequence[Tensor], accelerator: Accelerator) -> None:
    # No wrapper does this, since no forward pass is theirs. One of two denoisers gets no gradient.
    for each in parameters if accelerator.num_processes > 1 else ():
        own = torch.zeros_like(each) if each.grad is None else each.grad
        each.grad = accelerator.reduce(own, "mean")


@contextlib.contextmanager
def _frozen(model: Denoiser) -> Iterator[None]:
    """Freeze a model's weights in this block, and off the CPU use gradient checkpointing."""
    trainable = [each for each in model.parameters() if each.requires_grad]
    is_short_of_memory = model.device.type != "cpu" and compat.can_checkpoint(model)
    recomputes = is_short_of_memory and not model.is_gradient_checkpointing
    with contextlib.ExitStack() as undo:
        for each in trainable:
            undo.callback(each.requires_grad_(False).requires_grad_)
        if recomputes:
            model.enable_gradient_checkpointing()
            undo.callback(model.disable_gradient_checkpointing)
        yield
