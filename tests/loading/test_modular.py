"""Recipes on modular repositories and with guiders, against the same jobs written by hand."""

import json
import shutil
import subprocess
from pathlib import Path

import diffusers as d
import huggingface_hub
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import diffattn
from diffattn import DiffAttnError, Recipe, Reweight, compat
from diffattn.errors import ModelError
from diffattn.images.heat import as_image
from diffattn.jobs import generate
from diffattn.loading import components, offloading
from diffattn.loading.modular import ModularSpec
from diffattn.loading.pipeline_interface import interface_of
from diffattn.loading.sources import Source
from diffattn.ui.runner import Cancelled, Request, Runner
from tests import FROZEN, tiny
from tests import replicas as r
from tests.command import command, largest_difference, pixels  # noqa: F401
from tests.replicas import hub_fixture  # noqa: F401
from tests.tiny import NEGATIVE, PROMPT, modular, newer
from tests.tiny.job import assembled

INDEX = "modular_model_index.json"
WORKFLOWS = json.loads((FROZEN / "workflows-1.json").read_text())
SIZES = {"sdxl": (32, 24), "wan": (80, 48), "flux3": (112, 80)}


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    root = tmp_path_factory.mktemp("modular")
    with torch.random.fork_rng(devices=[]):
        return {name: str(modular.saved(name, root / name)) for name in SIZES}


@pytest.fixture
def job(repositories):
    def recipe(name, **settings):
        own = {"prompt": PROMPT, "model": repositories[name], "size": SIZES[name], "seed": 1}
        return Recipe(**own | {"steps": 2, "frames": 5 if name == "wan" else None} | settings)

    return recipe


@pytest.fixture
def altered(repositories, tmp_path):
    """A copy of the SDXL repository, with changes to its index."""

    def copied(**changes):
        folder = shutil.copytree(repositories["sdxl"], tmp_path / "copy")
        index = json.loads((folder / INDEX).read_text().replace(repositories["sdxl"], "gone/away"))
        (folder / INDEX).write_text(json.dumps(index | changes))
        return folder

    return copied


@pytest.fixture
def weightless(monkeypatch):
    monkeypatch.setattr(components, "load", lambda *_: pytest.fail("A part was loaded."))


def stock(folder):
    pipe = d.ModularPipeline.from_pretrained(folder)
    if "prompt_upsampler" in (blocks := pipe.blocks).sub_blocks:
        del blocks.sub_blocks["prompt_upsampler"]
        pipe = blocks.init_pipeline(folder)
    pipe.load_components()
    return pipe


def by_hand(pipe, recipe, **more):
    arguments = {"prompt": recipe.prompt, "num_inference_steps": recipe.steps, **more}
    arguments |= dict(zip(("width", "height"), recipe.size, strict=True))
    arguments |= {"negative_prompt": recipe.negative} if recipe.negative else {}
    arguments["generator"] = torch.Generator().manual_seed(recipe.seed)
    if recipe.frames:
        return pipe(output="videos", num_frames=recipe.frames, **arguments)[0]
    return pipe(output="images", **arguments)


def same(frames, others):
    return np.array_equal([*map(as_image, frames)], [*map(as_image, others)])


@pytest.mark.parametrize("name", SIZES)
def test_a_recipe_equals_the_job_by_hand_and_replays(job, tmp_path, name):
    recipe = job(name, negative=NEGATIVE, guidance=3)
    pipe, result = stock(recipe.model), recipe.run()
    assert not same(result.frames, by_hand(pipe, recipe))
    pipe.update_components(guider=d.ClassifierFreeGuidance(3))
    assert same(result.frames, by_hand(pipe, recipe))
    saved, *_ = result.save(tmp_path / f"a{result.suffix}")
    assert same(result.frames, Recipe.read(saved).run().frames)


@pytest.mark.parametrize("name", SIZES)
def test_processors_act_as_when_attached_by_hand(job, tmp_path, name):
    recipe = job(name, processors=[Reweight({"cow": 4})])
    pipe, result = stock(recipe.model), recipe.run()
    assert not same(result.frames, by_hand(pipe, recipe))
    with diffattn.attach(pipe, Reweight({"cow": 4})):
        assert same(result.frames, by_hand(pipe, recipe))
    saved, *_ = result.save(tmp_path / f"a{result.suffix}")
    assert same(result.frames, Recipe.read(saved).run().frames)


def test_the_blocks_defaults_are_stored(job):
    stored = job("sdxl").run().recipe
    assert (stored.guidance, stored.strength, stored.dtype) == (7.5, None, "float32")


