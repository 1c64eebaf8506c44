"""The edits to inputs, channels, further keys and outputs, against whole matrices."""

import math

import pytest
import torch
import torch.nn.functional as F

from diffattn import DiffAttnError
from diffattn.core.executor.execute import execute
from diffattn.extend import (
    AttentionInputs,
    Bias,
    Channels,
    ExtraKeys,
    Forbid,
    Gain,
    Inputs,
    Kernel,
    Observe,
    Output,
    Probe,
    Scale,
)
from diffattn.kernels import block_sparse_attention


def call(dtype=torch.float32):
    q, k, v = torch.randn(3, 2, 2, 24, 8).to(dtype)
    return AttentionInputs(q, k, v, None, 8**-0.5, F.scaled_dot_product_attention)


def in_blocks(blocks):
    def run(q, k, v, key_mask, scale):
        return block_sparse_attention(
            q, k, v, blocks[None, None], 8, scale=scale, key_mask=key_mask, return_lse=True
        )

    return Kernel(run, "blocks")


@pytest.mark.parametrize("is_sparse", [False, True])
def test_all_stages_together_and_once_more_with_other_values(is_sparse, monkeypatch):
    monkeypatch.setattr("diffattn.kernels.dense.CHUNK_ELEMENTS", 500)
    a, (u, g), (k2, v2) = call(), torch.randn(2, 24, 3), torch.randn(2, 1, 2, 5, 8)
    g2, other, seen = torch.randn(5, 3), torch.randn(2, 2, 24, 11), {}
    by_query = torch.where(torch.arange(24) < 10, 0.5, -math.inf)[:, None]
    by_key, blocks = torch.tensor([0, 1, -math.inf, 0, 2]), torch.eye(3) > 0
    blocks[:, 0] = True
    cut = Forbid(1, torch.tensor([3]), torch.tensor([9]), torch.ones(1, 1, 1) > 0)

    def respond(_):
        assert "probe" not in seen
        seen["probe"] = True
        return [Gain((1,), torch.tensor(2.0)), *[cut] * (not is_sparse)]

    def change(out, again):
        seen["other"], seen["no words"] = again(v=other), again(same_text=False)
        if not is_sparse:
            seen["whole"] = torch.cat([p for _, p in again.chunks()], 2) @ again.values
        return 3 * out

    edits = [
        Output(change),
        Scale(1.5),
        Inputs(lambda q, k, v: (q + 1, k.flip(0), 2 * v)),
        Channels(u, g),
        ExtraKeys(k2, v2, by_query, by_key, Channels(u, g2)),
        Probe((1,), respond),
        Bias((2,), torch.tensor([[0.7]])),
        Observe((4,), lambda p: seen.update(p=p)),
        *[in_blocks(blocks)] * is_sparse,
    ]
    out = execute(a, edits).out

    q, v = 1.5 * a.scale * (a.q.double() + 1), torch.cat([2 * a.v, v2.expand(2, -1, -1, -1)], 2)
    own = q @ a.k.flip(0).double().mT + u @ g.T
    if is_sparse:
        own[..., ~blocks.repeat_interleave(8, 0).repeat_interleave(8, 1)] = -math.inf
    logits = torch.cat([own, q @ k2.double().mT + u @ g2.T + by_query + by_key], -1)
    torch.testing.assert_close(seen["no words"], logits.softmax(-1).float() @ v)
    logits[..., 1] *= 2
    logits[..., 2] += 0.7
    logits[1, :, 3, 9] -= 0 if is_sparse else math.inf
    p = logits.softmax(-1).float()
    torch.testing.assert_close(out, 3 * p @ v, atol=1e-4, rtol=0)
    torch.testing.assert_close(seen["p"], p[..., 4:5])
    torch.testing.assert_close(seen["other"], p[..., :24] @ other)
    torch.testing.assert_close(seen.get("whole", out / 3), p @ v, atol=1e-4, rtol=0)


def test_large_channels_survive_half_precision():
    a, places = call(torch.bfloat16), 20 + torch.rand(24, 1)
    u, g = F.pad(2 * places, (0, 1), value=1), torch.cat([places, -(places**2)], 1)
    logits = a.scale * a.q.double() @ a.k.double().mT - (places - places.T) ** 2
    out = execute(a, [Channels(u, g)]).out
    assert (out - logits.softmax(-1) @ a.v.double()).abs().max() < 0.03


def test_again_takes_a_text_of_another_length_unless_an_edit_cannot_follow():
    a, (k, v) = call(), torch.randn(2, 2, 2, 7, 8)
    swap = Output(lambda _, again: again(k=k, v=v, same_text=False))
    out = execute(a, [Bias((20,), torch.ones(1, 1)), swap]).out
    torch.testing.assert_close(out, F.scaled_dot_product_attention(a.q, k, v))
    with pytest.raises(DiffAttnError, match="another length"):
        execute(a, [in_blocks(torch.eye(3) > 0), swap])


@pytest.mark.parametrize(
    "edit", [Channels(torch.ones(1, 1), torch.ones(1, 1)), Output(lambda _, again: again())]
)
def test_a_kernel_that_cannot_follow_is_refused(edit):
    kernel = Kernel(in_blocks(torch.eye(3) > 0).run, "learned", is_general=False)
    with pytest.raises(DiffAttnError, match="sparse method cannot follow"):
        execute(call(), [kernel, edit])
