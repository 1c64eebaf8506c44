"""Sampling queries and keys in a forward pass whose attention gives zeros, so tokens do not mix."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffattn.core.intercept.hook import GenerationSlot, Receiver
from diffattn.core.intercept.processor import routed
from diffattn.extend import AttentionInputs, Layer
from diffattn.extend.tensors import map_tensors, tensors_in
from diffattn.families.base import Family
from diffattn.families.streams import Arguments
from diffattn.hooks import keywords_of
from diffattn.protocols import Denoiser

SAMPLE_WIDTH = 8  # the numbers that are kept of each query and key
_ONE_PROBE = threading.Lock()  # the compiler's stance and the random state are the whole process's


class QKSample(NamedTuple):
    """Holds a small random projection of one attention call's queries and keys."""

    path: str  # of its layer
    q: Tensor  # (rows, queries, SAMPLE_WIDTH)
    k: Tensor


def sample_attention(model: Denoiser, layers: Sequence[Layer], inputs: Arguments) -> list[QKSample]:
    """Run the model with attention giving zeros, and return each call's projected q and k.

    No state is changed.
    """
    sampler, keywords = _Sampler(), map_tensors(torch.clone, keywords_of(model, inputs))
    gpus = {x.device for x in tensors_in(keywords) if x.is_cuda}
    slot = GenerationSlot()
    with (
        _ONE_PROBE,
        slot.running(sampler),
        routed(layers, lambda _: Family.BY_SHAPE, slot),
        torch.random.fork_rng(gpus),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
    ):
        model.forward(**keywords)  # not through our own hooks
    return sampler.calls


class _Sampler(Receiver):
    """Records a QKSample of each attention call, and answers the call with zeros."""

    def __init__(self) -> None:
        self.calls: list[QKSample] = []

    def attend(self, layer: Layer, attention: AttentionInputs, parallel_config: Any) -> Tensor:
        q, k, v = attention.q, attention.k, attention.v
        directions = torch.randn(
            q.shape[3], SAMPLE_WIDTH, generator=torch.Generator().manual_seed(0)
        )
        seen = [(x[:, 0].float() @ directions.to(x.device)).cpu() for x in (q, k)]
        self.calls.append(QKSample(layer.path, *seen))
        return v.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
