"""Beside adapters and speed-ups, each switched on before attaching and after."""

from dataclasses import replace

import accelerate
import diffusers
import peft
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig, apply_group_offloading
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0

import diffattn
from diffattn import DeLeak, DiffAttnError, EntropyScale, Maps, Reweight
from tests import conformance, naive, tiny
from tests.checks import attached, before_and_after, check, distance
from tests.conformance import ALL_FIVE, QUICK


def lora(pipe):
    torch.manual_seed(1)
    settings = peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    tiny.denoiser(pipe).add_adapter(settings)
    name = "cross_attention_kwargs" if hasattr(pipe, "unet") else "joint_attention_kwargs"
    return {name: {"scale": 0.5}}


def ip_adapter(pipe):
    torch.manual_seed(1)
    is_unet = hasattr(pipe, "unet")
    shapes = {"weight": (16, 16)} if is_unet else {"weight": (16, 16), "bias": (16,)}
    adapter = {
        f"{n}.to_{x}_ip.{part}": torch.randn(shape) / 4
        for n in range(16)
        for x in "kv"
        for part, shape in shapes.items()
    }
    projection = {"proj.weight": torch.randn(64, 8), "proj.bias": torch.zeros(64)}
    projection |= {"norm.weight": torch.ones(16), "norm.bias": torch.zeros(16)}
    tiny.denoiser(pipe)._load_ip_adapter_weights(
        [{"image_proj": projection, "ip_adapter": adapter}]
    )
    pipe.set_ip_adapter_scale(0.7)
    if is_unet:
        return {"ip_adapter_image_embeds": [torch.randn(2, 1, 8)]}
    return {f"{x}ip_adapter_image_embeds": [torch.randn(1, 1, 8)] for x in ("", "negative_")}


def textual_inversion(pipe):
    torch.manual_seed(1)
    pipe.text_encoder.resize_token_embeddings(len(pipe.tokenizer))
    pipe.load_textual_inversion({"<toy>": torch.randn(2, 16)})
    return {"prompt": f"{tiny.PROMPT} <toy>"}


def heun(pipe):
    pipe.scheduler = diffusers.HeunDiscreteScheduler(beta_end=0.002)


def bitsandbytes_weights(pipe):
    bnb = pytest.importorskip("bitsandbytes")
    for layer, name, linear in projections(pipe):
        quantised = bnb.nn.Linear4bit(16, 16, quant_type="nf4", compute_dtype=torch.float32)
        quantised.load_state_dict(linear.state_dict())
        setattr(layer, name, quantised.to("cpu"))


def gguf_weights(pipe):
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    kind = gguf.GGMLQuantizationType.Q8_0
    for layer, name, linear in projections(pipe):
        quantised = GGUFLinear(32, 32, compute_dtype=torch.float32)
        blocks = torch.from_numpy(gguf.quantize(linear.weight.numpy(), kind))
        quantised.weight = GGUFParameter(blocks, quant_type=kind)
        setattr(layer, name, quantised)


def projections(pipe):
    layers = naive.attention_modules(tiny.denoiser(pipe))
    return [(each, name, getattr(each, name)) for _, each in layers for name in ("to_q", "to_k")]


@before_and_after
@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("sd", lora),
        ("flux", lora),
        ("sd", ip_adapter),
        ("flux", ip_adapter),
        ("sd", textual_inversion),
        ("flux", bitsandbytes_weights),
        ("cogvideox", gguf_weights),
    ],
)
def test_features_that_change_the_picture_keep_their_effect(name, feature, is_first):
    case = tiny.CASES[name]
    pipe, (processors, reference, _) = case.pipe(), conformance.stack_of(case, ALL_FIVE)
    with attached(pipe, processors, feature, is_first) as (_, arguments):
        results = [case.run(pipe, **arguments) for _ in range(2)]
    assert torch.equal(*results)
    assert distance(results[0], naive.run(case, pipe, reference, **arguments)[0]) < 5e-5
    without = naive.run(case, tiny.shared_pipe(name), reference, **QUICK)[0]
    assert distance(results[0], without) > 2e-4
    alone = case.run(pipe, **arguments)
    with diffattn.attach(pipe, Reweight({"cow": 1}), Maps("cow")):
        assert torch.equal(case.run(pipe, **arguments), alone)


