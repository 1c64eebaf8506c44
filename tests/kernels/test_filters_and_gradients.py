"""Bands, floors, peaks and the backward pass, on every backend."""

import math

import pytest
import torch

from diffattn.kernels import backends, block_sparse_attention, operators
from diffattn.kernels.backends import reference
from diffattn.kernels.planning.blocks import into_blocks
from diffattn.kernels.planning.plan import Filter, Plan
from tests.kernels.conftest import TOLERANCE, assert_matches, random_qkv
from tests.kernels.test_operators import gradients

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def shuffled_plan(tokens, size):
    """And the pairs of tokens that it allows."""
    order = torch.stack([torch.randperm(tokens) for _ in range(2)])[None]
    blocks, block_of = into_blocks(order, size), order.argsort() // size
    exact = (torch.rand(1, 2, *[blocks.shape[2]] * 2) < 0.6) | torch.eye(blocks.shape[2]).bool()
    allowed = torch.stack([exact[0, h][block_of[0, h]][:, block_of[0, h]] for h in range(2)])
    return Plan(blocks, blocks, exact), allowed[None]


def filtered(backend, inputs, plan, filters):
    def kernel(q, k, v, backend, return_lse):
        moved = (x if x is None else x.to(q.device) for x in (*plan[:3], *filters))
        return operators.masked_attention(q, k, v, *moved, 0.3, backend, "full")

    return backend(kernel, *inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "size"), [(45, 8), (100, 64)])
def test_a_band(backend, tokens, size, dtype):
    inputs = [x.requires_grad_() for x in random_qkv(tokens, 24, value_dim=8, dtype=dtype)]
    (plan, allowed), places = shuffled_plan(tokens, size), torch.arange(tokens) % 20
    actual = filtered(backend, inputs, plan, Filter(places / 3.5))
    expected = reference.attention(*inputs, allowed & ((places[:, None] - places).abs() <= 3), 0.3)
    assert_matches(actual, expected)
    if dtype == torch.float32:
        torch.testing.assert_close(
            gradients(actual, inputs), gradients(expected, inputs), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_floors(backend, dtype):
    q, k, v = random_qkv(45, 24, value_dim=8, dtype=dtype)
    (plan, allowed), floors, substitute = (
        shuffled_plan(45, 16),
        torch.randn(1, 2, 45),
        torch.randn(1, 2, 1, 8),
    )
    inputs = [x.requires_grad_() for x in (q, k, v, substitute)]
    actual = filtered(backend, inputs[:3], plan, Filter(None, floors, substitute))
    logits = (0.3 * q.double() @ k.double().mT).masked_fill(~allowed, -math.inf)
    values = torch.where(
        (logits < floors[..., None])[..., None], substitute[:, :, None], v[:, :, None]
    )
    expected = (logits.softmax(-1)[..., None] * values).sum(3), logits.logsumexp(-1)
    assert_matches(actual, expected)
    if dtype == torch.float32:
        torch.testing.assert_close(
            gradients(actual, inputs), gradients(expected, inputs), atol=1e-4, rtol=0
        )


def test_peaks(backend):
    q, k, _ = (x.to(backend.device) for x in random_qkv(21, 24, keys=100))
    blocks = into_blocks(torch.arange(100, device=q.device).expand(1, 2, -1), 40)
    expected = torch.stack([part.amax(-1) for part in (q @ k.mT).split(40, -1)], -1)
    torch.testing.assert_close(backends.get(backend.name).probe_peak(q, k, blocks), expected)


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "value_dim", "size", "dtype"),
    [
        (1, 5, 8, 8, (4, 4), torch.float32),
        (37, 50, 40, 7, (16, 24), torch.float32),
        (70, 65, 160, 160, (64, 32), torch.float32),
        (130, 70, 64, 64, (128, 64), torch.float16),
        (130, 70, 128, 128, (64, 64), torch.bfloat16),
    ],
)
def test_the_backward_pass(backend, queries, keys, dim, value_dim, size, dtype):
    inputs = random_qkv(queries, dim, batch=2, keys=keys, value_dim=value_dim, dtype=dtype)
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for x in inputs]
    mask = torch.rand(2, 2, math.ceil(queries / size[0]), math.ceil(keys / size[1])) < 0.6
    key_mask = torch.rand(2, keys) < 0.8
    mask[..., 0] = key_mask[:, 0] = True
    actual = backend(block_sparse_attention, *inputs, mask, size, key_mask=key_mask)
    allowed = mask.repeat_interleave(size[0], 2).repeat_interleave(size[1], 3)[..., :queries, :keys]
    expected = reference.attention(*inputs, allowed & key_mask[:, None, None], dim**-0.5)
    for have, want in zip(gradients(actual, inputs), gradients(expected, inputs), strict=True):
        assert (have - want).float().norm() < TOLERANCE[dtype] * want.float().norm()
