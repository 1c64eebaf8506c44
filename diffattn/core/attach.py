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
from diffattn.core.generation.checkpointing import RecordedPass
from diffattn.core.generation.generation import Generation
from diffattn.core.generation.own_loop import OwnLoop
from diffattn.core.generation.stack import BOTH, Stack
from diffattn.core.intercept.hook import AttentionHook, GenerationSlot, cannot_recompute
from diffattn.core.intercept.processor import Intercepted, copies, intercepted, routed, stock_copy
from diffattn.core.steps import thread_locks
from diffattn.core.steps.modular import modular_arguments, modular_keywords
from diffattn.core.steps.tracker import StepTracker
from diffattn.errors import ModelError, PromptError, SettingError
from diffattn.extend import Layer, Processor, Report
from diffattn.families import denoisers_of
from diffattn.families.base import Branch
from diffattn.hooks import (
    INSTALLING,
    after_forward,
    as_instance_of,
    before_forward,
    inputs_of,
    override,
)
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
    return PipelineAttachment(target, processors, chunks, install=True)


def attn_processors(target: Any, *processors: Processor, chunks: bool = True) -> "AttnProcessors":
    """Return the processors as a dict for the denoiser's `set_attn_processor`.

    Given a pipeline, they do what `attach` does, in the layers whose entries are set. Given a bare
    denoiser, they are for a loop of your own.
    """
    if isinstance(target, torch.nn.Module):
        return AttnProcessors(DenoiserAttachment(cast(Denoiser, target), processors, install=False))
    if len(denoisers_of(target)) > 1:
        raise ModelError("One dict cannot serve this pipeline's several denoisers. Use attach().")
    return AttnProcessors(PipelineAttachment(target, processors, chunks, install=False))


def detach(target: Any) -> None:
    """Take all processors off a pipeline or a denoiser. One that has none is left as it is."""
    if (call := _HookedCall.of(target)) and call.attached:
        call.attached.detach()
    for attachment in _owners(target):
        attachment.detach()


def _owners(target: Any) -> set["Attachment"]:
    """Return the attachments that have wrapped a layer of this denoiser or pipeline."""
    models = [target] if isinstance(target, torch.nn.Module) else denoisers_of(target).values()
    hooks = (_hook_of(module) for model in models for module in model.modules())
    return {hook.owner for hook in hooks if hook and hook.owner}


def _hook_of(module: Any) -> AttentionHook | None:
    return getattr(getattr(module, "processor", None), "diffattn_hook", None)


def _already_attached(noun: str, name: str) -> SettingError:
    return SettingError(
        f"This {noun} already has processors attached. Call diffattn.detach({name}) first, or "
        "pass them all to one attach()."
    )


