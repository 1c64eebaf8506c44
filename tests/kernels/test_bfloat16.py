"""The C++ kernel's bfloat16 paths: on the processor's instructions, and on models of them."""

import random

import pytest
import torch
import torch.nn.functional as F

from diffattn.kernels import block_sparse_attention, piecewise_attention
from diffattn.kernels.backends import cpu, reference, torch_backend
from diffattn.kernels.backends.cpu import native
from diffattn.kernels.planning.blocks import into_blocks
from diffattn.kernels.planning.plan import Filter, Plan
from tests.checks import distance
from tests.kernels.conftest import Backend, assert_matches, random_qkv
from tests.kernels.test_adaptive import smooth
from tests.kernels.test_block_sparse import check
from tests.kernels.test_grouped import check_formula, every_form
from tests.kernels.test_properties import strided


@pytest.fixture(params=native.BFLOAT16_INSTRUCTIONS)
def backend(request, monkeypatch):
    if cpu.library() is None:
        pytest.skip("the C++ kernel is not built")
    support = native.float_instructions() == "avx512" and cpu.library().diffattn_bfloat16_support()
    if support < {"avx512_bf16": 1, "amx": 2}.get(request.param, 0):
        pytest.skip(f"needs a processor with {request.param}")
    monkeypatch.setattr(native, "bfloat16_instructions", lambda: request.param)
    return Backend("cpu")


def halves(*arguments, **settings):
    return random_qkv(*arguments, **settings, dtype=torch.bfloat16)


@pytest.mark.parametrize("sharpness", [0.3, 1, 8])
@pytest.mark.parametrize("dim", [64, 128])
def test_at_full_density_the_error_is_within_1_5_times_sdpas(backend, dim, sharpness):
    q, k, v = halves(128, dim, keys=700)
    q, v = sharpness * q, v + 1
    exact = reference.attention(q, k, v, torch.tensor(True), dim**-0.5)[0]
    out, _ = backend(piecewise_attention, q, k, v, 1.0, block_size=64)
    assert distance(out, exact) <= 1.5 * distance(F.scaled_dot_product_attention(q, k, v), exact)


def test_it_really_multiplies_in_bfloat16(backend, monkeypatch):
    q, k, v = halves(64, 32)
    rounded, _ = backend(piecewise_attention, q, k, v, 1.0)
    monkeypatch.setattr(native, "bfloat16_instructions", lambda: None)
    assert 0 < distance(rounded.float(), backend(piecewise_attention, q, k, v, 1.0)[0]) < 0.01


@pytest.mark.parametrize(
    ("dim", "value_dim", "sizes"),
    [(1, 1, (3, 5)), (33, 17, (70, 33)), (64, 256, (32, 64)), (255, 40, (16, 100))],
)
def test_block_sparse_takes_any_size_strides_and_mask(backend, dim, value_dim, sizes):
    rng = random.Random(dim)
    shapes = [(101, dim), (203, dim), (203, value_dim)]
    q, k, v = (strided(rng, 2, 1, *shape, dtype=torch.bfloat16) for shape in shapes)
    check(backend, q, k, v, sizes, torch.rand(2, 203) < 0.8)


@pytest.mark.parametrize("scale", [-0.3, 0.0])
def test_any_scale(backend, scale):
    q, k, v = halves(40, 24)
    mask = torch.ones(1, 1, 1, 1, dtype=torch.bool)
    actual = backend(block_sparse_attention, q, k, v, mask, scale=scale)
    assert_matches(actual, reference.attention(q, k, v, torch.tensor(True), scale))


@every_form
def test_piecewise_equals_the_formula(backend, variant):
    q, k, v = halves(70, 40, keys=131, value_dim=24)
    check_formula(backend, q + 0.5, k, v, 0.3, (32, 24), variant)


def test_each_step_of_planning_equals_that_of_the_torch_backend(backend):
    q, k, v = halves(37, 72, keys=300, value_dim=40)
    probes, blocks = (0.1 * q).float(), into_blocks(torch.arange(300).expand(1, 2, -1), 70)
    shifts = -torch_backend.probe_mass(probes, k, blocks)
    for name, arguments in {
        "probe_mass": (probes, k, blocks),
        "probe_peak": (probes, k, blocks),
        "probe_values": (probes, k, v, blocks, shifts),
        "covariance": (k, v, blocks, torch_backend.moments(k, blocks)[0]),
    }.items():
        assert distance(*(getattr(each, name)(*arguments) for each in (cpu, torch_backend))) < 4e-3
    ours, theirs = (each.tilted(probes[:, :, :1], k, v, blocks) for each in (cpu, torch_backend))
    assert all(distance(*pair) < 4e-3 for pair in zip(ours, theirs, strict=True))


def test_filters_equal_those_of_the_torch_backend(backend):
    q, k, v = halves(90, 16)
    blocks = into_blocks(torch.arange(90).expand(1, 2, -1), 45)
    plan = Plan(blocks, blocks, torch.ones(1, 2, 2, 2, dtype=torch.bool))
    floors = Filter(None, torch.zeros(1, 2, 90), v[:, :, :1].float())
    for each in (Filter(torch.arange(90) / 7.5), floors):
        given = (q, k, v, plan._replace(filter=each), 0.25)
        assert_matches(cpu.attend(*given), torch_backend.attend(*given))


def test_a_tolerance_is_held_although_keys_share_a_large_offset(backend):
    q, k, v = smooth(1024, [1, 2])
    q, k, v = (x.bfloat16() for x in (q, k + 5, v))
    settings = {"tolerance": 0.05, "block_size": 32, "return_density": True}
    out, _, densities = backend(piecewise_attention, q, k, v, **settings)
    assert distance(out, reference.attention(q, k, v, torch.tensor(True), 0.25)[0]) < 1.25 * 0.05
    assert densities.mean() < 0.5


def test_the_self_check_passes_and_can_fail(backend, monkeypatch):
    instructions, call = native.bfloat16_instructions(), native.call
    assert native.passes_self_check(instructions)

    def with_another_scale(name, tensors, scale, used):
        call(name, tensors, scale * (1.1 if used == instructions else 1), used)

    monkeypatch.setattr(native, "call", with_another_scale)
    with pytest.warns(match="failed its self-check"):
        assert not native.passes_self_check(instructions)
