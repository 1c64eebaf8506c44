"""Putting processors on a pipeline or a bare denoiser, and taking them off."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch

from diffattn import compat
from diffattn.compat import uncompiled
from diffattn.core.generation.generation import Generation
from diffattn.core.generation.stack import BOTH, Stack
from diffattn.core.intercept.hook import AttentionHook, GenerationSlot
from diffattn.core.intercept.processor import Intercepted, copies, intercepted, stock_copy
from diffattn.core.steps.modular import modular_arguments, modular_keywords
from diffattn.core.steps.tracker import StepTracker
from diffattn.errors import ModelError, PromptError, SettingError
from diffattn.extend import Layer, Processor, Report
from diffattn.families import denoisers_of
from diffattn.families.base import Branch
from diffattn.hooks import as_instance_of, before_forward, inputs_of, override
from diffattn.prompts.chunking import Chunking
from diffattn.prompts.encoding import Prompts
from diffattn.protocols import Denoiser, Pipeline


def attach(target: Any, *processors: Processor, chunks: bool = True) -> "Attachment":
    """Apply processors to a diffusers pipeline, or to a bare denoiser, until they are detached.

    A bare denoiser has no prompt, so there words are given as token positions. With `chunks`, CLIP
    reads a long prompt in chunks, and BREAK starts a new one; without, the rest is cut off.
    """
    if isinstance(target, torch.nn.Module):
        return DenoiserAttachment(cast(Denoiser, target), processors, install=True)
    return PipelineAttachment(target, processors, chunks)


def attn_processors(model: torch.nn.Module, *processors: Processor) -> "AttnProcessors":
    """Return the processors as a dict for `model.set_attn_processor`, for a loop of your own."""
    if not isinstance(model, torch.nn.Module):
        raise ModelError(
            "attn_processors takes a denoiser, such as pipe.unet. For a pipeline, use attach()."
        )
    return AttnProcessors(DenoiserAttachment(cast(Denoiser, model), processors, install=False))


def detach(target: Any) -> None:
    """Take all processors off a pipeline or a denoiser. One that has none is left as it is."""
    if on_pipeline := PipelineAttachment.of(target):
        on_pipeline.detach()
    models = [target] if isinstance(target, torch.nn.Module) else denoisers_of(target).values()
    for module in (each for model in models for each in model.modules()):
        if attachment := _attachment_of(module):
            _restore(module, cast(Any, module).processor)
            attachment.detach()


def _already_attached(noun: str, name: str) -> SettingError:
    return SettingError(
        f"This {noun} already has processors attached. Call diffattn.detach({name}) first, or "
        "pass them all to one attach()."
    )


class Attachment:
    """Controls the processors that `attach` put on. As a context, it detaches them on leaving."""

    def __init__(self, stack: Stack) -> None:
        compat.warn_of_newer_diffusers()
        self._stack = stack
        self._undo = contextlib.ExitStack()
        self._slot = GenerationSlot(self)
        self._latest: Generation | None = None  # kept after it has run, for the report

    def detach(self) -> None:
        """Leave the model as it was. Detaching twice does no harm."""
        self._undo.close()

    def report(self) -> Report:
        """Return what each processor did in the latest generation."""
        return self._latest.report() if self._latest else Report(())

    def set_step(self, step: int, steps: int, branches: Sequence[Branch] = ("positive",)) -> None:
        """In a loop of your own, say where the next evaluations of the denoiser belong.

        `branches` names the equal parts of their batch, such as ("negative", "positive").
        Going back to an earlier step, or changing `steps`, starts a new generation.
        """
        raise SettingError("A pipeline counts its own steps. set_step is for a bare denoiser.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def _wrapped(self, layer: Layer) -> Intercepted:
        if isinstance(layer.module.processor, Intercepted):
            raise _already_attached("model", "model")
        hook = AttentionHook(layer, self._stack.family.main_call(layer.module), self._slot)
        return intercepted(layer.module.processor, hook)

    def _install(self, undo: contextlib.ExitStack) -> None:
        copies.refresh()
        wrapped = {layer: self._wrapped(layer) for layer in self._stack.edited_layers()}
        for layer, processor in wrapped.items():
            undo.callback(_restore, layer.module, processor)
            layer.module.processor = processor

    def _unwrapped_layers(self) -> list[Layer]:
        """Return the chosen layers whose processors this attachment has not wrapped."""
        return [
            layer
            for layer in self._stack.edited_layers()
            if _attachment_of(layer.module) is not self
        ]

    def _check_in_place(self, pag_processors: Sequence[Any] = ()) -> None:
        """Raise if a wrapped processor was replaced, unless by one of the pipeline's PAG ones."""
        for layer in self._unwrapped_layers():
            if self._latest and layer.module.processor in pag_processors:
                self._latest.skip_layer(layer)
                continue
            raise ModelError(
                f"The attention processor of {layer.name} was replaced by a "
                f"{type(layer.module.processor).__name__} after attaching. Attach after that "
                "change, or leave the layer out with `layers=`."
            )


def _attachment_of(module: Any) -> Attachment | None:
    """Return the attachment that has wrapped this module's attention processor, if any."""
    hook = getattr(getattr(module, "processor", None), "diffattn_hook", None)
    return hook.slot.attachment if hook else None


def _restore(module: Any, wrapped: Intercepted) -> None:
    if module.processor is wrapped:  # a replacement by the user stays
        module.processor = wrapped.diffattn_stock


