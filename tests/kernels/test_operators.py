"""Gradients, torch.compile, and what happens when the Triton kernel fails its self-check."""

import functools

import pytest
import torch

import diffattn
from benchmarks import reference
from diffattn.errors import SettingError
from diffattn.kernels import (
    backends,
    block_sparse_attention,
    explicit_keys,
    operators,
    piecewise_attention,
)
from diffattn.kernels.backends import comparing, selfcheck
from diffattn.kernels.explicit_keys import ExplicitKeys
from diffattn.kernels.planning.blocks import into_blocks
from tests.kernels.conftest import Backend, random_qkv
from tests.kernels.test_block_sparse import check
from tests.kernels.test_grouped import check_formula
from tests.kernels.test_piecewise import expected


def gradients(result, inputs):
    out, lse = result
    return torch.autograd.grad(out.sin().sum() + lse.nan_to_num(neginf=0).cos().sum(), inputs)


@pytest.mark.parametrize("variant", ["grouped", "refined", "adaptive", "pisa"])
def test_piecewise_gradients_equal_the_formulas(backend, variant):
    q, k, v = inputs = [x.requires_grad_() for x in random_qkv(43, 8)]
    key_mask = torch.rand(1, 43) < 0.8
    if variant != "pisa":
        actual, want = check_formula(backend, q, k, v, 0.4, (8, 8), variant, key_mask=key_mask)
    else:
        actual = backend(
            piecewise_attention, q, k, v, 0.4, variant=variant, block_size=8, key_mask=key_mask
        )
        want = expected(q, k, v, *[reference.runs(range(43), 8)] * 2, 0.4, variant, key_mask)
    want = gradients(want, inputs)
    torch.testing.assert_close(gradients(actual, inputs), want, atol=1e-4, rtol=1e-4)


def test_block_sparse_gradients_with_an_empty_row(backend):
    q, k, v = inputs = [x.requires_grad_() for x in random_qkv(32, 8)]
    actual = check(backend, q, k, v, mask=torch.tensor([[[[False, False], [True, False]]]]))
    want = reference.attention(
        q[:, :, 16:], k[:, :, :16], v[:, :, :16], torch.tensor(True), 8**-0.5
    )
    torch.testing.assert_close(
        gradients(actual, inputs), gradients(want, inputs), atol=1e-5, rtol=1e-4
    )


def both_kernels(q, k, v, block_mask, key_mask):
    text = {"exact_keys": slice(0, 4), "exact_queries": slice(0, 4)}
    out = piecewise_attention(q, k, v, 0.3, grid=(6, 6), block_size=4, key_mask=key_mask, **text)
    out = out + piecewise_attention(q, k, v, variant="pisa", block_size=8)
    out = out + piecewise_attention(q, k, v, block_size=8, tolerance=0.3, precision="int8")
    sparse, lse = block_sparse_attention(q, k, v, block_mask, 8, return_lse=True)
    return out + sparse, lse


def test_both_kernels_compile_in_one_graph():
    inputs = [x.requires_grad_() for x in random_qkv(40, 8)]
    masks = torch.rand(1, 2, 5, 5) < 0.7, torch.rand(1, 40) < 0.9
    eager = both_kernels(*inputs, *masks)
    compiled = torch.compile(both_kernels, fullgraph=True, backend="aot_eager")(*inputs, *masks)
    torch.testing.assert_close(compiled, eager)
    torch.testing.assert_close(gradients(compiled, inputs), gradients(eager, inputs))


def test_the_operators_describe_their_outputs_truly(backend):
    q, k, v = (x.to(backend.device) for x in random_qkv(20, 8, value_dim=4))
    order = torch.arange(20, dtype=torch.int32, device=q.device).expand(1, 2, -1)
    blocks, tests = into_blocks(order, 8), ("test_schema", "test_faketensor")
    torch.library.opcheck(
        operators.group, (q, k, order, order, (8, 8), 0.3, backend.name), test_utils=tests
    )
    arguments = (
        q,
        k,
        v,
        blocks,
        blocks,
        None,
        (0, 0),
        0.4,
        None,
        0.3,
        "adaptive",
        backend.name,
        "int8",
    )
    torch.library.opcheck(operators.piecewise_attention, arguments, test_utils=tests)
    arguments = (order[..., :3], order[..., 3:], 8, order[..., :0], order, 4, None, backend.name)
    torch.library.opcheck(operators.blocks, arguments, test_utils=tests)
    exact = torch.ones(1, 2, 3, 3, dtype=torch.bool, device=q.device)
    arguments = (q, k, v, blocks, blocks, exact, None, None, None, 0.3, backend.name, "int8")
    torch.library.opcheck(operators.masked_attention, arguments, test_utils=tests)


@pytest.fixture(params=["cuda"])
def triton(request, monkeypatch):
    """The Triton backend, made to check itself here too."""
    backend = Backend(request.param)
    if reason := backends.why_unavailable("cuda", backend.device):
        pytest.skip(reason)
    monkeypatch.setattr(comparing, "CHECKED_DEVICES", (backend.device.type,))
    monkeypatch.setattr(comparing, "failures", {})
    monkeypatch.setattr(comparing, "_compared", set())
    selfcheck._failure.cache_clear()
    yield backend
    selfcheck._failure.cache_clear()