class Subclassed(AttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


def sequential_offloading(pipe):
    # What enable_sequential_cpu_offload does; that itself cannot run with the CPU as its device.
    for part in (pipe.transformer, pipe.text_encoder_2):
        accelerate.cpu_offload(part, torch.device("cpu"))


def group_offloading(pipe):
    cpu = torch.device("cpu")
    apply_group_offloading(tiny.denoiser(pipe), cpu, cpu, "leaf_level")


def processors_of(pipe):
    return [module.processor for _, module in naive.attention_modules(tiny.denoiser(pipe))]


@before_and_after
@pytest.mark.parametrize(
    ("name", "feature"),
    [
        pytest.param("sd", lambda pipe: pipe.fuse_qkv_projections(), id="fused sd"),
        pytest.param("flux", lambda pipe: pipe.transformer.fuse_qkv_projections(), id="fused flux"),
        pytest.param("sd", lambda pipe: pipe.enable_attention_slicing(1), id="slicing"),
        pytest.param("sd", lambda pipe: pipe.unet.set_attn_processor(AttnProcessor()), id="legacy"),
        pytest.param("sd", lambda pipe: pipe.unet.set_attn_processor(Subclassed()), id="subclass"),
        pytest.param(
            "wan", lambda pipe: pipe.enable_model_cpu_offload(device="cpu"), id="model offload"
        ),
        ("flux", sequential_offloading),
        ("flux", group_offloading),
    ],
)
def test_features_that_only_change_the_cost_leave_the_result(name, feature, is_first):
    case = tiny.CASES[name]
    pipe, processors = case.pipe(), conformance.stack_of(case, ALL_FIVE)[0]
    with diffattn.attach(pipe, *processors):
        expected = case.run(pipe, **QUICK)
    with attached(pipe, processors, feature, is_first) as (_, arguments):
        theirs = processors_of(pipe)
        assert distance(case.run(pipe, **arguments), expected) < 5e-5
    assert processors_of(pipe) == theirs
    plain = case.run(tiny.shared_pipe(name), **QUICK)
    assert distance(case.run(pipe, **QUICK), plain) < 5e-5


def test_slicing_stays_on_where_no_processor_is_active():
    case = tiny.CASES["sd"]
    pipe = case.pipe()
    pipe.enable_attention_slicing(1)

    def first_step():
        kept = []
        case.run(pipe, callback_on_step_end=lambda *args: kept.append(args[-1]["latents"]) or {})
        return kept[0]

    sliced = first_step()
    with diffattn.attach(pipe, Reweight({"cow": 5}, during=(0.5, 1))) as run:
        assert torch.equal(first_step(), sliced)
    assert "ran SDPA in place of SlicedAttnProcessor" in str(run.report())


@before_and_after
def test_a_chosen_backend_serves_where_it_can_and_is_reported_where_not(is_first, monkeypatch):
    registry = diffusers.models.attention_dispatch._AttentionBackendRegistry
    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)  # it gets set too
    case = tiny.CASES["flux"]
    pipe = case.pipe()
    stack = [
        EntropyScale(),
        Reweight({"cow": 5}),
        DeLeak(["cow", "horse"], preset="compact", layers=1),
        Maps("cow"),
    ]
    with diffattn.attach(pipe, *stack):
        expected, expected_map = case.run(pipe, **QUICK), stack[-1]["cow"]

    def choose(pipe):
        pipe.transformer.set_attention_backend("_native_math")

    with attached(pipe, stack, choose, is_first) as (run, arguments):
        assert distance(case.run(pipe, **arguments), expected) < 5e-5
    torch.testing.assert_close(stack[-1]["cow"], expected_map)
    _, reweight, deleak, _ = run.report().entries
    assert reweight.backends == {"stock": 2, "sdpa + key split": 2}
    assert "set the '_native_math' attention backend aside" in deleak.notes
    assert {each._attention_backend for each in processors_of(pipe)} == {"_native_math"}


@before_and_after
def test_a_cache_skips_blocks_and_the_report_says_so(is_first):
    case = tiny.CASES["flux"]
    pipe = case.pipe()

    def cache(pipe):
        pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=1e9))

    with attached(pipe, [Reweight({"cow": 5})], cache, is_first) as (run, arguments):
        actual = case.run(pipe, **arguments)
    expected = naive.run(case, pipe, naive.Stack({"cow": 5}), **QUICK)[0]
    assert distance(actual, expected) < distance(case.run(pipe, **QUICK), expected) / 20
    (entry,) = run.report().entries
    assert sum(entry.backends.values()) == 2 + 1
    assert "a cache is on" in entry.notes[0]


@before_and_after
def test_a_sampler_of_two_evaluations_switches_once(is_first):
    case = tiny.CASES["sd"]
    pipe = case.pipe()
    with attached(pipe, [Reweight({"cow": 5}, during=(0, 0.5))], heun, is_first) as (run, _):
        case.run(pipe)
    (entry,) = run.report().entries
    assert (entry.steps, sum(entry.backends.values())) == ((0, 1), 4 * len(entry.layers))


