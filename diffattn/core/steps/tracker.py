"""Following one call of a stock pipeline: its token ids, steps and guidance branches."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch

from diffattn.core.generation.generation import Generation
from diffattn.core.generation.stack import BOTH
from diffattn.core.intercept.hook import GenerationSlot, cannot_recompute
from diffattn.core.steps import thread_locks
from diffattn.core.steps.modular import GuidedBranches, progress_owners
from diffattn.core.steps.step_hooks import StepHooks
from diffattn.core.steps.text_changes import TextChanges
from diffattn.errors import ModelError, error_field
from diffattn.families.base import Part
from diffattn.families.streams import Arguments
from diffattn.hooks import around, before_forward, inputs_of, keywords_of
from diffattn.prompts.encoding import Prompts
from diffattn.protocols import Denoiser


class StepTracker:
    """Hooks into one call of a pipeline, and tells the generation each step and branch."""

    def __init__(
        self,
        generation: Generation,
        prompts: Prompts,
        slot: GenerationSlot,
        check: Callable[[], None],
    ) -> None:
        self.generation, self.prompts, self.check = generation, prompts, check
        self.pipe = prompts.request.pipe
        self.is_counting = self.has_started = self._has_bar = self._is_segment = False
        family = generation.stack.family
        self._text = TextChanges(prompts, family) if TextChanges.are_in(prompts) else None
        self._whole: tuple[int, ...] = ()  # the shape of the latents that the pipeline drew
        self._guided = GuidedBranches(prompts.request.guiders, self._set_step)
        self.evaluation = 0  # since the last scheduler step
        self.step_hooks = (
            StepHooks(generation, prompts, slot) if generation.stack.has_step_hooks else None
        )

    def install(self, undo: contextlib.ExitStack) -> None:
        self._recording = undo.enter_context(contextlib.ExitStack())
        self._recording.enter_context(self.prompts.recording())
        if self.step_hooks:
            self.step_hooks.install(undo)
        for each in self.generation.stack.placements:
            with error_field(each.name):
                undo.enter_context(each.processor.holding(self.pipe))
        for model in self.generation.stack.denoisers.values():
            undo.enter_context(before_forward(model, self._evaluate))
        for owner in progress_owners(self.pipe):
            undo.enter_context(around(owner, "progress_bar", self._count_steps))
        self._guided.install(undo)
        if hasattr(self.pipe, "prepare_latents"):
            undo.enter_context(around(self.pipe, "prepare_latents", self._measure))
        if hasattr(getattr(self.pipe, "scheduler", None), "step"):
            undo.enter_context(around(self.pipe.scheduler, "step", self._step))

    def _evaluate(self, model: Denoiser, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Prepare the generation for a forward pass, and return new arguments if they changed."""
        family, request = self.generation.stack.family, self.prompts.request
        self._recording.close()
        if not self.is_counting:
            raise ModelError(
                f"Cannot count the steps of {type(self.pipe).__name__}: it shows no progress_bar. "
                "Attach to its denoiser instead, and call set_step."
            )
        if torch.is_grad_enabled() and getattr(model, "is_gradient_checkpointing", False):
            raise cannot_recompute("the denoiser's layers after this pipeline's call")
        self.check()
        inputs = inputs_of(model, args, kwargs)
        rows_per_output = len(inputs["latents"]) / max(1, self.prompts.outputs)
        parts: tuple[Part, ...] | None = None
        if part := self._guided.take():
            parts = (part,)
        elif not family.is_guess:
            parts = family.parts(request, self.evaluation, rows_per_output)
        is_tile = self._is_segment or self._is_tile(inputs["latents"])
        self.generation.begin_evaluation(model, inputs, parts, is_tile)
        if not self.has_started:
            self.has_started = True
            self.generation.require_words(BOTH if self._is_guided() else ["positive"])
        self.evaluation += 1
        if not (self.step_hooks or self._text):
            return None
        changed = keywords_of(model, self._changed(model, inputs))
        values = list(changed.values())[: len(args)]  # those that came by position lead
        return tuple(values), dict(list(changed.items())[len(args) :])

    def _changed(self, model: Denoiser, inputs: Arguments) -> Arguments:
        now = self.generation
        if self._text:
            inputs, now.batch = self._text.apply(
                inputs, now.batch, now.geometry, now.step, now.steps
            )
        return self.step_hooks.evaluate(model, inputs) if self.step_hooks else inputs

    def _is_guided(self) -> bool:
        family, prompts = self.generation.stack.family, self.prompts
        if not (family.is_guess and prompts.tracer):
            return family.is_guided(prompts.request)
        return prompts.tracer.may_have_negative()

    def _measure(self, prepare_latents: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        drawn = prepare_latents(*args, **kwargs)
        self._whole = getattr(drawn[0] if isinstance(drawn, tuple) else drawn, "shape", ())
        return drawn

    def _is_tile(self, latents: Any) -> bool:
        """Return whether the latents are a crop of those from the pipeline's `prepare_latents`."""
        shape, whole = getattr(latents, "shape", ()), self._whole
        if len(shape) != len(whole) or len(shape) < 3:
            return False
        pairs = list(zip(shape[1:], whole[1:], strict=True))
        return all(a <= b for a, b in pairs) and any(a < b for a, b in pairs)

    def _set_step(self, step: int, steps: int) -> None:
        if not self._has_bar:  # some loops of modular pipelines show one that is not ours to see
            self.generation.step, self.generation.steps, self.is_counting = step, steps, True

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.generation.require_attention()
        self.generation.timing.extend_evaluation()
        self.evaluation = 0
        # Some pipelines leave a stochastic sampler to the global generator, which threads share.
        generator = self.prompts.request.arguments.get("generator")
        if generator is not None and not thread_locks.is_alone():
            names = [*inspect.signature(self.pipe.scheduler.step).parameters]
            if "generator" in names[len(args) :]:
                kwargs.setdefault("generator", generator)
        if self.step_hooks:
            return self.step_hooks.step(step, *args, **kwargs)
        return step(*args, **kwargs)

    def _count_steps(
        self, progress_bar: Callable[..., Any], iterable: Any = None, total: int | None = None
    ) -> Any:
        # The bar is the one place where every pipeline says what a step is, whatever its sampler
        # and however much of the schedule it skips.
        bar = progress_bar(total=total) if iterable is None else progress_bar(iterable)
        if not (steps := len(iterable) if isinstance(iterable, Sized) else total):
            return bar
        if self.has_started:
            self.generation.begin_segment()
            # A description would tell a next segment from a next stage of the whole picture.
            self._is_segment = self.generation.stack.family.is_guess
        self.generation.step, self.generation.steps = 0, steps
        self.is_counting = self._has_bar = True
        return _CountingBar(bar, self.generation)


class _CountingBar:
    """Wraps a progress bar, and advances the generation's step along with it."""

    def __init__(self, bar: Any, generation: Generation) -> None:
        self._context, self._bar, self._generation = bar, bar, generation

    def __enter__(self) -> "_CountingBar":
        self._bar = self._context.__enter__()
        return self

    def __exit__(self, *error: Any) -> Any:
        return self._context.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bar, name)

    def __iter__(self) -> Iterator[Any]:
        for step, item in enumerate(self._bar):
            self._generation.step = step
            yield item

    def update(self, n: int = 1) -> Any:
        self._generation.step = min(self._generation.step + n, self._generation.steps - 1)
        return self._bar.update(n)
