"""A pass of the denoiser in which attention gives zeros, so that its tokens do not mix."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffattn.core.intercept.hook import AttentionHook
from diffattn.core.intercept.processor import intercepted
from diffattn.extend import AttentionInputs, Layer
from diffattn.extend.passes import map_tensors, tensors_in
from diffattn.families.base import Family
from diffattn.families.streams import Arguments
from diffattn.hooks import keywords_of
from diffattn.protocols import Denoiser

SKETCH = 8  # the numbers that are kept of each query and key


class Sketch(NamedTuple):
    """One attention call."""

    path: str  # of its layer
    q: Tensor  # (rows, queries, SKETCH)
    k: Tensor


def sketches(model: Denoiser, layers: Sequence[Layer], inputs: Arguments) -> list[Sketch]:
    """All attention calls of these layers, in order. No state of torch or the model changes."""
    listener, keywords = _Listener(), map_tensors(torch.clone, keywords_of(model, inputs))
    gpus = {x.device for x in tensors_in(keywords) if x.is_cuda}
    with contextlib.ExitStack() as undo:
        for layer in layers:
            before = layer.module.processor
            undo.callback(setattr, layer.module, "processor", before)
            hook = AttentionHook(layer, Family.BY_SHAPE, listener)
            layer.module.processor = intercepted(getattr(before, "diffattn_stock", before), hook)
        undo.enter_context(torch.random.fork_rng(gpus))
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            model.forward(**keywords)  # not through our own hooks
    return listener.calls


class _Listener:
    """Both the owner and the receiver of the layers' calls."""

    def __init__(self) -> None:
        self.calls: list[Sketch] = []
        self._thread = threading.get_ident()

    def attend(self, layer: Layer, attention: AttentionInputs, parallel_config: Any) -> Tensor:
        q, k, v = attention.q, attention.k, attention.v
        directions = torch.randn(q.shape[3], SKETCH, generator=torch.Generator().manual_seed(0))
        seen = [(x[:, 0].float() @ directions.to(x.device)).cpu() for x in (q, k)]
        self.calls.append(Sketch(layer.path, *seen))
        return v.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)

    def _running(self, layer: Layer) -> "_Listener | None":
        return self if threading.get_ident() == self._thread else None

    def active(self, layer: Layer) -> Sequence[object]:
        return [self]

    def may_skip(self, layer: Layer) -> bool:
        return True

    def is_timed(self, layer: Layer) -> bool:
        return False

    def note(self, text: str, layer: Layer) -> None:
        pass

    def detach(self) -> None:
        pass
