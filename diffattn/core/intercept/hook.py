"""From the layer that is now running to whoever edits its attention."""

import itertools
import threading
import weakref
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from diffattn.extend import AttentionInputs, Layer
from diffattn.families.base import Family

_numbers = itertools.count()
_hooks: "weakref.WeakValueDictionary[int, AttentionHook]" = weakref.WeakValueDictionary()


class Receiver(Protocol):
    """A generation, as far as intercepting needs it."""

    def active(self, layer: Layer) -> Sized: ...
    def may_skip(self, layer: Layer) -> bool: ...
    def is_timed(self, layer: Layer) -> bool: ...
    def note(self, text: str, layer: Layer) -> None: ...
    def attend(self, layer: Layer, attention: AttentionInputs, parallel_config: Any) -> Tensor: ...


class Owner(Protocol):
    """An attachment, likewise."""

    def detach(self) -> None: ...
    def _running(self, layer: Layer) -> Receiver | None: ...


class AttentionHook:
    def __init__(self, layer: Layer, main_call: int | None, owner: Owner) -> None:
        self.layer, self.main_call, self.owner = layer, main_call, owner
        number = next(_numbers)
        _hooks[number] = self
        # A tensor is an input of a compiled graph, so that one graph serves every layer.
        self.handle = torch.tensor(number, device="cpu")

    @staticmethod
    def of(handle: Tensor) -> "AttentionHook":
        return _hooks[int(handle)]

    def running(self) -> Receiver | None:
        """The generation that attention on this thread now belongs to, if it is the owner's."""
        return self.owner._running(self.layer)

    def receiver(self) -> Receiver | None:
        """That generation, if it wants to edit or to time this layer now."""
        found = self.running()
        return found if found and (found.active(self.layer) or found.is_timed(self.layer)) else None


@dataclass
class ProcessorCall:
    """One call of a layer's attention processor."""

    hook: AttentionHook
    attention_calls: int = 0

    def count(self) -> tuple[bool, int | None]:
        """Count one attention call. Returns whether it is ours, and its row if it has but one."""
        number, self.attention_calls = self.attention_calls, self.attention_calls + 1
        if self.hook.main_call is None:
            return True, number
        return self.hook.main_call in (number, Family.BY_SHAPE), None


class _Current(threading.local):
    def __init__(self) -> None:
        self.call: ProcessorCall | None = None


current = _Current()