def test_your_own_pipeline_is_left_as_found(job):
    recipe = job("sdxl", guidance=3, guider=":stop=0.5", scheduler="Euler")
    pipe = diffattn.load(recipe.model)
    before = pipe.components, dict(pipe.config), pipe.guider.get_state()
    result = recipe.changed(model="other").run(pipe=pipe)
    assert (pipe.components, dict(pipe.config), pipe.guider.get_state()) == before
    assert result.recipe.model == recipe.model
    assert same(result.frames, result.recipe.run().frames)


@pytest.mark.parametrize(
    ("settings", "cls", "own"),
    [
        ({"guidance": 0}, d.ClassifierFreeGuidance, {"stop": 0}),
        ({"guider": ":stop=0.5"}, d.ClassifierFreeGuidance, {"guidance_scale": 5, "stop": 0.5}),
        (
            {"guider": "tcfg", "guidance": 3},
            d.TangentialClassifierFreeGuidance,
            {"guidance_scale": 3},
        ),
        (
            {"guider": "slg:skip_layer_guidance_layers=[1],skip_layer_guidance_stop=1"},
            d.SkipLayerGuidance,
            {
                "guidance_scale": 5,
                "skip_layer_config": {"indices": [1]},
                "skip_layer_guidance_stop": 1,
            },
        ),
    ],
)
def test_guiders(job, settings, cls, own):
    recipe = job("wan", **settings)
    pipe = diffattn.load(recipe.model)
    results, plain = [recipe.run(pipe=pipe) for _ in range(2)], by_hand(pipe, recipe)
    pipe.update_components(guider=cls(**own))
    assert same(results[0].frames, by_hand(pipe, recipe))
    assert same(results[0].frames, results[1].frames)
    assert not same(results[0].frames, plain)


def test_a_second_guider_follows_only_a_guidance_that_is_given():
    classic = tiny.CASES["wan 2.2"].pipe()
    pipe = assembled(d.Wan22ModularPipeline, {**classic.config, **classic.components})
    recipe = Recipe(prompt=PROMPT, seed=1, steps=4, size=(80, 48), frames=5)
    usual, given = recipe.run(pipe=pipe), recipe.changed(guidance=5).run(pipe=pipe)
    assert (usual.recipe.guidance, usual.recipe.args) == (5, {"guidance_scale_2": 3})
    assert same(usual.frames, by_hand(pipe, recipe))
    assert same(usual.frames, usual.recipe.run(pipe=pipe).frames)
    pipe.update_components(guider_2=d.ClassifierFreeGuidance(5))
    assert same(given.frames, by_hand(pipe, recipe))
    assert not same(given.frames, usual.frames)


def test_guidance_reaches_the_guider_of_a_classic_pipeline():
    pipe = newer.NEWER["hunyuan video 1.5"].pipe()
    own = pipe.guider
    result = Recipe(prompt=PROMPT, seed=1, steps=2, size=(80, 48), frames=5, guidance=6).run(
        pipe=pipe
    )
    assert (pipe.guider, own.guidance_scale) == (own, 2)
    pipe.guider = d.ClassifierFreeGuidance(6)
    noise, sizes = torch.Generator().manual_seed(1), {"width": 80, "height": 48, "num_frames": 5}
    made = pipe(PROMPT, num_inference_steps=2, generator=noise, **sizes)
    assert same(result.frames, made.frames[0])


def test_pictures_adapters_and_parts(hub):
    assembled(d.StableDiffusionXLModularPipeline, r.sdxl().components).save_pretrained("modular")
    recipe = Recipe(
        prompt=PROMPT, seed=1, steps=4, size=(32, 32), model="modular", loras=r.LORA,
        parts={"vae": r.VAE, "controlnet": r.CONTROLNET}, control="edges.png:0.5",
        image="photo.png", strength=0.5, ip_adapter=r.IP_ADAPTER, reference="style.png:0.4",
    )  # fmt: skip
    pipe, adapter = stock("modular"), Path(r.IP_ADAPTER)
    encoder = pipe.get_component_spec("image_encoder").type_hint
    pipe.update_components(
        vae=d.AutoencoderKL.from_pretrained(r.VAE),
        controlnet=d.ControlNetModel.from_pretrained(r.CONTROLNET),
        image_encoder=encoder.from_pretrained(adapter.with_name("image_encoder")),
    )
    pipe.load_lora_weights(r.LORA)
    pipe.load_ip_adapter(str(adapter.parent), "", adapter.name)
    pipe.set_ip_adapter_scale(0.4)
    photo, edges, style = (d.utils.load_image(f"{x}.png") for x in ("photo", "edges", "style"))
    pictures = {"image": photo.resize((32, 32), 1), "control_image": edges}
    scales = {"strength": 0.5, "controlnet_conditioning_scale": 0.5}
    made = by_hand(pipe, recipe, ip_adapter_image=style, **pictures, **scales)
    assert same(recipe.run().frames, made)


