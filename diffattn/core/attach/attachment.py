"""The handle that `attach` returns, and the placing of wrapped processors on a model."""

import contextlib
from collections.abc import Sequence
from typing import Any, Self

from diffattn import compat
from diffattn.core.generation.generation import Generation
from diffattn.core.generation.stack import Stack
from diffattn.core.intercept.hook import AttentionHook, Owner
from diffattn.core.intercept.processor import Intercepted, copies, intercepted
from diffattn.errors import ModelError, SettingError
from diffattn.extend import Layer, Report
from diffattn.families.base import Branch


def already_attached(noun: str, name: str) -> SettingError:
    return SettingError(
        f"This {noun} already has processors attached. Call diffattn.detach({name}) first, or "
        "pass them all to one attach()."
    )


class Attachment:
    """Processors at work on a model. As a context manager, it detaches them on leaving."""

    def __init__(self, stack: Stack) -> None:
        compat.warn_of_newer_diffusers()
        self._stack = stack
        self._undo = contextlib.ExitStack()
        self._latest: Generation | None = None

    def detach(self) -> None:
        """Leave the model as it was. Detaching twice does no harm."""
        self._undo.close()

    def report(self) -> Report:
        """What each processor did in the latest generation."""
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

    def _is_live(self) -> bool:
        """Whether attention that runs now, on this thread, is ours to edit."""
        raise NotImplementedError

    def _running(self, layer: Layer) -> Generation | None:
        if not self._is_live():
            return None
        if self._latest is None:
            raise ModelError(f"{layer.name} ran outside its denoiser. Call the whole denoiser.")
        return self._latest.running

    def _wrapped(self, layer: Layer) -> Intercepted:
        if isinstance(layer.module.processor, Intercepted):
            raise already_attached("model", "model")
        hook = AttentionHook(layer, self._stack.family.main_call(layer.module), self)
        return intercepted(layer.module.processor, hook)

    def _install(self, undo: contextlib.ExitStack) -> None:
        copies.refresh()
        wrapped = {layer: self._wrapped(layer) for layer in self._stack.edited_layers()}
        for layer, processor in wrapped.items():
            undo.callback(restore, layer.module, processor)
            layer.module.processor = processor

    def _displaced(self) -> list[Layer]:
        """The layers whose processors are not ours."""
        return [
            layer for layer in self._stack.edited_layers() if owner_of(layer.module) is not self
        ]

    def _check_in_place(self, borrowers: Sequence[Any] = ()) -> None:
        """`borrowers` are the pipeline's own processors, which may hold layers during a call."""
        for layer in self._displaced():
            if self._latest and layer.module.processor in borrowers:
                self._latest.give_up(layer)
                continue
            raise ModelError(
                f"The attention processor of {layer.name} was replaced by a "
                f"{type(layer.module.processor).__name__} after attaching. Attach after that "
                "change, or leave the layer out with `layers=`."
            )


def owner_of(module: Any) -> Owner | None:
    """The attachment that holds this module's attention processor, if any."""
    hook = getattr(getattr(module, "processor", None), "diffattn_hook", None)
    return hook.owner if hook else None


def restore(module: Any, wrapped: Intercepted) -> None:
    if module.processor is wrapped:  # a replacement by the user stays
        module.processor = wrapped.diffattn_stock
