"""Seeded random problems: lengths, strides, masks, empty rows and huge logits."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from benchmarks import reference
from diffattn.kernels import piecewise_attention
from tests.kernels.conftest import assert_matches
from tests.kernels.test_block_sparse import check
from tests.kernels.test_grouped import check_formula, clustered, every_form
from tests.kernels.test_piecewise import expected


def strided(rng, *shape, dtype=torch.float32):
    """Random numbers in a random layout: axes in any order, with gaps and an offset."""
    order = rng.sample(range(4), 4)
    gaps = [rng.choice((1, 1, 2)) for _ in shape]
    storage = torch.randn([shape[axis] * gaps[axis] + 1 for axis in order]).to(dtype)
    return storage.permute([order.index(axis) for axis in range(4)])[
        tuple(slice(1, None, gap) for gap in gaps)
    ]


@pytest.fixture(params=range(24))
def problem(request, backend):
    if backend.device.type == "cpu" and backend.name == "cuda" and request.param >= 6:
        pytest.skip("needs a GPU: the interpreter runs only the first few")
    rng = random.Random(request.param)
    torch.manual_seed(request.param)
    batch, heads, dim, value_dim = (
        rng.randint(1, 2),
        rng.randint(1, 2),
        rng.randint(1, 70),
        rng.randint(1, 70),
    )
    sizes = (rng.choice((2, 5, 16, 33, 70)), rng.choice((3, 7, 16, 33, 70)))
    queries, keys = (rng.randint(1, 6 * size) for size in sizes)
    q, k = strided(rng, batch, heads, queries, dim), strided(rng, batch, heads, keys, dim)
    key_mask = rng.choice((None, torch.rand(batch, keys) < rng.choice((0.0, 0.1, 0.8))))
    return rng, q, k, strided(rng, batch, heads, keys, value_dim), sizes, key_mask


def test_block_sparse(backend, problem):
    _, q, k, v, sizes, key_mask = problem
    check(backend, q, k, v, sizes, key_mask)


def test_pisa(backend, problem):
    rng, q, k, v, sizes, key_mask = problem
    density = rng.uniform(0.01, 1)
    blocks = (
        reference.runs(range(x.shape[2]), size) for x, size in zip((q, k), sizes, strict=True)
    )
    actual = backend(
        piecewise_attention, q, k, v, density, variant="pisa", block_size=sizes, key_mask=key_mask
    )
    assert_matches(actual, expected(q, k, v, *blocks, density, key_mask=key_mask))


@every_form
def test_grouped(backend, problem, variant):
    rng, q, k, v, sizes, key_mask = problem
    check_formula(backend, q, k, v, rng.uniform(0.01, 1), sizes, variant, key_mask=key_mask)


METHODS = [{}, {"variant": "pisa"}, {"refine": False}, {"adaptive": False}]
METHODS += [{"precision": "int8"}, {"tolerance": 0.3}]


@pytest.mark.parametrize("method", METHODS, ids=str)
@pytest.mark.parametrize("size", [0.0, 1e3, 1e8])
def test_extreme_logits_give_finite_results(backend, method, size):
    q, k, v = torch.randn(3, 1, 1, 80, 8)
    out, lse = backend(piecewise_attention, size * q, size * k, v, 0.3, block_size=16, **method)
    assert out.isfinite().all()
    assert lse.isfinite().all()


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_the_number_of_threads_does_not_change_the_result(method):
    q, k, v = torch.randn(3, 1, 3, 700, 32)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(piecewise_attention(q, k, v, block_size=32, **method))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], [results[0]] * 2, atol=1e-6, rtol=0)


@pytest.mark.parametrize("method", METHODS, ids=str)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_query_spoils_its_own_row_alone(backend, method, bad):
    q, k, v, _ = clustered(4)
    dense = F.scaled_dot_product_attention(q, k, v)
    q[..., 0, 3] = bad  # the first token is among every sample
    out, _ = backend(piecewise_attention, q, k, v, 0.5, block_size=16, **method)
    assert out[..., 0, :].isnan().all()
    assert out[..., 1:, :].isfinite().all()
    if "variant" not in method:
        assert (out - dense)[..., 1:, :].norm() < 0.2 * dense.norm()


@pytest.mark.parametrize("adaptive", [False, True])
def test_sharp_logits_give_no_output_outside_the_range_of_values(backend, adaptive):
    q, k, v = torch.randn(3, 1, 1, 96, 16)
    q = 300 * (q - q.mean(2, keepdim=True))
    out, _ = backend(piecewise_attention, q, k, v, block_size=16, adaptive=adaptive)
    assert (out.abs() <= v.abs().amax(2, keepdim=True)).all()
