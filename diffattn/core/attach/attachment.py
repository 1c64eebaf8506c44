"""The handle that `attach` returns, and the placing of wrapped processors on a model."""

import contextlib
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from diffattn.core.generation.generation import Generation
from diffattn.core.generation.stack import Stack
from diffattn.core.intercept.hook import Route
from diffattn.core.intercept.processor import Intercepted, copies, has_sdpa_twin, intercepted
from diffattn.core.vocabulary.attention import Attention
from diffattn.core.vocabulary.layers import Layer
from diffattn.core.vocabulary.report import Report
from diffattn.errors import ModelError, SettingError
from diffattn.families.base import Branch

ALREADY_ATTACHED = (
    "already has processors attached. Detach them first, or pass them all to one attach()."
)


class Attachment:
    """Processors at work on a model. As a context manager, it detaches them on leaving."""

    def __init__(self, stack: Stack) -> None:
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

    def _wrapped(self, layer: Layer) -> Intercepted:
        if isinstance(layer.module.processor, Intercepted):
            raise SettingError(f"This model {ALREADY_ATTACHED}")
        return intercepted(layer.module.processor, _Route(self, layer))

    def _install(self, undo: contextlib.ExitStack) -> None:
        copies.refresh()
        wrapped = {layer: self._wrapped(layer) for layer in self._stack.edited_layers()}
        for layer, processor in wrapped.items():
            undo.callback(_restore, layer.module, processor)
            layer.module.processor = processor

    def _displaced(self) -> list[Layer]:
        """The layers whose processors are not ours."""
        routes = {
            layer: getattr(layer.module.processor, "route", None)
            for layer in self._stack.edited_layers()
        }
        return [
            layer
            for layer, route in routes.items()
            if getattr(route, "attachment", None) is not self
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


def _restore(module: Any, wrapped: Intercepted) -> None:
    if module.processor is wrapped:  # a replacement by the user stays
        module.processor = wrapped.stock


class _Route(Route):
    def __init__(self, attachment: Attachment, layer: Layer) -> None:
        super().__init__(layer, attachment._stack.family.main_call(layer.module))
        self.attachment, stock = attachment, layer.module.processor
        self.stands_in_for = type(stock).__name__ if has_sdpa_twin(stock, layer.module) else None

    def is_live(self) -> bool:
        return self.attachment._is_live()

    def is_active(self) -> bool:
        if not self.is_live():
            return False
        generation = self._generation()
        is_timed = self.layer in generation.sparse_layers and not self.stands_in_for
        return bool(generation.active(self.layer)) or is_timed

    def attend(self, attention: Attention) -> Tensor:
        generation = self._generation()
        if self.stands_in_for:
            generation.note(f"ran SDPA in place of {self.stands_in_for}", self.layer)
        return generation.attend(self.layer, attention, self.parallel_config())

    def _generation(self) -> Generation:
        if self.attachment._latest is None:
            raise ModelError(
                f"{self.layer.name} ran outside its denoiser. Call the whole denoiser."
            )
        return self.attachment._latest.running