def test_the_command_and_a_batch(diffattn, job):
    recipe = job("flux3", guider="tcfg", processors=[Reweight({"cow": 4})])
    options = ["--model", recipe.model, "--steps", 2, "--size", "112x80", "--seed", 1]
    use = ["--guider", "tcfg", "--use", "reweight:cow=4"]
    assert diffattn("generate", PROMPT, *options, *use, "--out", "a.png")[0] == 0
    assert np.array_equal(pixels("a.png"), recipe.run().frames[0])
    rows = [f'"{PROMPT}",tcfg,reweight:cow=4', f'"{PROMPT}",,', "a cow,,"]
    Path("a.csv").write_text("\n".join(["prompt,guider,use", *rows]))
    assert "Made 3" in diffattn("batch", "a.csv", *options, "--out", "out")[1]
    lines = Path("out/manifest.jsonl").read_text().splitlines()
    first, second, _ = (x["file"] for x in map(json.loads, lines))
    assert largest_difference("a.png", f"out/{first}") == 0
    assert np.array_equal(pixels(f"out/{second}"), job("flux3").run().frames[0])


def test_the_page_compares_shows_progress_and_cancels(job):
    recipe, said = job("sdxl", processors=[Reweight({"cow": 4})]), []
    runner = Runner([recipe.model])
    shown = runner.compare(Request(recipe), lambda _, text: said.append(text))
    assert {"Processed: 2 of 2", "Plain: 1 of 2"} <= {*said}
    assert "cow" in shown.labels()
    assert not same(shown.plain.result.frames, shown.processed.result.frames)
    request = Request(job("sdxl"), wants_maps=False)

    def cancel(share, _):
        if share > 0:
            raise Cancelled

    with pytest.raises(Cancelled):
        runner.compare(request, cancel)
    plain = runner.compare(Request(request.recipe, wants_maps=False), lambda *_: None).plain
    assert same(plain.result.frames, request.recipe.run().frames)


def test_a_video_keeps_its_sound(tmp_path):
    classic = newer.NEWER["ltx-2"].pipe()
    sizes = {"upsample_kernel_sizes": [160], "upsample_factors": [160], "hidden_channels": 8}
    classic.vocoder = d.pipelines.ltx2.LTX2Vocoder(16, **sizes).eval()
    pipe = assembled(d.LTX2ModularPipeline, classic.components)
    recipe = Recipe(prompt=PROMPT, seed=1, steps=2, size=(64, 64), frames=9, fps=12)
    recipe = recipe.changed(args={"max_sequence_length": 16})
    guider = ":spatio_temporal_guidance_blocks=[1]"
    for result in (recipe.changed(guider=guider).run(pipe=pipe), recipe.run(pipe=classic)):
        assert (len(result.sound.samples), result.sound.rate) == (2, 24_000)
    result.save(tmp_path / "a.mp4")
    probe = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", tmp_path / "a.mp4"]
    assert b"24000 Hz, stereo" in subprocess.run(probe, capture_output=True).stderr
    with pytest.warns(UserWarning, match="is silent"):
        result.save(tmp_path / "a.gif")


def test_group_offloading(job):
    pipe = diffattn.load((recipe := job("wan")).model)
    plain = generate.generate(pipe, recipe)
    offloading.place(pipe, torch.device("cpu"), "group", recipe)
    assert compat.model_hooks(pipe.transformer)
    assert same(plain.frames, generate.generate(pipe, recipe).frames)
    with pytest.raises(DiffAttnError, match="Use group"):
        offloading.check_mode("sequential", interface_of(pipe), {})


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("sdxl", {"workflow": "story:scenes=a"}, "Story needs a classic pipeline"),
        ("sdxl", {"negative": "a", "guidance": 1}, "no effect without guidance above 1"),
        ("sdxl", {"true_cfg": 2}, "takes no true_cfg"),
        ("sdxl", {"args": "guess_mode=true"}, "would ignore guess_mode"),
        ("sdxl", {"args": "guidance_scale_2=2"}, "cannot give"),
        ("sdxl", {"control": tiny.picture(8, 8)}, "needs a ControlNet"),
        ("sdxl", {"guider": "pag"}, "Cannot make the guider"),
        ("sdxl", {"guider": "pag:perturbed_guidance_layers=[0]"}, "does not fit UNet"),
        ("sdxl", {"guider": "LTX2Guidance"}, "only with each other"),
        ("sdxl", {"guider": ":guidance_scale=2"}, "follows the setting `guidance`"),
        ("sdxl", {"model": "demo:dit", "guider": "apg"}, "has no guider"),
        ("sdxl", {"model": "demo:dit", "parts": "vae=none"}, "Only a modular pipeline"),
        ("wan", {"image": tiny.picture(8, 8)}, "takes no image"),
        ("wan", {"embeddings": "a.safetensors"}, "takes no embeddings"),
        ("wan", {"guider": "SmoothedEnergyGuidance:seg_guidance_layers=0"}, "perturb nothing"),
        ("wan", {"guider": ":guidance_rescale=much"}, "cannot be 'much'"),
        ("wan", {"args": "max_sequence_length=long"}, "cannot take 'long'"),
        ("flux3", {"scheduler": "DDIM"}, "does not fit this model"),
    ],
)
def test_mistakes_are_refused_before_any_weights_load(job, weightless, name, settings, message):
    with pytest.raises(DiffAttnError, match=message):
        job(name, **settings).run()


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda each: each["name"])
def test_workflows_refuse_it_in_python_too(workflow):
    with pytest.raises(ModelError, match="needs a classic pipeline"):
        Recipe(workflow=workflow).workflow.run(d.FluxModularPipeline(), prompt=PROMPT)


