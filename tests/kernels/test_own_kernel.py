"""A user's sparse kernel, written against `diffattn.extend` alone."""

import pytest
import torch

import diffattn
from diffattn.extend import Attended, Kernel, Sparse
from tests import tiny
from tests.checks import distance


def softmax_attention(q, k, v, key_mask, scale):
    logits = scale * q @ k.mT
    if key_mask is not None:
        logits = logits.masked_fill(~key_mask[:, None, None], -torch.inf)
    return logits.softmax(-1) @ v, logits.logsumexp(-1)


class _OnThePicture(Sparse):
    kernel_name = "mine"

    def attend(self, sparse, q, k, v):
        return Attended(*softmax_attention(q, k, v, None, sparse.scale), density=1.0)


class _OnAllTokens(Sparse):
    def edits(self, call):
        if self.sparse_call(call):
            yield Kernel(softmax_attention, "mine")


@pytest.mark.parametrize("method", [_OnThePicture, _OnAllTokens])
def test_an_exact_kernel_changes_nothing_and_stacks_with_words(method):
    case, pipe, words = tiny.CASES["flux"], tiny.shared_pipe("flux"), diffattn.Reweight({"cow": 3})
    with diffattn.attach(pipe, words):
        expected = case.run(pipe)
    with diffattn.attach(pipe, method(min_tokens=0), words) as run:
        assert distance(case.run(pipe), expected) < 1e-5
    assert {name.split()[0] for name in run.report().entries[0].backends} == {"mine"}
