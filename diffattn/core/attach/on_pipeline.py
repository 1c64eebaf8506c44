"""Attaching to a pipeline."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from diffattn.core.attach.attachment import ALREADY_ATTACHED, Attachment
from diffattn.core.generation.generation import Generation
from diffattn.core.generation.stack import Stack
from diffattn.core.prompts.encoding import Prompts
from diffattn.core.steps.tracker import Follower
from diffattn.core.vocabulary.processor import Processor
from diffattn.errors import ModelError, SettingError
from diffattn.families import DENOISER_NAMES


def denoisers_of(pipe: Any) -> dict[str, Any]:
    found = {
        name: model for name in DENOISER_NAMES if (model := getattr(pipe, name, None)) is not None
    }
    if not found or not hasattr(pipe, "progress_bar"):
        raise ModelError(
            f"Cannot attach to a {type(pipe).__name__}. Pass a diffusers pipeline that has a unet "
            "or a transformer, or pass its denoiser."
        )
    return found


class OnPipeline(Attachment):
    """Hooks and processors are in place only during a call, so between calls the model is stock."""

    def __init__(self, pipe: Any, processors: Sequence[Processor]) -> None:
        super().__init__(Stack(denoisers_of(pipe), processors))
        stock = type(pipe)
        if getattr(stock, "_diffattn_target", lambda: None)() is pipe:
            raise SettingError(f"This pipeline {ALREADY_ATTACHED}")
        self._busy = threading.Lock()

        @functools.wraps(stock.__call__)
        def __call__(caller: Any, *args: Any, **kwargs: Any) -> Any:
            if attached._diffattn_target() is not caller:  # built from the same class meanwhile
                return stock.__call__(caller, *args, **kwargs)
            return self._generate(caller, stock.__call__, args, kwargs)

        # Python looks `__call__` up on the class, so this one object gets a class of its own.
        members = {
            "__call__": __call__,
            "__module__": stock.__module__,
            "_diffattn_target": weakref.ref(pipe),
        }
        attached: Any = type(stock.__name__, (stock,), members)
        self._undo.callback(object.__setattr__, pipe, "__class__", stock)
        object.__setattr__(pipe, "__class__", attached)

    def _is_live(self) -> bool:
        return self._busy.locked() and self._latest is not None and self._latest.is_mine()

    def _generate(self, pipe: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with contextlib.ExitStack() as undo:
            if not self._busy.acquire(blocking=False):
                raise ModelError(
                    "This pipeline is already generating. Call it from one thread at a time."
                )
            undo.callback(self._busy.release)
            bound = inspect.signature(call).bind(pipe, *args, **kwargs)
            bound.apply_defaults()
            arguments = bound.arguments
            # Built anew, since the user may have compiled or replaced the denoiser.
            self._stack = Stack(
                denoisers_of(pipe), [each.processor for each in self._stack.placements]
            )
            prompts = Prompts(pipe, self._stack.family, arguments, self._stack.rewrite)
            self._latest = Generation(self._stack, prompts)
            if getattr(pipe, "controlnet", None) is not None:
                self._latest.note("the ControlNet's own attention is not edited")
            if self._stack.steers and torch.is_inference_mode_enabled():  # it bars all gradients
                undo.enter_context(torch.inference_mode(False))
                undo.enter_context(torch.no_grad())
            self._install(undo)
            check = functools.partial(
                self._check_in_place, getattr(pipe, "_pag_attn_processors", ())
            )
            Follower(self._latest, prompts, check).install(undo)
            result = call(*bound.args, **bound.kwargs)
        self._latest.warn_of_idle_processors()
        return result
