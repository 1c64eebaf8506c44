"""The backward pass of piecewise attention, against autograd through the float64 formulas."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import reference
from diffattn.kernels import operators, piecewise_attention, tail_gradients
from diffattn.kernels.planning.blocks import into_blocks
from diffattn.kernels.planning.plan import Plan, Sparsity
from tests.kernels.conftest import TOLERANCE, random_qkv

VARIANTS = ["grouped", "refined", "adaptive", "pisa", "pisa-bias"]


def gradients(result, inputs):
    """Of a loss that weighs each number alike in all dtypes."""
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in result]
    return torch.autograd.grad(result, inputs, upstream)


def assert_near(found, expected, tolerance):
    for have, want in zip(found, expected, strict=True):
        assert (have.double() - want).norm() < tolerance * want.norm()


def compare(backend, monkeypatch, inputs, variant, text=0, key_mask=None, density=0.3):
    """Differentiate the kernel, and the formula on the pairs that the kernel chose."""
    attend, seen = operators.piecewise_attention, []

    def watched(*arguments):
        results = attend(*arguments)
        seen.extend(x.cpu() for x in (*arguments[3:5], results[3]))
        return results

    monkeypatch.setattr(operators, "piecewise_attention", watched)
    q, k, v = inputs = [x.requires_grad_() for x in inputs]
    visible = torch.ones_like(k[:, 0, :, 0], dtype=torch.bool) if key_mask is None else key_mask
    poisoned = [x.masked_fill(~visible[:, None, :, None], math.nan) for x in (k, v)]
    settings = {"variant": variant if "pisa" in variant else "grouped", "block_size": 8}
    settings |= {"refine": variant != "grouped", "adaptive": variant == "adaptive"}
    settings |= {"exact_keys": slice(text), "exact_queries": slice(text), "key_mask": key_mask}
    found = gradients(backend(piecewise_attention, q, *poisoned, density, **settings), inputs)

    wide, first = [x.detach().double().requires_grad_() for x in inputs], math.ceil(text / 8)
    outs, lses, clamped = [], [], 0
    for b, h in torch.cartesian_prod(*map(torch.arange, q.shape[:2])).tolist():
        blocks = [[x[x >= 0].tolist() for x in side[b, h, first:]] for side in seen[:2]]
        chosen = [row.nonzero().flatten().tolist() for row in seen[2][b, h, first:, first:]]
        head = reference.Head([x[b, h] for x in wide], blocks, q.shape[3] ** -0.5, variant)
        logits, *others = head.terms(chosen)
        out, lse = head.output(logits.masked_fill(~visible[b], -math.inf), *others)
        bound = head.v[visible[b]].abs().amax(0) if head.is_refined else torch.tensor(math.inf)
        clamped += (out.abs() > bound).sum()
        outs.append(out.clamp(-bound, bound))
        lses.append(lse)
    expected = [torch.stack(x).unflatten(0, q.shape[:2]) for x in (outs, lses)]
    assert_near(found, gradients(expected, wide), TOLERANCE[q.dtype])
    return clamped


@pytest.mark.parametrize("backend", ["cpu", "torch"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("variant", VARIANTS)
def test_gradients_are_the_formulas_with_text_and_masks(backend, monkeypatch, variant, dtype):
    monkeypatch.setattr(tail_gradients, "ROWS", 3)  # several runs of rows,
    monkeypatch.setattr(tail_gradients, "chunk_size", lambda *_: 1)  # and of heads
    inputs = [x + 0.5 for x in random_qkv(50, 16, batch=2, keys=61, value_dim=8, dtype=dtype)]
    key_mask = torch.ones(2, 61, dtype=torch.bool)
    key_mask[1, 5:9] = key_mask[0, 30:55] = False  # which leaves whole blocks empty
    compare(backend, monkeypatch, inputs, variant, 9, key_mask)


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_triton_gives_the_formulas_gradients_with_text_and_masks(backend, monkeypatch):
    inputs = [x + 0.5 for x in random_qkv(35, 16, heads=1, dtype=torch.float16)]
    compare(backend, monkeypatch, inputs, "adaptive", 3, torch.arange(35)[None] % 7 != 1)


@pytest.mark.parametrize("backend", ["cpu", "torch"], indirect=True)
def test_a_clamped_output_passes_its_gradient_to_the_bound(backend, monkeypatch):
    q, k, _ = random_qkv(40, 8, heads=1)
    assert compare(backend, monkeypatch, [6 * q, k, k.clone()], "refined", density=0.2) > 0


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_an_exact_output_that_touches_the_bound_is_not_taken_for_clamped(value):
    q, k, v = random_qkv(40, 8)
    inputs = [v.fill_(value).requires_grad_()]
    found = gradients([piecewise_attention(q, k, v, 1.0)], inputs)
    assert_near(found, gradients([F.scaled_dot_product_attention(q, k, v)], inputs), 1e-5)


@pytest.mark.parametrize("text", ["exact_keys", "exact_queries"])
def test_gradients_are_dense_where_one_side_is_all_text(text):
    inputs = [x.requires_grad_() for x in random_qkv(40, 8)]
    found = gradients([piecewise_attention(*inputs, **{text: slice(40)})], inputs)
    assert_near(found, gradients([F.scaled_dot_product_attention(*inputs)], inputs), 1e-5)


def test_a_row_without_keys_has_no_gradient():
    inputs = [x.requires_grad_() for x in random_qkv(40, 8, batch=2)]
    key_mask = torch.tensor([[True], [False]]).expand(2, 40)
    for each in gradients([piecewise_attention(*inputs, key_mask=key_mask)], inputs):
        assert 0 < each[0].norm() < math.inf
        assert not each[1].any()


def test_int8_has_the_gradients_of_full_precision_even_for_keys_with_a_large_mean():
    q, k, v = random_qkv(64, 16)
    inputs = [x.requires_grad_() for x in (q, k + 30 * torch.randn(16), v)]
    found, expected = (
        gradients([piecewise_attention(*inputs, precision=each)], inputs)
        for each in ("int8", "full")
    )
    assert_near(found, expected, 1e-5)


def test_the_largest_tensor_of_the_tail_grows_only_as_the_tokens_do():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if isinstance(result := function(*args, **kwargs or {}), torch.Tensor):
                self.size = max(self.size, result.untyped_storage().nbytes())
            return result

    def largest(tokens):
        q = torch.randn(1, 1, tokens, 4)
        blocks = into_blocks(torch.arange(tokens)[None, None], 16)
        plan = Plan(blocks, blocks, torch.eye(tokens // 16, dtype=torch.bool)[None, None])
        with Largest() as mode:
            upstream = [q, q[..., 0]] * 2
            tail_gradients.tail_gradients([q] * 3, upstream, plan, Sparsity("adaptive", 0.1), 1.0)
        return mode.size

    assert 0 < largest(4096) <= 4 * largest(1024)