class Attachment:
    """Controls the processors that `attach` put on. As a context, it detaches them on leaving."""

    scope: str  # completes the error "This layer ran outside ..."

    def __init__(self, stack: Stack, install: bool) -> None:
        compat.warn_of_newer_diffusers()
        self._stack, self._is_installed = stack, install  # if not, the user sets its entries
        self._undo = contextlib.ExitStack()
        self.slot = GenerationSlot()
        self._latest: Generation | None = None  # kept after it has run, for the report

    def detach(self) -> None:
        """Leave the model as it was. Detaching twice does no harm."""
        for layer in self._owned_layers():  # a replacement by the user stays
            layer.module.processor = layer.module.processor.diffattn_stock
        self._undo.close()

    def __del__(self) -> None:
        """Remove the hooks once no model or dict holds this attachment's wrapped processors."""
        if hasattr(self, "_undo"):
            self._undo.close()

    def report(self) -> Report:
        """Return what each processor did in the latest generation."""
        return self._latest.report() if self._latest else Report(())

    def set_step(self, step: int, steps: int, branches: Sequence[Branch] = ("positive",)) -> None:
        """In a loop of your own, set the step and guidance branches of the next forward passes.

        `branches` names the equal parts of their batch, such as ("negative", "positive").
        Processors keep their state only while one sample goes from one step to the next.
        """
        raise SettingError("A pipeline counts its own steps. set_step is for a bare denoiser.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def _entries(self) -> dict[Layer, Intercepted]:
        """Return a wrapped attention processor of this attachment's own for each chosen layer."""
        layers, main_call = self._stack.edited_layers(), self._stack.family.main_call
        if any(_hook_of(layer.module) for layer in layers):
            raise _already_attached("model", "model")
        with INSTALLING:
            copies.refresh()
            hooks = [AttentionHook(layer, main_call(layer.module), self) for layer in layers]
            return {x.layer: intercepted(x.layer.module.processor, x) for x in hooks}

    def _owned_layers(self) -> list[Layer]:
        """Return the layers that now hold this attachment's wrapped attention processors."""
        return [
            x for x in self._stack.layers if (hook := _hook_of(x.module)) and hook.owner is self
        ]

    def _check_in_place(self, pag_processors: Sequence[Any] = ()) -> None:
        """Raise if a wrapped processor was replaced, unless by one of the pipeline's PAG ones."""
        for layer in self._stack.edited_layers():
            if (hook := _hook_of(layer.module)) and hook.route.slot is self.slot:
                continue
            if self._latest and layer.module.processor in pag_processors:
                self._latest.skip_layer(layer)
                continue
            raise ModelError(
                f"The attention processor of {layer.name} was replaced by a "
                f"{type(layer.module.processor).__name__} after attaching. Attach after that "
                "change, or leave the layer out with `layers=`."
            )


class _HookedCall:
    """Routes a pipeline's calls to the attachment made by `attach` or `attn_processors`."""

    def __init__(self, pipe: Pipeline) -> None:
        self.pipe, self.stock, self.users = pipe, type(pipe), 0
        self.attached: PipelineAttachment | None = None
        stock = self.stock

        @functools.wraps(stock.__call__)
        def __call__(caller: Pipeline, *args: Any, **kwargs: Any) -> Any:
            # Another caller was built from the same class meanwhile.
            if caller is pipe and (attachment := self.attached or self._owner()):
                return attachment._generate(stock.__call__, args, kwargs)
            return stock.__call__(caller, *args, **kwargs)

        def __reduce_ex__(copied: Pipeline, protocol: int) -> Any:
            return stock_copy(as_instance_of(stock, copied))

        override(pipe, __call__=__call__, __reduce_ex__=__reduce_ex__, _diffattn_call=self)

    @staticmethod
    def of(pipe: Pipeline) -> "_HookedCall | None":
        found = getattr(type(pipe), "_diffattn_call", None)
        return found if found and found.pipe is pipe else None

    def _owner(self) -> "PipelineAttachment | None":
        owners = (x for x in _owners(self.pipe) if isinstance(x, PipelineAttachment))
        return next((each for each in owners if each._pipe is self.pipe), None)

    def release(self) -> None:
        with INSTALLING:
            self.users -= 1
            if not self.users:
                object.__setattr__(self.pipe, "__class__", self.stock)


class PipelineAttachment(Attachment):
    """Keeps processors on a pipeline, and gives them fresh state for each call of it."""

    scope = (
        "a call of the pipeline that attn_processors was given. Call that pipeline, or set the old "
        "processors back. To share a denoiser, use attach() on each pipeline."
    )

    def __init__(
        self, pipe: Pipeline, processors: Sequence[Processor], chunks: bool, install: bool
    ) -> None:
        super().__init__(Stack(denoisers_of(pipe), processors), install)
        self._pipe, self._chunks, self._busy = pipe, chunks, threading.Lock()
        with INSTALLING:
            call = _HookedCall.of(pipe) or _HookedCall(pipe)
            if call.attached:
                raise _already_attached("pipeline", "pipe")
            call.users += 1
            self._undo.callback(call.release)
            if install:
                call.attached = self
                self._undo.callback(setattr, call, "attached", None)

    def _place(self) -> Stack:
        """Match processors to layers again, as the denoiser may have been compiled or replaced."""
        processors = [each.processor for each in self._stack.placements]
        self._stack = stack = Stack(denoisers_of(self._pipe), processors)
        for layer in stack.layers:
            hook = _hook_of(layer.module)
            if not self._is_installed and not (hook and hook.owner):
                for each in stack.placements:
                    each.heads.pop(layer, None)
            is_taken = hook and hook.route.slot not in (None, self.slot)
            if is_taken and (layer in stack.edited_layers() or not self._is_installed):
                raise _already_attached("model", "model")
        return stack

    def _read_prompts(self, arguments: dict[str, Any], undo: contextlib.ExitStack) -> Prompts:
        pipe, stack = self._pipe, self._stack
        has_embeddings = any(x is not None for k, x in arguments.items() if "prompt_embeds" in k)
        chunking = Chunking(pipe, stack.family, self._chunks and not has_embeddings)
        prompts = Prompts(
            pipe, stack.family, arguments, lambda x: stack.rewrite(x).mapped(chunking.read)
        )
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
            undo.enter_context(thread_locks.beside_others(pipe))
            stack = self._place()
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
            undo.enter_context(self.slot.running(self._latest))
            undo.enter_context(routed(stack.edited_layers(), stack.family.main_call, self.slot))
            check = functools.partial(_weak(self._check_in_place), compat.pag_processors(pipe))
            StepTracker(self._latest, prompts, self.slot, check).install(undo)
            result = call(*bound.args, **bound.kwargs)
        self._latest.warn_of_idle_processors()
        return result


class DenoiserAttachment(Attachment):
    """Edits a bare denoiser, for people who run their own sampling loop."""

    scope = "its denoiser. Call the whole denoiser."

    def __init__(self, model: Denoiser, processors: Sequence[Processor], install: bool) -> None:
        super().__init__(Stack({"model": model}, processors), install)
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
        self._loop = OwnLoop()
        for layer, entry in self._entries().items() if install else ():
            layer.module.processor = entry
        self._undo.enter_context(before_forward(model, _weak(self._begin), all_threads=True))
        self._undo.enter_context(after_forward(model, _weak(self._end), all_threads=True))

    def set_step(self, step: int, steps: int, branches: Sequence[Branch] = ("positive",)) -> None:
        if not 0 <= step < steps or not branches or not set(branches) <= set(BOTH):
            raise SettingError(
                "set_step needs 0 <= step < steps, and branches out of 'positive' and 'negative'; "
                f"got {step}, {steps} and {branches!r}."
            )
        self._loop.position = (step, steps, tuple(branches))

    def _begin(self, model: Denoiser, args: Any, kwargs: Any) -> None:
        """Set up the generation for the denoiser's forward pass that is about to run."""
        self.slot.generation = None
        if model is not self._stack.denoisers["model"]:  # a shallow copy has the hook
            return
        if self._is_installed:
            self._check_in_place()
        elif not self._owned_layers():
            return
        if compat.node_in_backward() is not None:
            raise cannot_recompute("the whole denoiser")
        position = self._loop.position
        for each in () if position else self._stack.placements:
            if each.processor.needs_steps() or "positive" not in each.branches:
                raise SettingError(
                    f"{each.name} depends on the step or branch, which a bare denoiser does not "
                    "know. Call set_step(step, steps, branches) before each evaluation. A sparse "
                    "method's dense first steps count too, unless warmup_steps=0.",
                    field=each.name,
                )
        inputs = inputs_of(model, args, kwargs)
        self._latest = generation = self._loop.generation(self._stack, inputs)
        generation.begin_evaluation(model, inputs, position[2] if position else ("positive",))
        self.slot.generation = RecordedPass(generation) if torch.is_grad_enabled() else generation

    def _end(self, args: Any, kwargs: Any, output: Any) -> None:
        ended, self.slot.generation = self.slot.generation, None
        if isinstance(ended, RecordedPass):
            owned_now, owned = _weak(self._owned_layers), self._owned_layers()

            def require_attached(*_: Any) -> None:
                if owned_now() != owned:
                    raise ModelError(
                        "The processors were taken off before the backward pass, so checkpointing "
                        "would repeat the layers without them. Call backward() while attached."
                    )

            ended.end(output, id(self.slot), require_attached)


def _weak(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method without keeping its object alive. Once that is gone, calls return None."""
    reference = weakref.WeakMethod(method)
    return lambda *args: alive(*args) if (alive := reference()) else None


class AttnProcessors(dict[str, Any]):
    """A dict of attention processors to pass to the denoiser's `set_attn_processor`.

    It also carries the Attachment's `set_step` and `report` methods.
    """

    def __init__(self, attachment: Attachment) -> None:
        (model,) = attachment._stack.denoisers.values()
        for path, module in uncompiled(model).named_modules():
            if hasattr(module, "processor"):
                self[f"{path}.processor"] = module.processor
        self.update({f"{x.path}.processor": entry for x, entry in attachment._entries().items()})
        self.set_step, self.report = attachment.set_step, attachment.report
