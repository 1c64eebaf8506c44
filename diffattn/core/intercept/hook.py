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

from diffattn.compat import node_in_backward
from diffattn.errors import ModelError
from diffattn.extend import AttentionInputs, Layer
from diffattn.families.base import Family

_numbers = itertools.count()
_hooks: "weakref.WeakValueDictionary[int, AttentionHook]" = weakref.WeakValueDictionary()


class Receiver:
    """Receives intercepted attention calls, to edit them or to infer a model's token layout."""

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


def cannot_recompute(name: str) -> ModelError:
    return ModelError(
        f"Checkpointing repeats {name}, and diffattn cannot tell for which forward pass. Attach to "
        "the bare denoiser, and checkpoint its blocks, as enable_gradient_checkpointing() does."
    )


class GenerationSlot(threading.local):
    """Holds the generation that one attachment is running on this thread."""

    generation: Receiver | None = None

    @contextlib.contextmanager
    def running(self, generation: Receiver) -> Iterator[None]:
        """Send this thread's attention to the generation until the context ends."""
        before, self.generation = self.generation, generation
        try:
            yield
        finally:
            self.generation = before


class _Route(threading.local):
    """Tells a hook, separately for each thread, its layer and where to send attention calls."""

    def __init__(self, layer: Layer, slot: GenerationSlot | None) -> None:
        self.layer, self.slot = layer, slot


class AttentionHook:
    """Sends one layer's intercepted attention calls to the generation of the calling thread.

    With an `owner`, the hook stays installed between pipeline calls and belongs to that attachment.
    Without one, it is temporary, and concurrent pipeline calls share it.
    """

    def __init__(self, layer: Layer, main_call: int | None, owner: Any = None) -> None:
        self.main_call, self.owner, self.users = main_call, owner, 0
        self.route = _Route(layer, owner and owner.slot)
        number = next(_numbers)
        _hooks[number] = self
        # A tensor is an input of a compiled graph, so that one graph serves every layer.
        self.handle = torch.tensor(number, device="cpu")

    @property
    def layer(self) -> Layer:
        return self.route.layer

    @staticmethod
    def of(handle: Tensor) -> "AttentionHook | None":
        """Return the hook that has this handle, or None if another thread has taken it off."""
        return _hooks.get(int(handle))

    def generation(self) -> Receiver | None:
        """Return the generation that attention on this thread now belongs to, if any."""
        if (slot := self.route.slot) is None:
            return None
        if (node := node_in_backward()) is not None:  # checkpointing repeats an earlier call
            if id(slot) not in node.metadata:
                raise cannot_recompute(self.layer.name)
            return node.metadata[id(slot)]
        if slot.generation is None:
            raise ModelError(f"{self.layer.name} ran outside {self.owner.scope}")
        return slot.generation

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
        """Count one attention call, and return (whether to edit it, its batch row or None).

        The row is given only where the model makes a separate call for each row of the batch.
        """
        number, self.attention_calls = self.attention_calls, self.attention_calls + 1
        if self.hook.main_call is None:
            return True, number
        return self.hook.main_call in (number, Family.BY_SHAPE), None


class _Current(threading.local):
    def __init__(self) -> None:
        self.call: ProcessorCall | None = None


current = _Current()
