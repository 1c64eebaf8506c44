"""diffusers' own features, by their names in a recipe."""

import copy
import shlex
from pathlib import Path

import diffusers as d
import numpy as np
import pytest
import torch
from PIL import Image

import diffattn
from diffattn import DiffAttnError, Maps, Recipe
from diffattn.jobs import generate, preparing
from diffattn.loading import components, offloading, pipelines, schedulers
from diffattn.ui import code_export
from tests import replicas as r
from tests import tiny
from tests.command import command, pixels  # noqa: F401
from tests.replicas import hub_fixture  # noqa: F401
from tests.tiny import PROMPT

QUICK = Recipe(prompt=PROMPT, seed=1, steps=3, size=(32, 32))
GUIDED = {
    "model": r.SDXL,
    "parts": {"controlnet": r.CONTROLNET, "vae": r.VAE},
    "control": "edges.png:0.6",
    "ip_adapter": r.IP_ADAPTER,
    "reference": "style.png:0.4",
    "scheduler": "Euler a",
    "args": {"prompt_2": "apples, 2", "clip_skip": 1},
}


def difference(a, b):
    return np.abs(np.array(a.frames, int) - np.array(b.frames)).max()


@pytest.mark.parametrize(
    ("own", "text", "cls", "settings"),
    [
        (r.sdxl, "dpm++ 2m karras", d.DPMSolverMultistepScheduler, {"use_karras_sigmas": True}),
        (r.sdxl, "DDIMScheduler:clip_sample=False", d.DDIMScheduler, {"beta_end": 0.012}),
        (r.sdxl, ":timestep_spacing=trailing", d.EulerDiscreteScheduler, {"steps_offset": 1}),
        (
            tiny.pipelines.sd,
            "DPM++ 2M",
            d.DPMSolverMultistepScheduler,
            {"timestep_spacing": "linspace"},
        ),
        (r.z_image, ":shift=5", d.FlowMatchEulerDiscreteScheduler, {"shift": 5}),
        (r.z_image, "UniPC", d.UniPCMultistepScheduler, {"flow_shift": 3}),
        (r.z_image, "Euler", d.FlowMatchEulerDiscreteScheduler, {"shift": 3}),
        (r.wan_5b, ":shift=8", d.UniPCMultistepScheduler, {"flow_shift": 8}),
        (r.wan_5b, "Euler", d.FlowMatchEulerDiscreteScheduler, {"shift": 5}),
    ],
)
def test_a_scheduler_starts_from_the_models_own(own, text, cls, settings):
    made = schedulers.scheduler_for(Recipe(scheduler=text), own().scheduler)
    assert type(made) is cls
    assert settings.items() <= made.config.items()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scheduler": "DPM++ 2M Karas"}, "DPM.. 2M Karras"),
        ({"scheduler": "Euler:spacing=trailing"}, "timestep_spacing"),
        ({"scheduler": "Euler:timestep_spacing=tailing"}, "tailing"),
        ({"scheduler": "FlowMatchEulerDiscreteScheduler"}, "no flow"),
        ({"model": r.FLUX, "scheduler": "DDIM"}, "a flow"),
        ({"model": "demo:unet", "scheduler": "Euler a"}, "prediction is 'sample'"),
        ({"model": r.FLUX, "scheduler": "DPM++ 2M Karras"}, 'not fit.*Choose from "Euler"'),
        ({"model": r.QWEN, "scheduler": "DPM++ 2M"}, "schedule that it cannot follow"),
        ({"model": r.FLUX, "scheduler": "UniPC", "image": "photo.png"}, "start from a picture"),
        ({"scheduler": "DDIMInverseScheduler"}, "does not remove the noise"),
        ({"model": r.FLUX, "scheduler": ":shift=5"}, "use_dynamic_shifting=false"),
        ({"args": "clipskip=2"}, "clip_skip"),
        ({"args": "clip_skip=two"}, "cannot take 'two'"),
        ({"args": "clip_skip"}, "NAME=VALUE"),
        ({"args": "num_inference_steps=2"}, "`steps`"),
        ({"args": "output_type=latent"}, "cannot give"),
        ({"model": r.WAN_5B, "image": "photo.png", "args": "last_image=no.png"}, "no.png"),
        ({"strength": 0.5}, "`image`"),
        ({"image": "photo.png", "strength": 0.1}, "no step"),
        ({"model": r.FLUX, "negative": "dark", "true_cfg": 1}, "no effect"),
        ({"parts": f"vea={r.VAE}"}, "vae"),
        ({"parts": "vae=./nowhere"}, "no vae"),
        ({"parts": f"vae={r.CONTROLNET}"}, "no vae"),
        ({"parts": f"unet={r.VAE}"}, "no unet"),
        ({"parts": f"controlnet={r.VAE}", "control": "edges.png"}, "no controlnet"),
        ({"parts": f"controlnet={r.CONTROLNET}"}, "`control`"),
        ({"control": "edges.png"}, "--part controlnet"),
        ({**GUIDED, "control": "no.png"}, "no.png"),
        ({"ip_adapter": r.IP_ADAPTER}, "`reference`"),
        ({"base": r.FLUX}, "single file"),
        ({"loras": f"{r.LORA}@transformer"}, "unet"),
        ({"loras": "absent.safetensors"}, "no LoRA"),
        ({"quantize": "nf5"}, "nf4"),
        ({"quantize": "nf4@tokenizer"}, "no weights"),
        ({"model": r.GGUF, "base": r.FLUX, "quantize": "nf4"}, "already"),
        ({"cache": "firstbloc"}, "first-block"),
        ({"model": r.WAN_5B, "cache": "taylorseer"}, "nothing to skip"),
        ({"parts": f"vae={r.WAN_5B}"}, "no vae"),
        ({"cache": "first-block"}, "no cache for UNet"),
        ({"model": r.FLUX, "cache": "first-block:threshold=low"}, "number"),
        ({"model": r.FLUX, "cache": "mag"}, "mag_ratios"),
        ({"model": r.FLUX, "cache": "first-block", "processors": "nag:dark"}, "NAG.*first-block"),
        ({"attention": "flsh"}, "flash"),
        ({"model": r.FLUX, "attention": "sage"}, "sageattention"),
        ({"model": r.FLUX, "attention": "flash_hub"}, "downloads its code"),
        *(
            ({key: name, "reference": "style.png" if key == "ip_adapter" else None}, "Pickled")
            for key, name in {
                "model": "a/b/model.ckpt",
                "parts": "vae=a/b/vae.pt",
                "loras": "a/b/pytorch_lora_weights.bin",
                "ip_adapter": "h94/IP-Adapter/models/ip-adapter_sd15.bin",
            }.items()
        ),
    ],
)
def test_a_mistake_is_refused_before_any_weights_load(settings, message, hub, monkeypatch):
    monkeypatch.setattr(pipelines, "build", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(DiffAttnError, match=message):
        QUICK.changed(**{"model": r.SDXL} | settings).run("cpu")


def test_a_folder_of_pickles_is_no_part(hub):
    tiny.pipelines.vae().save_pretrained("old", safe_serialization=False)
    with pytest.raises(DiffAttnError, match="safetensors"):
        QUICK.changed(model=r.SDXL, parts="vae=old").run("cpu")


def test_the_command_and_a_batch_row_make_the_recipes_picture(diffattn, hub):
    recipe = QUICK.changed(**GUIDED)
    expected = recipe.run("cpu").frames[0]
    _, *words = shlex.split(code_export.as_command(recipe).replace("\\\n", ""))
    assert diffattn(*words, "--out", "flags.png")[0] == 0
    assert np.array_equal(pixels("flags.png"), expected)
    Path("jobs.csv").write_text(
        "Prompt,Seed,Steps,Size,Model,Parts,Control,IP-Adapter,Reference,Sampler,Args\n"
        f"{PROMPT},1,3,32x32,{r.SDXL},controlnet={r.CONTROLNET}; vae={r.VAE},edges.png:0.6,"
        f'{r.IP_ADAPTER},style.png:0.4,Euler a,"prompt_2=apples, 2; clip_skip=1"\n'
    )
    assert diffattn("batch", "jobs.csv", "--out", "made")[0] == 0
    assert np.array_equal(pixels(*Path("made").glob("*.png")), expected)


@pytest.mark.parametrize("suffix", [".jpg", ".JPEG", ".webp"])
@pytest.mark.parametrize("negative", ["größe 猫", "猫 " * 9000], ids=["short", "long"])
def test_other_picture_formats_hold_the_recipe(suffix, negative, tmp_path):
    result = Recipe(prompt="a red circle", negative=negative, steps=2, chunks=False).run("cpu")
    (file,) = result.save(tmp_path / f"made{suffix}")[:1]
    assert Image.open(file).format == Image.registered_extensions()[suffix.lower()]
    assert Recipe.read(file) == result.recipe


@pytest.fixture
def bitsandbytes_anywhere(monkeypatch):
    """It runs on a CPU, though diffusers asks for a GPU."""
    from diffusers.quantizers.bitsandbytes import bnb_quantizer as bnb

    monkeypatch.setattr(components, "check_quantisable", lambda *_: None)
    for cls in (bnb.BnB4BitDiffusersQuantizer, bnb.BnB8BitDiffusersQuantizer):
        monkeypatch.setattr(cls, "validate_environment", lambda *_, **__: None)
        monkeypatch.setattr(cls, "update_device_map", lambda *_: {"": "cpu"})


@pytest.mark.parametrize("method", ["nf4", "fp4", "int8", "fp8"])
def test_processors_act_on_quantised_weights(method, hub, bitsandbytes_anywhere):
    recipe = QUICK.changed(model=r.FLUX, processors="reweight:cow=30")
    pipe = preparing.load_for(quantised := recipe.changed(quantize=method), "cpu")
    assert pipe.transformer.transformer_blocks[0].attn.to_q.weight.element_size() == 1
    made = generate.generate(pipe, quantised)
    assert made.recipe.dtype == "float32"
    assert made.frames != generate.generate(pipe, quantised.changed(processors=())).frames


def test_4_bit_layers_of_any_shape_run_where_bitsandbytes_repacks(
    hub, bitsandbytes_anywhere, monkeypatch
):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    pipe = preparing.load_for(QUICK.changed(model=r.FLUX, quantize="nf4"), "cpu")
    layer = pipe.transformer.transformer_blocks[0].attn.to_q
    assert layer.in_features % 64
    assert layer(torch.ones(2, layer.in_features)).isfinite().all()


def test_a_backend_and_group_offloading_leave_the_picture(hub):
    recipe = QUICK.changed(model=r.FLUX, processors=["reweight:cow=30", "nag:dark"])
    pipe = preparing.load_for(recipe, "cpu")
    expected = generate.generate(pipe, recipe)
    offloading.place(pipe, torch.device("cpu"), "group", recipe)
    assert difference(generate.generate(pipe, recipe.changed(attention="flex")), expected) <= 1


def test_compiling_leaves_the_picture(monkeypatch):
    graphs, compiled = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **_: compiled(f, backend=backend))
    recipe = Recipe(model="demo:flux", prompt="a (red:2) circle", seed=1, steps=2)
    assert difference(recipe.run("cpu", compile=True), recipe.run("cpu")) <= 1
    assert graphs


