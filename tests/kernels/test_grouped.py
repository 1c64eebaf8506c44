"""The default variant: its blocks, its formula, and that it is better than PISA."""

import math

import pytest
import torch
import torch.nn.functional as F

from benchmarks import reference
from diffattn.kernels import backends, operators, piecewise_attention
from diffattn.kernels.checks import DTYPES
from diffattn.kernels.planning.selection import GROUPED
from tests.kernels.conftest import assert_matches, random_qkv, settings_of
from tests.kernels.test_piecewise import expected


def run(backend, q, k, v, density, sizes, **settings):
    """The result, and functions from (row, head) to the blocks that it used."""
    groups = {}
    result = backend(
        piecewise_attention, q, k, v, density, block_size=sizes, groups=groups, **settings
    )
    ((query_order, key_order),) = groups.values()

    def blocks(order, size):
        return lambda b, h: reference.runs(order[b, h].tolist(), size)

    return result, blocks(query_order, sizes[0]), blocks(key_order, sizes[1])


def check_formula(backend, q, k, v, density, sizes, variant, given=None, **settings):
    """`given` is what the kernel gets in place of k and v. Returns the result and the formula's."""
    settings |= settings_of(variant) | {"return_density": True}
    (*actual, densities), *blocks = run(backend, q, *(given or (k, v)), density, sizes, **settings)
    # test_adaptive.py checks how heads share the budget.
    density = densities if variant == "adaptive" else density
    want = expected(q, k, v, *blocks, density, variant, settings.get("key_mask"))
    assert_matches(actual, want)
    return actual, want


def clustered(clusters=8, size=16, dim=16):
    """Tokens in tight clusters along one line, in random order, and each one's cluster."""
    labels = torch.randperm(clusters * size) // size
    q, k, v = random_qkv(len(labels), dim, heads=1)
    line = F.normalize(torch.randn(dim), dim=0) * (labels[:, None] - clusters / 2)
    return line + 0.02 * q, 0.5 * line + 0.02 * k, v, labels


every_form = pytest.mark.parametrize("variant", GROUPED)


@every_form
@pytest.mark.parametrize("dtype", DTYPES)
def test_equals_the_formula(backend, dtype, variant):
    q, k, v = random_qkv(70, 40, keys=131, value_dim=24, dtype=dtype)
    q += 0.5  # a mean query, which refining weighs the keys by
    check_formula(backend, q, k, v, 0.3, (32, 24), variant)


@every_form
def test_padding_and_text(backend, variant):
    q, k, v = random_qkv(9 + 60, 16, batch=2, heads=1)
    key_mask = torch.ones(2, 69, dtype=torch.bool)
    key_mask[1, 5:9] = key_mask[0, 30:55] = False
    poisoned = [x.masked_fill(~key_mask[:, None, :, None], math.nan) for x in (k, v)]
    text = {"exact_keys": slice(0, 9), "exact_queries": slice(0, 9), "grid": (6, 10)}
    check_formula(backend, q, k, v, 0.3, (8, 8), variant, poisoned, key_mask=key_mask, **text)


def test_blocks_are_the_clusters(backend):
    q, k, v, labels = clustered()
    _, *sides = run(backend, q, k, v, 0.25, (16, 16))
    for blocks in sides:
        assert sorted(labels[block].unique().tolist() for block in blocks(0, 0)) == [
            [n] for n in range(8)
        ]


@pytest.mark.parametrize("adaptive", [False, True])
def test_every_backend_forms_the_same_blocks(backend, adaptive):
    q, k, v = random_qkv(203, 24, keys=150)
    _, *ours = run(backend, q, k, v, 0.25, (16, 32), adaptive=adaptive)
    _, *theirs = run(type(backend)("torch"), q, k, v, 0.25, (16, 32), adaptive=adaptive)
    assert [side(0, h) for side in ours for h in range(2)] == [
        side(0, h) for side in theirs for h in range(2)
    ]


def test_long_parts_and_ties_are_split_as_in_torch(backend):
    x = torch.randn(1, 1, 2500, 4)
    x[..., 1:] = 0
    x[..., 0].round_()  # so that most heights are ties
    order = torch.arange(2500).int().view(1, 1, -1)
    given = (x, x, order, order)
    actual = operators.group(
        *(y.to(backend.device) for y in given), (700, 1300), 1e-3, backend.name
    )
    for found, want in zip(
        actual, operators.group(*given, (700, 1300), 1e-3, "torch"), strict=True
    ):
        assert torch.equal(found.cpu(), want)
        assert not torch.equal(want, order)


def test_a_local_head_keeps_its_order(backend):
    q, k, v = random_qkv(128, 32)
    q[0, 0] = k[0, 0] = 3 * torch.randn(8, 32).repeat_interleave(16, 0)
    _, queries, keys = run(backend, q, k, v, 0.25, (16, 16), adaptive=False)
    in_order = reference.runs(range(128), 16)
    assert queries(0, 0) == keys(0, 0) == in_order
    assert in_order not in (queries(0, 1), keys(0, 1))


@every_form
def test_it_is_exact_where_a_blocks_queries_are_equal(backend, variant):
    q, k, v = random_qkv(1, 16, keys=200)
    q = q.expand(1, 2, 32, 16)
    actual, *_ = run(backend, q, k, v, 0.1, (16, 16), **settings_of(variant))
    assert_matches(actual, reference.attention(q, k, v, torch.tensor(True), 0.25))


def test_it_beats_pisa_where_content_and_position_differ():
    q, k, v, _ = clustered(16)
    dense = F.scaled_dot_product_attention(q, k, v)
    ours, pisa = (
        piecewise_attention(q, k, v, block_size=16, variant=each) for each in ("grouped", "pisa")
    )
    assert (ours - dense).norm() < 0.2 * (pisa - dense).norm()


def test_refining_lowers_the_error_where_values_follow_keys():
    q, k, _ = random_qkv(512, 16)
    q, v = 0.5 * q + 0.5, k @ torch.randn(16, 16)
    dense = F.scaled_dot_product_attention(q, k, v)
    plain, refined = (piecewise_attention(q, k, v, block_size=32, refine=x) for x in (False, True))
    assert (refined - dense).norm() < 0.5 * (plain - dense).norm()


@pytest.mark.parametrize(("size", "count"), [(5, 5), (300, 1), (3000, 700), (9000, 8999)])
def test_the_best_scores_are_marked_even_among_ties(backend, size, count):
    scores = (3 * torch.randn(2, size)).round()
    scores[:, ::7], scores[:, 3] = -math.inf, math.inf
    chosen = backends.get(backend.name).best(scores.to(backend.device), count).cpu()
    assert torch.equal(
        scores[chosen].view(2, count).sort().values, scores.sort().values[:, -count:]
    )


def test_kept_blocks_serve_new_inputs_and_masks(backend):
    groups, settings = {}, {"density": 0.3, "block_size": 8, "refine": False}
    backend(
        piecewise_attention,
        *random_qkv(40, 8),
        groups=groups,
        key_mask=torch.rand(1, 40) < 0.5,
        **settings,
    )
    blocks = [
        lambda b, h, order=order: reference.runs(order[b, h].tolist(), 8)
        for order in next(iter(groups.values()))
    ]
    q, k, v = random_qkv(40, 8)
    actual = backend(piecewise_attention, q, k, v, groups=groups, **settings)
    assert_matches(actual, expected(q, k, v, *blocks, 0.3, "grouped"))
