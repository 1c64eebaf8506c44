import math

import pytest
import torch

from diffattn.kernels import block_sparse_attention
from diffattn.kernels.backends import reference
from diffattn.kernels.checks import DTYPES
from tests.kernels.conftest import assert_matches, random_qkv


def check(backend, q, k, v, sizes=(16, 16), key_mask=None, scale=None, mask=None):
    blocks = [math.ceil(x.shape[2] / size) for x, size in zip((q, k), sizes, strict=True)]
    mask = torch.rand(*q.shape[:2], *blocks) < 0.6 if mask is None else mask
    allowed = mask.repeat_interleave(sizes[0], 2).repeat_interleave(sizes[1], 3)
    allowed = allowed[:, :, : q.shape[2], : k.shape[2]]
    if key_mask is not None:
        allowed = allowed & key_mask[:, None, None]
    actual = backend(block_sparse_attention, q, k, v, mask, sizes, key_mask=key_mask, scale=scale)
    assert_matches(actual, reference.attention(q, k, v, allowed, scale or q.shape[3] ** -0.5))
    return actual


@pytest.mark.parametrize("tokens", [1, 63, 65, 129])
def test_any_length(backend, tokens):
    check(backend, *random_qkv(tokens, 16), sizes=(64, 64))


@pytest.mark.parametrize("dim", [1, 8, 40, 72, 80, 160, 256])
def test_any_head_size(backend, dim):
    check(backend, *random_qkv(37, dim))


@pytest.mark.parametrize("sizes", [(4, 4), (7, 5), (128, 64), (32, 150)])
def test_any_block_shape(backend, sizes):
    check(backend, *random_qkv(2 * sizes[0] + 3, 16, keys=3 * sizes[1] + 1, value_dim=24), sizes)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype(backend, dtype):
    check(backend, *random_qkv(70, 32, dtype=dtype))


def test_any_strides(backend):
    q = torch.randn(2, 40, 3, 16).transpose(1, 2)
    k = torch.randn(2, 3, 16, 80)[..., ::2].mT
    v = torch.randn(2, 1, 40, 20)[..., 2:18].expand(2, 3, 40, 16)
    check(backend, q, k, v, mask=(torch.rand(1, 1, 3, 3) < 0.7).mT)


def test_key_mask_and_scale(backend):
    check(backend, *random_qkv(50, 16, batch=2), key_mask=torch.rand(2, 50) < 0.5, scale=0.7)


def test_query_without_keys_gives_zeros(backend):
    mask = torch.tensor([[[[False, False], [True, False]]]])
    out, lse = check(backend, *random_qkv(32, 8), mask=mask)
    assert not out[:, :, :16].any()
    assert (lse[:, :, :16] == -math.inf).all()


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_huge_logits_do_not_overflow(backend, offset):
    q, k, v = random_qkv(48, 8)
    q[..., 0], k[..., 0] = offset, 1 + torch.randperm(48) / 48
    check(backend, q, k, v, scale=1.0)


def test_nan_in_a_key_is_not_swallowed(backend):
    q, k, v = random_qkv(20, 8, heads=1)
    k[0, 0, 3, 0] = math.nan
    out, _ = backend(block_sparse_attention, q, k, v, torch.ones(1, 1, 1, 1, dtype=torch.bool))
    assert out.isnan().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_number_passes_through_unchanged(backend, dtype):
    v = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, 256, 1, 256)
    q = torch.zeros(1, 256, 1, 1, dtype=dtype)
    if backend.name == "cuda":
        v, q = v[:, :4], q[:, :4]
    out, _ = backend(block_sparse_attention, q, q, v, torch.ones(1, 1, 1, 1, dtype=torch.bool))
    torch.testing.assert_close(out, v, atol=1e-38, rtol=0, equal_nan=True)


@pytest.mark.parametrize("scale", [0.25, -0.25])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_late_logit_may_tower_over_the_first_blocks(backend, dtype, scale):
    q, k, v = random_qkv(64, 16, keys=200, dtype=dtype)
    k[:, 0, 150] = 100 * q[:, 0, 3]
    mask = torch.ones(1, 1, 1, 4, dtype=torch.bool)
    actual = backend(block_sparse_attention, q, k, v, mask, scale=scale)
    assert_matches(actual, reference.attention(q, k, v, torch.tensor(True), scale))
