"""precision="int8": every backend gives the numbers of the formula, which are close to exact."""

import math

import pytest
import torch

from benchmarks import reference
from diffattn.kernels import block_sparse_attention, piecewise_attention
from diffattn.kernels.checks import DTYPES
from tests.checks import distance
from tests.kernels.conftest import random_qkv
from tests.kernels.test_grouped import run

# Far below what 8 bits change. In half precision, the rounding of the output is above that.
TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def problem(dtype):
    """The keys share a large offset, and the hidden ones are NaN."""
    q, k, v = random_qkv(70, 40, heads=1, keys=131, value_dim=24)
    key_mask = torch.rand(1, 131) < 0.8
    q, k, v = (x.to(dtype) for x in (2 * q, k + torch.randn(40), v))
    return (q, k, v), k.masked_fill(~key_mask[..., None], math.nan), key_mask


def assert_rounded(actual, expected, unrounded):
    tolerance = TOLERANCE[actual[0].dtype]
    assert distance(actual[0][0, 0], expected[0]) < tolerance
    assert (actual[1][0, 0] - expected[1]).abs().mean() < 3 * tolerance
    assert distance(actual[0][0, 0], expected[0]) < 0.7 * distance(unrounded, expected[0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_block_sparse_equals_the_formula(backend, dtype):
    (q, k, v), poisoned, key_mask = problem(dtype)
    blocks = torch.rand(1, 1, 3, 6) < 0.6
    settings = {"key_mask": key_mask, "precision": "int8"}
    actual = backend(block_sparse_attention, q, poisoned, v, blocks, (32, 24), **settings)

    allowed = blocks[0, 0].repeat_interleave(32, 0).repeat_interleave(24, 1)[:70, :131] & key_mask
    *rounded, lacking = reference.in_8_bits(q[0, 0], k[0, 0], key_mask.nonzero()[:, 1].tolist())
    out, lse = reference.attention(*rounded, v[0, 0], allowed, 40**-0.5)
    unrounded = reference.attention(q[0, 0], k[0, 0], v[0, 0], allowed, 40**-0.5)[0]
    assert_rounded(actual, (out, lse + 40**-0.5 * lacking), unrounded)


@pytest.mark.parametrize("dtype", DTYPES)
def test_piecewise_equals_the_formula(backend, dtype):
    """Blocks are chosen and summarised before the rounding, and then meet the rounded queries."""
    (q, k, v), poisoned, key_mask = problem(dtype)
    settings = {"key_mask": key_mask, "refine": True}
    actual, queries, keys = run(
        backend, q, poisoned, v, 0.5, (32, 24), precision="int8", **settings
    )

    scale, visible = 40**-0.5, key_mask.nonzero()[:, 1].tolist()
    blocks = queries(0, 0), [[n for n in block if n in visible] for block in keys(0, 0)]
    head = reference.Head((q[0, 0], k[0, 0], v[0, 0]), blocks, scale, "refined")
    logits, approximate, correction = head.terms(head.select(0.5))
    logits[:, ~key_mask[0]] = -math.inf
    unrounded = head.output(logits, approximate, correction)[0]

    q8, k8, lacking = reference.in_8_bits(head.q, head.k, visible)
    means, slope = torch.zeros_like(head.k), head.slope()
    for block, mean in zip(head.key_blocks, head.moments(head.k)[0], strict=True):
        means[block] = mean
    moved = scale * (q8 - head.q)
    logits = torch.where(approximate, logits + moved @ means.T, scale * q8 @ k8.T)
    logits[:, ~key_mask[0]] = -math.inf
    out, lse = head.output(logits, approximate, correction + moved @ slope)
    assert_rounded(actual, (out, lse + scale * lacking), unrounded)


def test_smoothing_keeps_the_error_small_whatever_the_keys_share(backend):
    q, k, v = random_qkv(64, 64, heads=1)
    k += 30 * torch.randn(64)
    dense = reference.attention(q, k, v, torch.tensor(True), 1 / 8)
    out, lse = backend(piecewise_attention, q, k, v, 1.0, precision="int8")
    assert 1e-3 < distance(out, dense[0]) < 1e-2
    assert (lse - dense[1]).abs().max() < 0.02


def test_gradients_pass_through_the_rounding():
    inputs = [x.requires_grad_() for x in random_qkv(64, 16)]
    blocks = torch.rand(1, 2, 4, 4) < 0.7

    def gradients(precision):
        out = piecewise_attention(*inputs, 0.5, block_size=16, precision=precision)
        out = out + block_sparse_attention(*inputs, blocks, 16, precision=precision)
        return torch.stack(torch.autograd.grad(out.sin().sum(), inputs))

    assert 0 < distance(gradients("int8"), gradients("full")) < 0.03
