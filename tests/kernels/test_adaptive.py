"""One budget for all heads, the choice between tiles and content, and holding a tolerance."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F

from benchmarks import reference
from diffattn import Piecewise
from diffattn.errors import SettingError
from diffattn.kernels import backends, piecewise_attention
from diffattn.kernels.backends import torch_backend
from diffattn.kernels.planning import density_budget
from diffattn.kernels.planning.blocks import into_blocks
from diffattn.kernels.planning.plan import BlockedInputs, SampledQueries, Sparsity
from diffattn.kernels.planning.selection import plan_piecewise
from tests.checks import distance
from tests.kernels.conftest import Backend, random_qkv
from tests.kernels.test_grouped import run


def smooth(tokens, sharpness, dim=16):
    """Heads whose tokens lie near a plane, as real ones do, each with its own size of logits."""
    places = torch.randn(1, len(sharpness), tokens, 2)
    q, k, v = (
        places @ torch.randn(2, dim) + 0.1 * torch.randn(1, len(sharpness), tokens, dim)
        for _ in range(3)
    )
    return q * torch.tensor(sharpness)[:, None, None], k, v


def dense(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def test_heads_get_their_pairs_among_the_best_of_all_heads(backend):
    q, k, v = smooth(128, [0.3, 0.6, 1.5])
    (_, _, densities), *sides = run(backend, q, k, v, 0.4, (16, 16), return_density=True)
    heads = [((q[0, h], k[0, h], v[0, h]), [side(0, h) for side in sides]) for h in range(3)]
    scores = torch.stack([reference.Head(*x, 0.25, "adaptive").scores() for x in heads]).flatten(1)
    last = scores.flatten().topk(round(0.4 * scores.numel())).values[-1]
    counts, bin_width = (densities[0] * 64).round(), 1 / density_budget.BINS_PER_UNIT
    assert densities.mean() == pytest.approx(0.4, abs=0.5 / 64)
    assert ((scores > last + bin_width).sum(1) <= counts).all()
    assert (counts <= (scores > last - bin_width).sum(1)).all()
    assert counts.max() > 1.5 * counts.min()


def test_each_row_of_a_batch_keeps_its_own_budget(backend):
    q, k, v = (x.transpose(0, 1) for x in smooth(64, [0.1, 2]))
    given = torch.tensor([0.75, 0.5], device=backend.device)
    found = backend(piecewise_attention, q, k, v, given, block_size=16, return_density=True)[2]
    assert found.flatten().tolist() == [0.75, 0.5]


@pytest.mark.parametrize("settings", [{}, {"tolerance": 0.05}], ids=str)
def test_cutting_tables_into_runs_of_rows_changes_nothing(settings, monkeypatch):
    inputs = smooth(512, [1, 2])
    whole = piecewise_attention(*inputs, **settings)
    monkeypatch.setattr("diffattn.kernels.planning.blocks.TABLE_ELEMENTS", 100)
    torch.testing.assert_close(piecewise_attention(*inputs, **settings), whole)


def test_sharing_the_budget_lowers_the_error():
    q, k, v = smooth(1024, [0.05, 0.05, 0.05, 1])
    equal, shared = (piecewise_attention(q, k, v, adaptive=each) for each in (False, True))
    assert distance(shared, dense(q, k, v)) < 0.85 * distance(equal, dense(q, k, v))


def test_tokens_that_attend_to_themselves_get_their_own_blocks():
    q, _, v = random_qkv(512, 64, heads=1)
    order = torch.arange(512).int().view(1, 1, -1)
    # Each query block's tokens lie in two of the 32 key blocks, which its mean does not single out.
    queries, keys = into_blocks(order.roll(1, 2), 16), into_blocks(order, 16)
    inputs = BlockedInputs(q, 1.5 * q, v, queries, keys, 0.125)
    exact = plan_piecewise(inputs, Sparsity("adaptive", 1 / 16), torch_backend).exact[0, 0]
    own = torch.eye(32, dtype=torch.bool)
    assert torch.equal(exact, own | own.roll(-1, 1))


def test_each_head_keeps_the_order_that_serves_it_better(backend):
    q, k, v = smooth(128, [1, 1])
    # Too many clusters for halving along main axes to find, and too flat to count as local.
    q[0, 0] = k[0, 0] = 0.6 * torch.randn(16, 16).repeat_interleave(8, 0) + 0.2 * torch.randn(
        128, 16
    )
    in_order = reference.runs(range(128), 8)
    _, queries, keys = run(backend, q, k, v, 0.25, (8, 8))
    assert queries(0, 0) == keys(0, 0) == in_order
    assert in_order not in (queries(0, 1), keys(0, 1))
    assert run(Backend("torch"), q, k, v, 0.25, (8, 8), adaptive=False)[1](0, 0) != in_order


@pytest.mark.parametrize("name", ["cpu", "torch"])
def test_sampled_errors_are_those_that_the_kernel_makes(name):
    if reason := backends.why_unavailable(name, torch.device("cpu")):
        pytest.skip(reason)
    backend, (q, k, v) = backends.get(name), random_qkv(40, 24, keys=150, value_dim=20)
    queries, keys = (into_blocks(torch.arange(n).expand(1, 2, -1), 20) for n in (40, 150))
    probes = 0.4 * backend.moments(q, queries)[0]
    levels = torch.randint(density_budget.LEVELS, (1, 2, 2, 8))
    summaries = backend.tilted(probes.mean(2, keepdim=True), k, v, keys)
    sampled = SampledQueries(probes, 0.4 * q, levels)
    errors, norms = backend.sampled_errors(sampled, k, v, keys, summaries, density_budget.LEVELS)
    truth = reference.attention(q, k, v, torch.tensor(True), 0.4)[0].float()
    torch.testing.assert_close(norms, truth.square().sum(-1))
    for level in range(density_budget.LEVELS):
        inputs = BlockedInputs(q, k, v, queries, keys, 0.4)
        plan = plan_piecewise(inputs, Sparsity("adaptive", 1), torch_backend, levels <= level)
        out = torch_backend.attend(q, k, v, plan, 0.4)[0]
        torch.testing.assert_close(errors[..., level], (out - truth).square().sum(-1))


@pytest.mark.parametrize("name", ["cpu", "torch"])
@pytest.mark.parametrize("tolerance", [0.01, 0.02, 0.05])
def test_a_tolerance_is_held_at_about_the_least_density(name, tolerance):
    if reason := backends.why_unavailable(name, torch.device("cpu")):
        pytest.skip(reason)
    q, k, v = smooth(2048, [0.5, 1, 2, 4])
    settings = {"backend": name, "block_size": 32}
    out, densities = piecewise_attention(
        q, k, v, tolerance=tolerance, return_density=True, **settings
    )
    assert distance(out, dense(q, k, v)) < 1.25 * tolerance
    sparser = piecewise_attention(q, k, v, 0.6 * densities.mean().item(), **settings)
    assert distance(sparser, dense(q, k, v)) > tolerance


def test_a_head_that_cannot_be_approximated_runs_dense_on_every_backend(backend):
    q, k, v = smooth(8 + 96, [0.2, 0.2])
    q[0, 1], k[0, 1] = 2 * torch.randn(2, 104, 16)
    key_mask = torch.arange(104)[None] % 7 != 0
    settings = {"exact_keys": slice(8), "exact_queries": slice(8), "key_mask": key_mask}
    settings |= {"tolerance": 0.03, "block_size": 16, "return_density": True}
    out, _, densities = backend(piecewise_attention, q, k, v, **settings)
    assert densities[0, 0] < 0.5
    assert densities[0, 1] == 1
    truth = F.scaled_dot_product_attention(q, k, v, key_mask)
    assert 0 < distance(out, truth) < 1.25 * 0.03
    torch.testing.assert_close(
        densities, piecewise_attention(q, k, v, **settings, backend="torch")[1]
    )


def test_a_tolerance_has_gradients():
    inputs = [x.requires_grad_() for x in smooth(256, [1, 2])]
    sparse = piecewise_attention(*inputs, tolerance=0.01)
    found, exact = (torch.autograd.grad(x.square().sum(), inputs) for x in (sparse, dense(*inputs)))
    assert all(0 < distance(*pair) < 0.1 for pair in zip(found, exact, strict=True))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tolerance": 0}, "above 0 and below 1"),
        ({"tolerance": 5}, "as in 0.05"),
        ({"tolerance": math.nan}, "above 0 and below 1"),
        ({"tolerance": 0.1, "variant": "pisa"}, "needs the default method"),
        ({"density": torch.ones(3)}, r"shape \(1,\)"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        piecewise_attention(*random_qkv(32, 8), **settings)


def test_the_function_has_the_processors_defaults():
    arguments = inspect.signature(piecewise_attention).parameters
    shared = arguments.keys() & Piecewise.model_fields.keys()
    assert {"block_size", "refine", "adaptive", "tolerance"} < shared
    assert {name: arguments[name].default for name in shared} == Piecewise().model_dump(
        include=shared
    )