FEATURES = ["", "pisa", "grouped", "refined", "band", "floors", "peaks", "gradients"]
FEATURES += ["adaptive", "tolerance"]


@pytest.mark.parametrize(
    "feature", [*((each, "full") for each in FEATURES), ("", "int8"), ("refined", "int8")], ids=str
)
def test_the_self_check_passes_once_and_is_remembered(triton, feature):
    q = torch.zeros(1, 1, 1, 40, dtype=torch.float16, device=triton.device)
    state = torch.get_rng_state()
    assert [selfcheck.failure("cuda", q, q, (64, 64), *feature) for _ in range(2)] == [None, None]
    assert selfcheck._failure.cache_info().misses == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_the_self_check_passes_with_the_programs_for_the_longest_inputs(triton, monkeypatch):
    tiling = backends.get("cuda").tiling
    monkeypatch.setattr(tiling, "SELECTIONS", {0: max(tiling.SELECTIONS.values())})
    q = torch.zeros(1, 1, 1, 16, dtype=torch.float16, device=triton.device)
    assert selfcheck.failure("cuda", q, q, (64, 64), "adaptive") is None


def test_explicit_keys_are_compared_once_for_each_layout(triton, monkeypatch):
    q, k, v = (x.to(triton.device) for x in random_qkv(20, 8))
    keys = ExplicitKeys(torch.arange(3, device=q.device), 3, None, q[:, :, :1, :3])
    mismatch, found = comparing.mismatch, []
    monkeypatch.setattr(comparing, "mismatch", lambda *given: found.append(mismatch(*given)))
    for each in (keys, keys, keys._replace(bias=q[..., :3])):
        backends.get("cuda").merge(q, k, v, each, None, 0.3)
    assert found == [None, None]


def test_torch_takes_over_from_a_wrong_program_for_explicit_keys(triton, monkeypatch):
    cuda, (q, k, v) = backends.get("cuda"), (x.to(triton.device) for x in random_qkv(20, 8))
    launch = cuda.explicit_keys._launch
    monkeypatch.setattr(cuda.explicit_keys, "_launch", lambda run, q, *x: launch(run, 2 * q, *x))
    given = (q, k, v, ExplicitKeys(torch.arange(3, device=q.device)), None, 0.3)
    with pytest.warns(match="torch takes over.*off by .* in merge"):
        assert torch.equal(cuda.merge(*given)[0], explicit_keys.merge(*given)[0])


def test_a_wrong_kernel_is_caught(triton, monkeypatch):
    cuda = backends.get("cuda")
    right = cuda.plan_grouped

    def wrong(*arguments):
        plan = right(*arguments)
        return plan._replace(tail=plan.tail._replace(offsets=1.1 * plan.tail.offsets))

    monkeypatch.setattr(cuda, "plan_grouped", wrong)
    q, k, v = (x.to(triton.device) for x in random_qkv(40, 8))
    with pytest.raises(SettingError, match=r"off by 0\.1 in the fitted values"):
        piecewise_attention(q, k, v, block_size=8, backend="cuda")
    portable = piecewise_attention(q, k, v, block_size=8, backend="torch")
    monkeypatch.setattr(backends, "for_device", lambda *_: "cuda")
    with pytest.warns(match="set aside"):
        assert torch.equal(piecewise_attention(q, k, v, block_size=8), portable)


def test_a_processor_stays_dense_after_a_failure_or_refuses_if_asked_for_triton(
    triton, monkeypatch
):
    from tests import tiny

    monkeypatch.setattr(backends.get("cuda"), "attend", lambda *_: 1 / 0)
    monkeypatch.setattr(backends, "for_device", lambda *_: "cuda")
    case = tiny.CASES["wan"]
    pipe = case.pipe().to(triton.device)
    dense = case.run(pipe)
    with diffattn.attach(pipe, diffattn.Piecewise(min_tokens=0)), pytest.warns(match="ZeroDiv"):
        assert torch.equal(case.run(pipe), dense)
    insisting = diffattn.Piecewise(min_tokens=0, backend="cuda")
    with diffattn.attach(pipe, insisting), pytest.raises(SettingError, match="ZeroDivisionError"):
        case.run(pipe)


def test_a_checked_kernel_compiles_in_one_graph_for_any_length(triton, monkeypatch):
    monkeypatch.setattr(comparing, "mismatch", lambda *_: "it is wrong")
    monkeypatch.setattr(backends, "for_device", lambda *_: "cuda")
    attend = functools.partial(piecewise_attention, variant="pisa", block_size=8)
    compiled = torch.compile(lambda *qkv: attend(*qkv), fullgraph=True, backend="eager")
    for tokens in (40, 50):
        qkv = [x.to(triton.device) for x in random_qkv(tokens, 8)]
        with pytest.warns(match="it is wrong"):
            assert torch.equal(compiled(*qkv), attend(*qkv))
