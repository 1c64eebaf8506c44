"""Faults that users meet in similar tools, where no other file guards against them."""

from dataclasses import replace

import pytest
import torch

import diffattn
from diffattn import DiffAttnError, Maps, Reweight
from diffattn.core.executor.execute import execute
from diffattn.extend import AttentionInputs, Bias, Gain, Kernel
from diffattn.kernels import piecewise_attention
from tests import conformance, naive, tiny
from tests.checks import check
from tests.conformance import ALL_FIVE, QUICK
from tests.core.test_features import ip_adapter


def test_maps_work_on_embeddings_of_two_windows():
    case, pipe, maps = tiny.CASES["sd"], tiny.shared_pipe("sd"), Maps([90, tuple(range(154))])
    embeddings = {f"{x}prompt_embeds": torch.randn(1, 154, 16) for x in ("", "negative_")}
    with diffattn.attach(pipe, maps):
        case.run(pipe, None, negative_prompt=None, **embeddings, **QUICK)
    assert 0 < maps[90].mean() < 0.1
    torch.testing.assert_close(maps[tuple(range(154))], torch.ones(1, 8, 12))


@pytest.mark.parametrize("branch", ["positive", "negative"])
def test_a_long_prompt_beside_an_empty_one(branch):
    case, pipe = tiny.CASES["sdxl"], tiny.shared_pipe("sdxl")
    prompts = ["a cow " + "and a " * 50 + "cat", ""][:: 1 if branch == "positive" else -1]
    arguments = {"prompt": prompts[0], "negative_prompt": prompts[1], **QUICK}
    with diffattn.attach(pipe, Reweight({"cow": 9}, branch=branch), chunks=False):
        edited = case.run(pipe, **arguments)
    assert not torch.allclose(edited, case.run(pipe, **arguments))
    with (
        diffattn.attach(pipe, Maps("cat", branch=branch), chunks=False),
        pytest.raises(DiffAttnError, match="14 tokens"),
    ):
        case.run(pipe, **arguments)


def test_a_words_share_rises_with_its_weight_on_a_model_that_normalises_its_text():
    case, pipe, shares = tiny.CASES["qwen-image"], tiny.shared_pipe("qwen-image"), []
    for weight in (0, 0.5, 1, 2):
        with diffattn.attach(
            pipe, Reweight({"cow": weight}), maps := Maps("cow", layers=0, during=(0, 0.1))
        ):
            case.run(pipe, **QUICK)
        shares.append(maps["cow"])
    assert not shares[0].any()
    assert (torch.stack(shares).diff(dim=0) > 0).all()


@pytest.mark.parametrize(
    ("name", "height", "width", "grid"),
    [
        ("sd", 40, 24, (1, 20, 12)),
        ("sd", 8, 32, (1, 4, 16)),
        ("flux", 24, 96, (1, 6, 24)),
        ("flux", 4, 44, (1, 1, 11)),
    ],
)
def test_any_picture_size(name, height, width, grid):
    case = replace(tiny.CASES[name], grid=grid)
    processors, reference, _ = conformance.stack_of(case, [n for n in ALL_FIVE if n != "Piecewise"])
    check(
        (case, tiny.shared_pipe(name)), processors, reference, height=height, width=width, **QUICK
    )


def test_a_grid_that_does_not_halve_evenly():
    pipe, maps = tiny.shared_pipe("sd"), Maps("cow", layers="mid_block")
    with diffattn.attach(pipe, maps):
        tiny.CASES["sd"].run(pipe, latents=torch.randn(1, 4, 7, 9), **QUICK)
    assert maps["cow"].shape == (1, 4, 5)


def test_an_adapters_scale_still_matters_while_attached():
    case = tiny.CASES["sd"]
    pipe = case.pipe()
    arguments = ip_adapter(pipe) | QUICK
    with diffattn.attach(pipe, Reweight({"cow": 5})):
        with_adapter = case.run(pipe, **arguments)
        pipe.set_ip_adapter_scale(0)
        without = case.run(pipe, **arguments)
        pipe.unload_ip_adapter()
        torch.testing.assert_close(case.run(pipe, **QUICK), without)
    assert not torch.allclose(with_adapter, without)


@pytest.mark.parametrize("dim", [8, 40, 72, 80, 160])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_odd_head_sizes(dim, is_sparse):
    q, k, v = torch.randn(3, 1, 2, 70, dim)

    def kernel(q, k, v, key_mask, scale):
        return piecewise_attention(q, k, v, 1, key_mask=key_mask, scale=scale, return_lse=True)

    edits = [Bias((3,), torch.ones(1)), Gain((3,), torch.tensor([2.0]))]
    out, *_ = execute(
        AttentionInputs(q, k, v, None, dim**-0.5, None), edits + [Kernel(kernel, "", 1)] * is_sparse
    )
    logits = q.double() @ k.double().mT / dim**0.5
    logits[..., 3] = 2 * logits[..., 3] + 1
    torch.testing.assert_close(out, (logits.softmax(-1) @ v.double()).float())


def test_a_word_that_the_pipeline_cleans_away_is_reported():
    pytest.importorskip("bs4")
    case, pipe = tiny.CASES["pixart sigma"], tiny.shared_pipe("pixart sigma")
    messy = "A <b>spotted</b> COW www.example.com and a horse"
    with diffattn.attach(pipe, Reweight({"cow": 5, "horse": 0})):
        cleaned = case.run(pipe, messy, **QUICK)
    expected = naive.run(
        case, pipe, naive.Stack({"cow": 5, "horse": 0}), "a spotted cow and a horse", **QUICK
    )[0]
    torch.testing.assert_close(cleaned, expected, atol=1e-4, rtol=0)
    with (
        diffattn.attach(pipe, Maps("example")),
        pytest.raises(DiffAttnError, match="cleans 'example'"),
    ):
        case.run(pipe, messy)