@before_and_after
def test_from_pipe_gives_a_pipeline_with_processors_of_its_own(is_first):
    case, image_case = tiny.CASES["sd"], tiny.CASES["sd img2img"]
    pipe, twins = case.pipe(), []

    def convert(pipe):
        twins.append(diffusers.AutoPipelineForImage2Image.from_pipe(pipe))

    with attached(pipe, [Reweight({"horse": 9})], convert, is_first):
        stock = image_case.run(tiny.shared_pipe("sd img2img"), **QUICK)
        assert torch.equal(image_case.run(twins[0], **QUICK), stock)
        check((image_case, twins[0]), [Reweight({"cow": 5})], naive.Stack({"cow": 5}), **QUICK)


@before_and_after
@pytest.mark.parametrize(("guidance", "parts"), [(2.0, "-+p"), (1.0, "+p")])
def test_each_row_of_perturbed_attention_guidance_gets_its_role(is_first, guidance, parts):
    case = replace(tiny.CASES["sd"], evaluations=(parts,))
    pipe = diffusers.StableDiffusionPAGPipeline.from_pipe(case.pipe(), pag_applied_layers="up")
    processors, reference, _ = conformance.stack_of(case, ["Reweight", "DeLeak", "Maps"])

    def choose(pipe):
        pipe.set_pag_applied_layers("mid")
        return {"guidance_scale": guidance}

    with attached(pipe, processors, choose, is_first) as (_, arguments):
        actual = case.run(pipe, **arguments)
    only_cross = replace(case, kinds=(("attn2$", "cross"),))
    expected, maps = naive.run(only_cross, pipe, reference, **arguments)
    assert distance(actual, expected) < 5e-5
    torch.testing.assert_close(processors[-1]["cow"], maps["cow"][:, 0].float())


def test_layers_that_perturbed_attention_guidance_holds_are_reported():
    case = tiny.CASES["sd"]
    pipe = diffusers.StableDiffusionPAGPipeline.from_pipe(case.pipe(), pag_applied_layers="mid")
    stock = processors_of(pipe)
    with diffattn.attach(pipe, EntropyScale()) as run, pytest.warns(match="PAG.* are not edited"):
        case.run(pipe, **QUICK)
    assert [name[:2] for name in run.report().entries[0].layers] == ["do", "up", "up"]
    assert processors_of(pipe) == stock


@before_and_after
def test_embeddings_from_compel_take_their_text_or_positions(is_first):
    compel = pytest.importorskip("compel")
    case = tiny.CASES["sd"]
    pipe = case.pipe()

    def embed(pipe):
        return {"prompt_embeds": compel.CompelForSD(pipe)("a spotted++ cow and a horse").embeds}

    with attached(pipe, [Reweight({"cow": 5})], embed, is_first) as (_, arguments):
        by_text = case.run(pipe, "a spotted cow and a horse", **arguments)
        with pytest.raises(DiffAttnError, match="Pass their text as `prompt`"):
            case.run(pipe, None, **arguments)
        with pytest.raises(DiffAttnError, match="longer than the text encoder's window"):
            case.run(pipe, "a cow " * 20, **arguments)
    with diffattn.attach(pipe, Reweight({3: 5})):
        assert torch.equal(case.run(pipe, None, **arguments), by_text)
    assert not torch.allclose(case.run(pipe, None, **arguments), by_text)


def test_a_controlnet_is_not_edited_and_the_report_says_so():
    pipe = tiny.shared_pipe("sd controlnet")
    with diffattn.attach(pipe, Reweight({"cow": 5})) as run:
        tiny.CASES["sd controlnet"].run(pipe, **QUICK)
    assert "the ControlNet's own attention is not edited" in str(run.report())


def test_guidance_that_stops_in_the_middle_of_a_run():
    case = tiny.CASES["z-image"]
    pipe, maps = tiny.shared_pipe("z-image"), Maps("cow")
    with diffattn.attach(pipe, Reweight({"dark": 5}, branch="negative"), maps) as run:
        case.run(pipe, cfg_truncation=0.1, **QUICK)
    assert [entry.steps for entry in run.report().entries] == [(0,), (0, 1)]
    assert maps["cow"].shape == (1, 5, 7)


def test_either_of_two_denoisers_can_be_chosen():
    pipe = tiny.shared_pipe("wan 2.2")
    stack = [
        Reweight({"cow": 2}, layers="transformer_2"),
        Reweight({"horse": 2}, layers="blocks.0"),
    ]
    with diffattn.attach(pipe, *stack) as run:
        tiny.CASES["wan 2.2"].run(pipe)
    late, first_blocks = run.report().entries
    assert (late.steps, len(late.layers)) == ((2, 3), 2)
    assert first_blocks.layers == ("transformer.blocks.0.attn2", "transformer_2.blocks.0.attn2")