def entry(library, name, **spec):
    spec = {"pretrained_model_name_or_path": "gone/away", "subfolder": "unet", **spec}
    return [None, None, {"type_hint": [library, name], **spec}]


@pytest.mark.parametrize(
    "changes",
    [
        {"_blocks_class_name": "MyBlocks"},
        {"_class_name": "MyPipeline"},
        {"unet": entry("my_module", "MyUNet")},
        {"unet": entry("transformers", "pipeline")},
        {"unet": entry("diffusers", "DiffusionPipeline")},
        {},
    ],
)
def test_code_of_its_own_is_refused(altered, weightless, changes):
    folder = altered(**changes)
    if not changes:
        blocks = {"auto_map": {"ModularPipelineBlocks": "block.Mine"}}
        (folder / "modular_config.json").write_text(json.dumps(blocks))
    with pytest.raises(ModelError, match=r"code is not run\. Upgrade diffusers or"):
        diffattn.load(folder)


def test_pickles_are_not_read_even_for_an_auto_class(altered):
    folder = altered(text_encoder=entry("transformers", "AutoModel", subfolder="text_encoder"))
    assert type(diffattn.load(folder).text_encoder).__name__.startswith("CLIPText")
    weights = folder / "text_encoder" / "model.safetensors"
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    with pytest.raises(ModelError, match=r"model\.safetensors"):
        diffattn.load(folder)


def test_a_part_may_lie_elsewhere_or_be_left_out(altered, job, repositories):
    place = {"pretrained_model_name_or_path": repositories["sdxl"]}
    folder = altered(unet=entry("diffusers", "UNet2DConditionModel", **place))
    shutil.rmtree(folder / "unet")
    recipe = job("sdxl", model=str(folder))
    assert same(recipe.run().frames, job("sdxl").run().frames)
    with pytest.raises(ModelError, match="it has no vae"):
        recipe.changed(parts="vae=none").run()


def test_a_hub_index_keeps_its_revisions_and_names_no_folder_of_yours(altered, job, monkeypatch):
    local = {"pretrained_model_name_or_path": job("sdxl").model, "subfolder": "vae"}
    folder = altered(
        unet=entry("diffusers", "UNet2DConditionModel", revision="v2", variant="fp16"),
        vae=entry("diffusers", "AutoencoderKL", **local),
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: folder / name)
    found = ModularSpec.read("owner/name", Source("owner/name")).own
    assert found["unet"][1:] == (Source("gone/away", "unet"), None, "v2", "fp16")
    assert found["vae"].source == Source("owner/name", "vae")


def test_a_prompt_upsampler_is_loaded_unless_left_out(job, tmp_path):
    folder = shutil.copytree(job("flux3").model, tmp_path / "copy")
    index = json.loads((folder / INDEX).read_text())
    more = {"prompt_upsampler": "text_encoder", "prompt_upsampler_processor": "tokenizer"}
    (folder / INDEX).write_text(json.dumps(index | {k: index[x] for k, x in more.items()}))
    assert "prompt_upsampler" in diffattn.load(folder).blocks.sub_blocks
    recipe = job("flux3", model=str(folder), parts="prompt_upsampler=none")
    assert same(recipe.run().frames, job("flux3").run().frames)


def test_a_repository_with_both_indexes_is_classic(altered):
    tiny.CASES["sdxl"].pipe().save_pretrained(folder := altered())
    assert type(diffattn.load(folder)) is d.StableDiffusionXLPipeline