CACHES = [
    "first-block:threshold=1e9",
    'taylorseer:cache_interval=2,disable_cache_before_step=2,cache_identifiers=[".*attn1"]',
    "pyramid:spatial_attention_block_skip_range=2",
    "mag:threshold=1e8,mag_ratios=[1,1,1,1,1,1,1,1]",
]


@pytest.mark.parametrize("cache", CACHES)
def test_a_cache_upsets_no_steps_or_maps(cache):
    pipe, maps = diffattn.load("demo:video", "cpu"), Maps(["red", "circle"])
    stack = ["piecewise", "reweight:red=2,during=[0.5,1]", maps]
    recipe = Recipe(prompt="a red circle moves left", seed=1, steps=8, processors=stack)
    whole, whole_map = recipe.run(pipe=pipe), maps["circle"]
    cached = recipe.changed(cache=cache).run(pipe=pipe)
    calls = [sum(x.report.entries[2].backends.values()) for x in (cached, whole)]
    assert calls[0] < calls[1]
    assert cached.frames != whole.frames
    assert set(cached.report.entries[1].steps) <= {4, 5, 6, 7}
    if "1e9" in cache:  # only the first step runs whole
        first = Maps(["circle"], during=(0, 1 / 8))
        recipe.changed(processors=[first]).run(pipe=pipe)
        torch.testing.assert_close(maps["circle"], first["circle"])
    else:
        assert 0.7 < maps["circle"].mean() / whole_map.mean() < 1.4
    assert recipe.changed(cache=cache).run(pipe=pipe).frames == cached.frames
    assert recipe.run(pipe=pipe).frames == whole.frames


