"""Where the attention of the layer that is now running goes."""

import itertools
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffattn.core.vocabulary.attention import Attention
from diffattn.core.vocabulary.layers import Layer

_numbers = itertools.count()
_routes: "weakref.WeakValueDictionary[int, Route]" = weakref.WeakValueDictionary()


class Route:
    """From one layer to whoever edits its attention."""

    def __init__(self, layer: Layer, main_call: int | None) -> None:
        self.layer, self.main_call = layer, main_call
        number = next(_numbers)
        _routes[number] = self
        # A tensor is an input of a compiled graph, so that one graph serves every layer.
        self.handle = torch.tensor(number, device="cpu")

    @staticmethod
    def of(handle: Tensor) -> "Route":
        return _routes[int(handle)]

    def is_live(self) -> bool:
        """Whether attention that runs now, on this thread, belongs to our generation."""
        raise NotImplementedError

    def is_active(self) -> bool:
        """Whether it is live, and some processor applies to it or its dense time is wanted."""
        raise NotImplementedError

    def attend(self, attention: Attention) -> Tensor:
        raise NotImplementedError

    def parallel_config(self) -> Any:
        return getattr(self.layer.module.processor, "_parallel_config", None)


@dataclass
class Visit:
    """One call of a layer's processor."""

    route: Route
    calls: int = 0


class _Current(threading.local):
    def __init__(self) -> None:
        self.visit: Visit | None = None


current = _Current()


def claim() -> tuple[Route | None, int | None]:
    """Count one attention call. Gives its route if it is ours, and its row if it has but one."""
    if (visit := current.visit) is None:
        return None, None
    number, visit.calls = visit.calls, visit.calls + 1
    if visit.route.main_call is None:
        return visit.route, number
    return (visit.route if number == visit.route.main_call else None), None