class PipelineAttachment(Attachment):
    """Runs each call of a pipeline as one generation, and leaves the model stock between calls."""

    def __init__(self, pipe: Pipeline, processors: Sequence[Processor], chunks: bool) -> None:
        super().__init__(Stack(denoisers_of(pipe), processors))
        if PipelineAttachment.of(pipe):
            raise _already_attached("pipeline", "pipe")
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
    def of(pipe: Pipeline) -> "PipelineAttachment | None":
        """Return the pipeline's attachment, or None if it has none."""
        found = getattr(type(pipe), "_diffattn_attachment", None)
        return found if found and found._pipe is pipe else None

    def _read_prompts(self, arguments: dict[str, Any], undo: contextlib.ExitStack) -> Prompts:
        pipe, stack = self._pipe, self._stack
        has_embeddings = any(x is not None for k, x in arguments.items() if "prompt_embeds" in k)
        chunking = Chunking(pipe, stack.family, self._chunks and not has_embeddings)
        prompts = Prompts(pipe, stack.family, arguments, lambda x: chunking.read(stack.rewrite(x)))
        chunking.install(undo, functools.partial(prompts.chunk_count, chunking.streams))
        return prompts

    def _generate(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Install all hooks, run the pipeline's stock call, and take the hooks off again."""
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
            prompts = self._read_prompts(arguments, undo)
            if is_modular:
                given["kwargs"] = modular_keywords(pipe, given, arguments)
            self._latest = Generation(self._stack, prompts)
            if getattr(pipe, "controlnet", None) is not None:
                self._latest.note("the ControlNet's own attention is not edited")
            # Step hooks may need gradients, which inference mode forbids.
            if self._stack.has_step_hooks and torch.is_inference_mode_enabled():
                undo.enter_context(torch.inference_mode(False))
                undo.enter_context(torch.no_grad())
            undo.enter_context(self._slot.running(self._latest))
            self._install(undo)
            check = functools.partial(self._check_in_place, compat.pag_processors(pipe))
            StepTracker(self._latest, prompts, self._slot, check).install(undo)
            result = call(*bound.args, **bound.kwargs)
        self._latest.warn_of_idle_processors()
        return result


class DenoiserAttachment(Attachment):
    """Edits a bare denoiser, for people who run their own sampling loop."""

    def __init__(self, model: Denoiser, processors: Sequence[Processor], install: bool) -> None:
        super().__init__(Stack({"model": model}, processors))
        for each in self._stack.placements:
            if each.has_step_hooks:
                raise SettingError(
                    f"{each.name} works with the text encoder or the scheduler, which a bare "
                    "denoiser does not have. Attach to the pipeline.",
                    field=each.name,
                )
            if each.rewrites or any(
                isinstance(word, str) for word in each.processor.required_words()
            ):
                raise PromptError(
                    f"{each.name} needs the prompt's text, which a bare denoiser never sees. "
                    "Attach to the pipeline, or name words by their token positions.",
                    field=each.name,
                )
        self._branches: tuple[Branch, ...] | None = None
        self._slot.is_required = True
        self._undo.callback(self._empty_slot)
        if install:
            self._install(self._undo)
        self._is_installed = install

        # The hook lives only as long as something, a wrapped processor included, refers to us.
        evaluate = weakref.WeakMethod(self._evaluate)

        def hook(*inputs: Any) -> None:
            if method := evaluate():
                method(*inputs)

        hooks = contextlib.ExitStack()
        hooks.enter_context(before_forward(model, hook))
        self._undo.callback(weakref.finalize(self, hooks.close))

    def set_step(self, step: int, steps: int, branches: Sequence[Branch] = ("positive",)) -> None:
        if not 0 <= step < steps or not branches or not set(branches) <= set(BOTH):
            raise SettingError(
                "set_step needs 0 <= step < steps, and branches out of 'positive' and 'negative'; "
                f"got {step}, {steps} and {branches!r}."
            )
        latest = self._latest if self._branches else None
        if latest is None or step < latest.step or steps != latest.steps:
            latest = self._begin_generation()
        latest.step, latest.steps, self._branches = step, steps, tuple(branches)

    def _begin_generation(self) -> Generation:
        self._latest = Generation(self._stack)
        if self._slot.is_required:  # it is not, once detached
            self._slot.generation = self._latest
        return self._latest

    def _empty_slot(self) -> None:
        self._slot.generation, self._slot.is_required = None, False

    def _evaluate(self, model: Denoiser, args: Any, kwargs: Any) -> None:
        """Tell the generation of the forward pass that is about to run."""
        is_unused = (
            not self._is_installed and self._unwrapped_layers() == self._stack.edited_layers()
        )
        if is_unused or model is not self._stack.denoisers["model"]:  # a shallow copy has the hook
            return
        self._check_in_place()
        if self._branches is None or self._latest is None:  # each evaluation stands alone
            for each in self._stack.placements:
                if each.processor.during != (0, 1) or "positive" not in each.branches:
                    raise SettingError(
                        f"{each.name} depends on the step or branch, which a bare denoiser does "
                        "not know. Call set_step(step, steps, branches) before each evaluation.",
                        field=each.name,
                    )
            self._latest = self._begin_generation()
        inputs = inputs_of(model, args, kwargs)
        self._latest.begin_evaluation(model, inputs, self._branches or ("positive",))


class AttnProcessors(dict[str, Any]):
    """Holds a dict for `set_attn_processor`, and also has `set_step` and `report`."""

    def __init__(self, attachment: DenoiserAttachment) -> None:
        stack = attachment._stack
        for path, module in uncompiled(stack.denoisers["model"]).named_modules():
            if hasattr(module, "processor"):
                self[f"{path}.processor"] = module.processor
        for layer in stack.edited_layers():
            self[f"{layer.path}.processor"] = attachment._wrapped(layer)
        self.set_step, self.report = attachment.set_step, attachment.report
