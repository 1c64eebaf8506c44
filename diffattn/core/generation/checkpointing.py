"""Letting gradient checkpointing repeat an attention call with the state of its own pass."""

import copy
import dataclasses
import io
import pickle
from collections.abc import Callable
from typing import Any

from torch import Tensor

from diffattn.compat import may_be_recomputed, version_of
from diffattn.core.generation.generation import Generation
from diffattn.core.generation.stack import Placement
from diffattn.core.intercept.hook import Receiver, cannot_recompute
from diffattn.errors import ModelError
from diffattn.extend import AttentionInputs, Geometry, Layer
from diffattn.extend.report import Log
from diffattn.extend.tensors import tensors_in
from diffattn.timing import Timing


class _Pickler(pickle.Pickler):
    """Copies nested state, but shares its tensors, layers, classes and functions."""

    shared: list[tuple[Any, int]]  # with the version of each tensor

    def persistent_id(self, x: Any) -> int | None:
        if isinstance(x, Tensor):  # the graph holds the snapshot, which must not hold the graph
            self.shared.append((x.detach().requires_grad_() if x.grad_fn else x, version_of(x)))
        elif callable(x) or isinstance(x, (Layer, Placement, Geometry)):
            self.shared.append((x, 0))
        else:
            return None
        return len(self.shared) - 1


class _Unpickler(pickle.Unpickler):
    shared: list[tuple[Any, int]]

    def persistent_load(self, index: int) -> Any:
        x, version = self.shared[index]
        if isinstance(x, Tensor) and version_of(x) != version:
            raise ModelError(
                "A tensor in a processor's state was changed in place, so checkpointing cannot "
                "repeat its attention call. Write `x = x + y`, and not `x += y`."
            )
        return x


class _Snapshot:
    """Keeps nested state as it is now, and gives a new copy of it at each `load`."""

    def __init__(self, state: Any) -> None:
        pickler = _Pickler(file := io.BytesIO())
        self._shared = pickler.shared = []
        pickler.dump(state)
        self._bytes = file.getvalue()  # which never leave this object

    def load(self) -> Any:
        unpickler = _Unpickler(io.BytesIO(self._bytes))
        unpickler.shared = self._shared
        return unpickler.load()


class RecordedPass(Receiver):
    """Edits one forward pass, and repeats those edits when gradient checkpointing reruns it."""

    def __init__(self, generation: Generation) -> None:
        self._generation, self._is_checkpointed, self._has_ended = generation, False, False
        self._before: dict[object, _Snapshot | None] = {}  # None if two calls look alike

    def edits_now(self, layer: Layer) -> bool:
        self._is_checkpointed |= may_be_recomputed()
        return self._generation.edits_now(layer)

    def is_timed(self, layer: Layer) -> bool:
        return self._generation.is_timed(layer)

    def may_skip(self, layer: Layer) -> bool:
        return self._generation.may_skip(layer)

    def note(self, text: str, layer: Layer) -> None:
        self._generation.note(text, layer)

    def attend(self, layer: Layer, attention: AttentionInputs, parallel_config: Any) -> Tensor:
        now, call = self._generation, (layer, attention.row, attention.q.shape, attention.k.shape)
        if self._has_ended:
            if (before := self._before.get(call)) is None:
                raise cannot_recompute(layer.name)
            now = _silent_copy(now)
            now.states, now.batch = before.load()
        elif may_be_recomputed():
            self._before[call] = (
                None if call in self._before else _Snapshot((now.states, now.batch))
            )
        return now.attend(layer, attention, parallel_config)

    def end(self, output: Any, key: int, before_backward: Callable[..., None]) -> None:
        """Finish recording, and keep this pass available for gradient checkpointing to replay.

        If checkpointing was on, the autograd nodes behind `output` get it as `metadata[key]`, and
        `before_backward` is called when the backward pass reaches `output`.
        """
        self._generation, self._has_ended = _silent_copy(self._generation), True
        nodes: list[Any] = [
            x.grad_fn for x in tensors_in(output) if x.grad_fn and self._is_checkpointed
        ]
        for node in nodes:
            node.register_prehook(before_backward)
        while nodes:
            # Earlier passes keep their nodes, and the nodes of weights outlive every pass.
            if (node := nodes.pop()).next_functions and key not in node.metadata:
                node.metadata[key] = self
                nodes += [each for each, _ in node.next_functions if each]


def _silent_copy(generation: Generation) -> Generation:
    """Return a copy that stays at this step, has no state, and adds nothing to the report."""
    copied = copy.copy(generation)
    copied.states, copied._batches, copied.timing = {}, {}, Timing()
    copied.batch = dataclasses.replace(generation.batch)
    copied.logs = {each: Log(each.name, notes={**x.notes}) for each, x in generation.logs.items()}
    return copied
