"""Calling processors around the denoiser and the scheduler, and carrying out what they ask."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffattn import compat
from diffattn.core.generation.generation import Generation
from diffattn.core.generation.stack import Placement
from diffattn.core.intercept.hook import GenerationSlot
from diffattn.core.steps.side_pass import PipelineEvaluation
from diffattn.errors import ModelError, SettingError, error_field
from diffattn.extend import Pass, Schedule, Stepped
from diffattn.extend.tensors import checked_tensor
from diffattn.families.streams import Arguments
from diffattn.hooks import after_forward, around
from diffattn.prompts.encoding import Prompts
from diffattn.protocols import Denoiser

ROUNDING = 0.02  # relative, and ample for bfloat16
ON_PREDICTIONS = ("add_guidance", "change_prediction")


class StepHooks:
    """Calls the processors' step hooks, and passes their changes to denoiser and scheduler."""

    def __init__(self, generation: Generation, prompts: Prompts, slot: GenerationSlot) -> None:
        self._generation, self._prompts, self._slot = generation, prompts, slot
        self._scheduler = prompts.request.pipe.scheduler
        self._schedule: Schedule | None = None
        self._is_scaled = False
        self._latest_step = -1
        self._shift: Tensor | None = None  # of the latents, which the scheduler has yet to see
        self._sample_change: Tensor | float = 0.0  # the next sample minus the last result
        self._until_next = contextlib.ExitStack()
        # Since the latest pass with positive rows, which every pipeline runs first.
        self._passes: list[Pass] = []
        self._guidance: list[Tensor] = []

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
        if any(
            each.processor.defines(hook) for each in stack.placements for hook in ON_PREDICTIONS
        ):
            for model in stack.denoisers.values():
                undo.enter_context(after_forward(model, self._predict))

    def evaluate(self, model: Denoiser, arguments: Arguments) -> Arguments:
        """Run the hooks that precede a forward pass, and return the denoiser's new arguments."""
        generation = self._generation
        self._until_next.close()
        if self._schedule is None:
            self._schedule = Schedule(self._scheduler, arguments.get("timestep"), self._is_scaled)
        batch, geometry, schedule = generation.batch, generation.geometry, self._schedule
        self._model, self._given = model, Pass(arguments, batch, geometry, schedule, schedule.index)
        self._inputs = self._given
        if "positive" in batch.parts:
            self._passes, self._guidance = [], []
        if self._shift is not None:  # of this step's `before_step` hooks, in an earlier pass
            self._inputs = self._inputs.with_latents(self._denoiser_latents() + self._shift)
        for each in self._due("change_inputs"):
            self._inputs = self._call(each, "change_inputs")
        generation.geometry = self._inputs.geometry
        if self._latest_step != generation.step:
            self._latest_step = generation.step
            for each in self._due("before_step"):
                if (latents := self._call(each, "before_step")) is not None:
                    change = latents.detach() - self._inputs.latents[: self._inputs.batch.outputs]
                    self._shift = change if self._shift is None else self._shift + change
                    self._inputs = self._inputs.with_latents(latents.detach())
        for each in self._due("before_evaluation"):
            self._call(each, "before_evaluation")
        generation.batch = self._inputs.batch
        self._passes.append(self._inputs)
        return self._inputs.arguments

    def _predict(self, args: Any, kwargs: Any, output: Any) -> Any:
        """Return the denoiser's output as changed by the processors' prediction hooks."""
        if not any(map(self._due, ON_PREDICTIONS)):
            return output
        geometry, family = self._inputs.geometry, self._inputs.geometry.family
        prediction = family.prediction_sign * self._inputs.own(output[0])
        parts = self._inputs.batch.parts
        for each in self._due("add_guidance") if "positive" in parts else ():
            positive = prediction.chunk(len(parts))[parts.index("positive")]
            if (term := self._call(each, "add_guidance", positive)) is not None:
                self._guidance.append(term)
        for each in self._due("change_prediction"):
            prediction = self._call(each, "change_prediction", prediction)
        # The branches' weights in guidance sum to 1, so a term in all of them comes through whole.
        prediction = sum(
            (term.repeat(len(parts), 1, 1, 1, 1) for term in self._guidance), prediction
        )
        grid = family.to_grid(output[0], geometry.latent_size)
        own = (family.prediction_sign * prediction).to(grid)
        changed = family.from_grid(torch.cat([own, grid[:, own.shape[1] :]], 1), output[0])
        if isinstance(output, tuple):
            return (changed, *output[1:])
        output[next(iter(output))] = changed
        return output

    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the scheduler's step, with the processors' changes to latents before and after it."""
        assert self._schedule is not None
        family, size = self._given.geometry.family, self._given.geometry.latent_size
        bound = inspect.signature(self._scheduler.step).bind(*args, **kwargs)
        sample = bound.arguments["sample"]
        after_step = self._due("after_step")
        if self._shift is not None or after_step:
            before = self._as_grid(sample)
        if self._shift is not None:
            before = before + self._shift
            shifted = bound.arguments["sample"] = family.from_grid(before.to(sample.dtype), sample)
            self._sample_change = self._sample_change + (shifted - sample)
        result = step(*bound.args, **bound.kwargs)
        self._shift, self._sample_change = None, 0.0
        if after_step:
            prediction = family.to_grid(bound.arguments["model_output"], size)[:, : before.shape[1]]
            stepped = Stepped(before, prediction.float(), family.to_grid(result[0], size).float())
            for each in self._due("after_step"):
                if (latents := self._call(each, "after_step", stepped)) is not None:
                    stepped = stepped._replace(latents=latents.detach())
            changed = family.from_grid(stepped.latents.to(result[0].dtype), result[0])
            self._sample_change = changed - result[0]
            if isinstance(result, tuple):
                result = (changed, *result[1:])
            else:
                result.prev_sample = changed
        self._schedule.index += 1
        return result

    def _due(self, hook: str) -> list[Placement]:
        """Return the processors that define this step hook and are active in this step."""
        now = self._generation
        defining = (each for each in now.stack.placements if each.processor.defines(hook))
        return [each for each in defining if each.covers(now.step, now.steps)]

    def _call(self, each: Placement, hook: str, *arguments: Any) -> Any:
        """Call one processor's step hook with the present evaluation, and return its result."""
        generation = self._generation
        self._inputs.earlier[:] = [x for x in self._passes if x is not self._inputs]
        now = PipelineEvaluation(
            self._inputs,
            self._model,
            generation.step,
            generation.steps,
            self._prompts,
            layers=list(each.heads),
            state=generation.states[each],
            log=generation.logs[each],
            _branches=each.branches,
            _require=functools.partial(generation.require_found, each),
            _until_next=self._until_next,
            _generation=generation,
            _placement=each,
            _slot=self._slot,
        )
        now.log.was_asked = True
        now.log.steps.add(generation.step)
        with error_field(each.name):
            result = getattr(each.processor, hook)(now, *arguments)
            what = f"The result of {each.name}.{hook}"
            if hook == "change_inputs":
                if not isinstance(result, Pass) or result.batch.size != now.batch.size:
                    raise SettingError(f"{what} must be a pass with the rows of now.inputs.")
            elif hook == "change_prediction" or (
                result is not None and hook != "before_evaluation"
            ):
                like = arguments[0] if hook in ON_PREDICTIONS else now.latents
                result = checked_tensor(result, what, like.shape, like, 4 + (hook != "before_step"))
            return result

    def _denoiser_latents(self) -> Tensor:
        return self._given.latents[: self._given.batch.outputs]

    def _as_grid(self, sample: Tensor) -> Tensor:
        """Return the scheduler's latents `sample` as float32 (outputs, channels, *grid).

        Raises if they differ from the latents that the denoiser was given.
        """
        seen, geometry = self._denoiser_latents(), self._given.geometry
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
        return correct(*args, **kwargs) + self._sample_change
