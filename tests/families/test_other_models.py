"""Models that diffattn has no description of, that users describe, or that it cannot reach."""

import re

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention

import diffattn
from diffattn import DiffAttnError, EntropyScale, Maps, Piecewise, Regions, Reweight, families
from tests import conformance, naive, reference, tiny
from tests.checks import check
from tests.conformance import QUICK, sparse

ALL = {"min_tokens": 0}


@pytest.fixture
def undescribed(monkeypatch):
    for name in list(families.FAMILIES):
        monkeypatch.delitem(families.FAMILIES, name)
    yield
    families.FAMILIES.clear()  # of what the test registered


@pytest.mark.parametrize("name", ["sd", "pixart"])
def test_on_an_unknown_model_a_plain_grid_is_found(name, undescribed):
    family = tiny.CASES[name], tiny.shared_pipe(name)
    check(family, [EntropyScale(), sparse()], naive.Stack(entropy_power=0.5, density=0.25), **QUICK)


@pytest.mark.parametrize("name", ["flux", "wan", "cogvideox", "hunyuan video", "qwen-image"])
def test_a_probe_finds_what_the_description_says(name, monkeypatch):
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    trained = EntropyScale(trained_tokens=torch.Size(case.trained_grid).numel())
    stack = Reweight({"cow": 3}), Regions({"horse": (0, 0, 0.5, 1)}), trained, Piecewise(0.5, **ALL)
    with diffattn.attach(pipe, *stack):
        expected = case.run(pipe, **QUICK)
    monkeypatch.delitem(families.FAMILIES, type(pipe.transformer).__name__)
    with diffattn.attach(pipe, *stack) as run:
        torch.testing.assert_close(case.run(pipe, **QUICK), expected)
    assert f"picture of {'×'.join(map(str, case.grid))} and text at keys" in str(run.report())
    with (
        diffattn.attach(pipe, EntropyScale()),
        pytest.raises(DiffAttnError, match="trained_tokens"),
    ):
        case.run(pipe)


def test_a_model_is_probed_once_for_each_shape(undescribed):
    case, pipe, passes = tiny.CASES["flux"], tiny.CASES["flux"].pipe(), []
    pipe.transformer.x_embedder.register_forward_hook(lambda *_: passes.append(None))
    with diffattn.attach(pipe, Reweight({"cow": 2})):
        for expected in (4 + 2 * 4, 2 * 4):  # two branches in each of four steps
            passes.clear()
            case.run(pipe)
            assert len(passes) == expected


@pytest.mark.parametrize(
    "processor", [Reweight({"cow": 2}), Maps([1]), EntropyScale(branch="positive")]
)
def test_text_that_cannot_be_traced_is_refused(processor, undescribed):
    case = tiny.CASES["sd3"]  # its text is put together from three encoders
    pipe = case.pipe()
    with (
        diffattn.attach(pipe, processor),
        pytest.raises(DiffAttnError, match=r"cannot be traced.* diffattn\.families\.register"),
    ):
        case.run(pipe, callback_on_step_end=lambda *_: pytest.fail("it denoised"))


def test_tokens_without_a_grid_take_words_and_sparsity_but_no_regions(undescribed):
    model = tiny.CASES["flux"].pipe().transformer
    inputs = {"hidden_states": torch.randn(1, 36, 16), "timestep": torch.ones(1)}
    inputs |= {"encoder_hidden_states": torch.randn(1, 5, model.config.joint_attention_dim)}
    inputs |= {"pooled_projections": torch.randn(1, model.config.pooled_projection_dim)}
    inputs |= {"img_ids": torch.randn(36, 3), "txt_ids": torch.zeros(5, 3)}
    inputs |= {"guidance": torch.ones(1)} if model.config.guidance_embeds else {}
    with diffattn.attach(model, Reweight({1: 2}), Piecewise(0.5, **ALL)) as run:
        run.set_step(0, 1)
        model(**inputs)
    assert "36 tokens and text at keys 0-4" in str(run.report())
    with diffattn.attach(model, Maps([1])), pytest.raises(DiffAttnError, match="picture's grid"):
        model(**inputs)


def test_the_manuals_family_of_ones_own(undescribed):
    (code,) = re.findall("```py\n(.*?)```", reference.MODELS.read_text("utf-8"), re.DOTALL)
    exec(code.replace("MyTransformer", "PixArtTransformer"), {"__name__": __name__})
    case = tiny.CASES["pixart"]
    check((case, case.pipe()), *conformance.stack_of(case, conformance.ALL_FIVE)[:2], **QUICK)
    with pytest.raises(DiffAttnError, match="subclass"):
        families.register(families.Family)


class GroupedQueries:
    def __call__(self, attn, x, **options):
        q = x.unflatten(-1, (4, -1)).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q[:, ::2], q[:, 1::2], enable_gqa=True, **options)


class Plain(torch.nn.Module):
    def __init__(self, processor):
        super().__init__()
        self.attn = Attention(8, heads=4, dim_head=2, processor=processor)

    def forward(self, x, **options):
        return self.attn.processor(self.attn, x, **options)


def test_a_plain_module_with_grouped_queries():
    model, x = Plain(GroupedQueries()), torch.randn(2, 64, 8)
    expected = model(x, scale=2**-0.5 * 1.5)
    with diffattn.attach(model, EntropyScale(trained_tokens=16, form="ssmax")):
        torch.testing.assert_close(model(x), expected)
        with pytest.raises(DiffAttnError, match="causal attention"):
            model(x, is_causal=True)


class OwnKernel:
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return hidden_states


class Fused(torch.nn.Module):
    """Stands for the blocks of a model such as Nunchaku's, which run in a kernel of their own."""

    def __init__(self, kept=None):
        super().__init__()
        self.kept = kept

    def forward(self, hidden_states, encoder_hidden_states, **_):
        return encoder_hidden_states, hidden_states


@pytest.mark.parametrize("keeps_modules", [False, True])
def test_blocks_that_are_fused_are_refused(keeps_modules):
    case = tiny.CASES["flux"]
    pipe = case.pipe()
    for blocks in (pipe.transformer.transformer_blocks, pipe.transformer.single_transformer_blocks):
        blocks[0] = Fused(blocks[0] if keeps_modules else None)
    with (
        pytest.raises(DiffAttnError, match="cannot be reached"),
        diffattn.attach(pipe, Maps("cow")),
    ):
        case.run(pipe, callback_on_step_end=lambda *_: pytest.fail("it denoised"))


def test_a_processor_with_a_kernel_of_its_own_is_refused():
    case = tiny.CASES["sd"]
    pipe = case.pipe()
    pipe.unet.set_attn_processor(OwnKernel())
    with (
        diffattn.attach(pipe, Maps("cow")),
        pytest.raises(DiffAttnError, match="intercepted: OwnKernel"),
    ):
        case.run(pipe)


def test_a_third_guidance_branch_that_we_do_not_know_is_refused():
    parts = tiny.CASES["sd"].pipe().components | {"unet": tiny.unet(in_channels=8)}
    pipe = diffusers.StableDiffusionInstructPix2PixPipeline(**parts, requires_safety_checker=False)
    with diffattn.attach(pipe, Maps("cow")), pytest.raises(DiffAttnError, match="image guidance"):
        pipe("a cow", tiny.picture(16, 16), num_inference_steps=1)
