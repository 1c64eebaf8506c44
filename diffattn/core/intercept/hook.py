"""The link from a layer's wrapped attention processor to the generation that is running."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffattn.errors import ModelError
from diffattn.extend import AttentionInputs, Layer
from diffattn.families.base import Family

_numbers = itertools.count()
_hooks: "weakref.WeakValueDictionary[int, AttentionHook]" = weakref.WeakValueDictionary()


class Receiver:
    """Takes the attention calls that hooks intercept. A `Generation` is one, and so is a probe."""

    def attend(self, layer: Layer, attention: AttentionInputs, parallel_config: Any) -> Tensor:
        """Return the result of one attention call: (batch, heads, queries, dim)."""
        raise NotImplementedError

    def edits_now(self, layer: Layer) -> bool:
        """Return whether the layer's attention may be edited in this forward pass."""
        return True

    def is_timed(self, layer: Layer) -> bool:
        """Return whether the layer's calls are to be timed, even those that are not edited."""
        return False

    def may_skip(self, layer: Layer) -> bool:
        """Return whether the layer may run without making an attention call."""
        return True

    def note(self, text: str, layer: Layer) -> None:
        """Add a note about the layer to the report, if there is a report."""


@dataclass(eq=False)
class GenerationSlot:
    """Holds the generation that is running. This is the one place where hooks look for it."""

    attachment: Any = None  # kept alive by its hooks, and found through them by `detach`
    generation: Receiver | None = None
    thread: int | None = None  # the one thread whose attention is edited; None for any
    is_required: bool = False  # whether attention without a generation is an error

    def is_this_thread(self) -> bool:
        """Return False on other threads, which may run another pipeline on the same denoiser."""
        return self.thread in (None, threading.get_ident())

    @contextlib.contextmanager
    def running(self, generation: Receiver) -> Iterator[None]:
        """Send this thread's attention to the generation until the context ends."""
        before, self.thread = self.generation, threading.get_ident()
        self.generation = generation
        try:
            yield
        finally:
            self.generation = before


class AttentionHook:
    """Connects one layer's wrapped attention processor to the running generation."""

    def __init__(self, layer: Layer, main_call: int | None, slot: GenerationSlot) -> None:
        self.layer, self.main_call, self.slot = layer, main_call, slot
        number = next(_numbers)
        _hooks[number] = self
        # A tensor is an input of a compiled graph, so that one graph serves every layer.
        self.handle = torch.tensor(number, device="cpu")

    @staticmethod
    def of(handle: Tensor) -> "AttentionHook":
        """Return the hook that has this handle."""
        return _hooks[int(handle)]

    def generation(self) -> Receiver | None:
        """Return the generation that attention on this thread now belongs to, if any."""
        if (found := self.slot.generation) is None and self.slot.is_required:
            raise ModelError(
                f"{self.layer.name} ran outside its denoiser. Call the whole denoiser."
            )
        return found if self.slot.is_this_thread() else None

    def receiver(self) -> Receiver | None:
        """Return the running generation if it edits or times this layer now, and else None."""
        found, layer = self.generation(), self.layer
        return found if found and (found.edits_now(layer) or found.is_timed(layer)) else None


@dataclass
class ProcessorCall:
    """Counts the attention calls within one call of a layer's attention processor."""

    hook: AttentionHook
    attention_calls: int = 0

    def count(self) -> tuple[bool, int | None]:
        """Count one attention call. Return whether to edit it, and its row if it has only one."""
        number, self.attention_calls = self.attention_calls, self.attention_calls + 1
        if self.hook.main_call is None:
            return True, number
        return self.hook.main_call in (number, Family.BY_SHAPE), None


class _Current(threading.local):
    def __init__(self) -> None:
        self.call: ProcessorCall | None = None


current = _Current()
