"""Attaching to a pipeline."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from diffattn import compat
from diffattn.core.attach.attachment import Attachment, already_attached
from diffattn.core.generation.generation import Generation
from diffattn.core.generation.stack import Stack
from diffattn.core.intercept.processor import stock_copy
from diffattn.core.steps.modular import modular_arguments, modular_keywords
from diffattn.core.steps.tracker import StepTracker
from diffattn.errors import ModelError
from diffattn.extend import Processor
from diffattn.families import denoisers_of
from diffattn.hooks import as_instance_of, override
from diffattn.prompts.chunking import Chunking
from diffattn.prompts.encoding import Prompts
from diffattn.protocols import Pipeline


class OnPipeline(Attachment):
    """Hooks and processors are in place only during a call, so between calls the model is stock."""

    def __init__(self, pipe: Pipeline, processors: Sequence[Processor], chunks: bool) -> None:
        super().__init__(Stack(denoisers_of(pipe), processors))
        if OnPipeline.of(pipe):
            raise already_attached("pipeline", "pipe")
        self._chunks = chunks
        self._pipe, self._busy, stock = pipe, threading.Lock(), type(pipe)

        @functools.wraps(stock.__call__)
        def __call__(caller: Pipeline, *args: Any, **kwargs: Any) -> Any:
            if caller is not pipe:  # built from the same class meanwhile
                return stock.__call__(caller, *args, **kwargs)
            return self._generate(stock.__call__, args, kwargs)

        def __reduce_ex__(copied: Pipeline, protocol: int) -> Any:
            return stock_copy(as_instance_of(stock, copied))

        self._undo.callback(object.__setattr__, pipe, "__class__", stock)
        override(pipe, __call__=__call__, __reduce_ex__=__reduce_ex__, _diffattn_attachment=self)

    @staticmethod
    def of(pipe: Pipeline) -> "OnPipeline | None":
        found = getattr(type(pipe), "_diffattn_attachment", None)
        return found if found and found._pipe is pipe else None

    def _read(self, arguments: dict[str, Any], undo: contextlib.ExitStack) -> Prompts:
        pipe, stack = self._pipe, self._stack
        has_embeddings = any(x is not None for k, x in arguments.items() if "prompt_embeds" in k)
        chunking = Chunking(pipe, stack.family, self._chunks and not has_embeddings)
        prompts = Prompts(pipe, stack.family, arguments, lambda x: chunking.read(stack.rewrite(x)))
        chunking.install(undo, functools.partial(prompts.chunk_count, chunking.streams))
        return prompts

    def _is_live(self) -> bool:
        return self._busy.locked() and self._latest is not None and self._latest.is_mine()

    def _generate(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        pipe = self._pipe
        with contextlib.ExitStack() as undo:
            if not self._busy.acquire(blocking=False):
                raise ModelError(
                    "This pipeline is already generating. Call it from one thread at a time."
                )
            undo.callback(self._busy.release)
            bound = inspect.signature(call).bind(pipe, *args, **kwargs)
            bound.apply_defaults()
            given, is_modular = bound.arguments, compat.is_modular(pipe)
            arguments = modular_arguments(pipe, given) if is_modular else given
            # Built anew, since the user may have compiled or replaced the denoiser.
            self._stack = Stack(
                denoisers_of(pipe), [each.processor for each in self._stack.placements]
            )
            prompts = self._read(arguments, undo)
            if is_modular:
                given["kwargs"] = modular_keywords(pipe, given, arguments)
            self._latest = Generation(self._stack, prompts)
            if getattr(pipe, "controlnet", None) is not None:
                self._latest.note("the ControlNet's own attention is not edited")
            if (
                self._stack.has_step_hooks and torch.is_inference_mode_enabled()
            ):  # it bars all gradients
                undo.enter_context(torch.inference_mode(False))
                undo.enter_context(torch.no_grad())
            self._install(undo)
            check = functools.partial(self._check_in_place, compat.pag_processors(pipe))
            StepTracker(self._latest, prompts, check).install(undo)
            result = call(*bound.args, **bound.kwargs)
        self._latest.warn_of_idle_processors()
        return result