def test_a_users_pipeline_is_left_as_it_was(hub):
    pipe = d.StableDiffusionXLPipeline.from_pretrained(r.SDXL)
    before = (dict(pipe.components), pipe.unet.attn_processors, copy.deepcopy(pipe.unet))
    settings = {"loras": f"{r.LORA}:0.5", "scheduler": "DDIM", "image": "photo.png", "strength": 1}
    recipe = QUICK.changed(processors="reweight:cow=3", **settings)
    result = recipe.run(pipe=pipe)
    assert (pipe.components, pipe.unet.attn_processors) == before[:2]
    torch.testing.assert_close(pipe.unet.state_dict(), before[2].state_dict())
    assert result.recipe.run("cpu").frames == result.frames
    with pytest.raises(DiffAttnError, match="`parts` says how to build"):
        recipe.changed(parts=f"vae={r.VAE}").run(pipe=pipe)


def test_a_users_own_lora_stays_active(hub):
    pipe = d.StableDiffusionXLPipeline.from_pretrained(r.SDXL)
    pipe.load_lora_weights(Path(r.LORA).parent, weight_name=Path(r.LORA).name, adapter_name="own")
    before = QUICK.run(pipe=pipe)
    twice = QUICK.changed(loras=r.LORA).run(pipe=pipe)
    assert difference(twice, QUICK.changed(model=r.SDXL, loras=f"{r.LORA}:2").run("cpu")) <= 1
    assert QUICK.run(pipe=pipe).frames == before.frames
    assert pipe.get_list_adapters() == {"unet": ["own"]}


def test_another_librarys_cache_is_refused_as_diffusers_own_are():
    case, pipe = tiny.CASES["flux"], tiny.CASES["flux"].pipe()
    pipe.transformer._is_cached = True  # the mark that cache_dit.enable_cache leaves
    with diffattn.attach(pipe, diffattn.NAG("dark")), pytest.raises(DiffAttnError, match="cache"):
        case.run(pipe)
