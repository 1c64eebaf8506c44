"""Calling processors around the denoiser and the scheduler, and carrying out what they ask."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from diffattn import compat
from diffattn.core.generation.generation import Generation
from diffattn.core.steps.side_pass import DenoiserPasses
from diffattn.errors import ModelError
from diffattn.extend import Evaluation, Pass, Processor, Schedule, Stepped
from diffattn.families.streams import Arguments
from diffattn.hooks import after_forward, around
from diffattn.prompts.encoding import Prompts
from diffattn.protocols import Denoiser

ROUNDING = 0.02  # relative, and ample for bfloat16


class StepHooks:
    def __init__(self, generation: Generation, prompts: Prompts) -> None:
        self._generation, self._prompts = generation, prompts
        self._scheduler = prompts.request.pipe.scheduler
        self._schedule: Schedule | None = None
        self._is_scaled = False
        self._begun = -1  # the latest step
        self._shift: Tensor | None = None  # of the latents, which the scheduler has yet to see
        self._unforeseen: Tensor | float = 0.0  # its next sample, minus its last result
        self._until_next = contextlib.ExitStack()

    def install(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(self._until_next)
        wrappers = {
            "scale_model_input": self._scale,
            **dict.fromkeys(compat.CORRECTORS, self._correct),
        }
        for name, wrapper in wrappers.items():
            if hasattr(self._scheduler, name):
                undo.enter_context(around(self._scheduler, name, wrapper))
        stack = self._generation.stack
        for each in stack.placements:
            undo.enter_context(each.processor.holding(self._prompts.request.pipe))
        if any(each.processor.defines("change_prediction") for each in stack.placements):
            for model in stack.denoisers.values():
                undo.enter_context(after_forward(model, self._predict))

    def evaluate(self, model: Denoiser, arguments: Arguments) -> Arguments:
        """The arguments with which the denoiser is to run."""
        generation = self._generation
        self._until_next.close()
        if generation.tokens.order:
            name = next(each.name for each in generation.stack.placements if each.has_step_hooks)
            raise ModelError(
                f"{name} changes the denoiser's inputs or runs it anew, which the references that "
                "this pipeline caches cannot follow. Use its twin that has no cache."
            )
        if self._schedule is None:
            self._schedule = Schedule(self._scheduler, arguments.get("timestep"), self._is_scaled)
        batch, geometry, schedule = generation.batch, generation.geometry, self._schedule
        self._model, self._given = model, Pass(arguments, batch, geometry, schedule, schedule.index)
        self._inputs = self._given
        self._apply_shift()
        for processor, now in self._turns("change_inputs"):
            self._inputs = processor.change_inputs(now)
        generation.geometry = self._inputs.geometry
        if self._begun != generation.step:
            self._begun = generation.step
            for processor, now in self._turns("before_step"):
                if (latents := processor.before_step(now)) is not None:
                    change = latents.detach() - now.latents
                    self._shift = change if self._shift is None else self._shift + change
                    self._inputs = self._inputs.with_latents(latents.detach())
        for processor, now in self._turns("before_evaluation"):
            processor.before_evaluation(now)
        generation.batch = self._inputs.batch
        return self._inputs.arguments

    def _predict(self, args: Any, kwargs: Any, output: Any) -> Any:
        """The denoiser's output, as the processors change it."""
        if not (self._generation.is_mine() and any(self._turns("change_prediction"))):
            return output
        geometry, family = self._inputs.geometry, self._inputs.geometry.family
        prediction = family.prediction_sign * self._inputs.own(output[0])
        for processor, now in self._turns("change_prediction"):
            prediction = processor.change_prediction(now, prediction)
        grid = family.to_grid(output[0], geometry.latent_size)
        own = (family.prediction_sign * prediction).to(grid)
        changed = family.from_grid(torch.cat([own, grid[:, own.shape[1] :]], 1), output[0])
        if isinstance(output, tuple):
            return (changed, *output[1:])
        output[next(iter(output))] = changed
        return output

    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._schedule is not None
        family, size = self._given.geometry.family, self._given.geometry.latent_size
        bound = inspect.signature(step).bind(*args, **kwargs)
        sample = bound.arguments["sample"]
        is_followed = any(self._turns("after_step"))
        if self._shift is not None or is_followed:
            before = self._as_grid(sample)
        if self._shift is not None:
            before = before + self._shift
            shifted = bound.arguments["sample"] = family.from_grid(before.to(sample.dtype), sample)
            self._unforeseen = self._unforeseen + (shifted - sample)
        result = step(*bound.args, **bound.kwargs)
        self._shift, self._unforeseen = None, 0.0
        if is_followed:
            prediction = family.to_grid(bound.arguments["model_output"], size)[:, : before.shape[1]]
            stepped = Stepped(before, prediction.float(), family.to_grid(result[0], size).float())
            for processor, now in self._turns("after_step"):
                if (latents := processor.after_step(now, stepped)) is not None:
                    stepped = stepped._replace(latents=latents.detach())
            changed = family.from_grid(stepped.latents.to(result[0].dtype), result[0])
            self._unforeseen = changed - result[0]
            if isinstance(result, tuple):
                result = (changed, *result[1:])
            else:
                result.prev_sample = changed
        self._schedule.index += 1
        return result

    def _turns(self, hook: str) -> Iterator[tuple[Processor, Evaluation]]:
        generation = self._generation
        for each in generation.stack.placements:
            if each.processor.defines(hook) and each.covers(generation.step, generation.steps):
                now = Evaluation(
                    self._inputs,
                    self._model,
                    generation.step,
                    generation.steps,
                    self._prompts,
                    layers=list(each.heads),
                    state=generation.states[each],
                    log=generation.logs[each],
                    _branches=each.branches,
                    _side_passes=DenoiserPasses(generation, each, self._model),
                    _until_next=self._until_next,
                )
                now.log.was_asked = True
                now.log.steps.add(generation.step)
                yield each.processor, now

    def _apply_shift(self) -> None:
        """To the later evaluations of a step, such as that of the negative prompt."""
        if self._shift is not None:
            self._inputs = self._inputs.with_latents(self._seen() + self._shift)

    def _seen(self) -> Tensor:
        return self._given.latents[: self._given.batch.outputs]

    def _as_grid(self, sample: Tensor) -> Tensor:
        """The scheduler's latents, provided that they are those which the denoiser saw."""
        seen, geometry = self._seen(), self._given.geometry
        if sample.numel() == seen.numel():
            grid = geometry.family.to_grid(sample, geometry.latent_size).float()
            if grid.shape == seen.shape and not (grid - seen).norm() > ROUNDING * seen.norm():
                return grid
        raise ModelError(
            f"Cannot change the latents of {type(self._prompts.request.pipe).__name__} with "
            f"{type(self._scheduler).__name__}: the denoiser does not see those that the scheduler "
            "steps. Use the family's text-to-image or text-to-video pipeline and its scheduler."
        )

    def _scale(self, scale: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self._is_scaled = True
        return scale(*args, **kwargs)

    def _correct(self, correct: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return correct(*args, **kwargs) + self._unforeseen
