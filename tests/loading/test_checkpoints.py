"""Published checkpoints load and run as their makers say. These are replicas."""

import json
import shutil
import warnings
from pathlib import Path

import diffusers as d
import httpx2
import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch
import transformers as t
from huggingface_hub.errors import GatedRepoError

import diffattn
from diffattn import DiffAttnError, Recipe, Reweight
from diffattn.families import published
from diffattn.jobs import arguments, generate, preparing
from diffattn.loading import sources
from diffattn.loading.pipeline_interface import interface_of
from diffattn.loading.pipelines import _guess_base_repo
from tests import replicas as r
from tests import tiny
from tests.replicas import hub_fixture, layouts  # noqa: F401
from tests.tiny import PROMPT, pipelines, text

QUICK = Recipe(prompt=PROMPT, seed=1, steps=2, size=(32, 32))
BFL, WAN = "black-forest-labs/FLUX.", "Wan-AI/Wan2."


def defaults(pipe, **settings):
    return arguments.with_defaults(interface_of(pipe), Recipe(prompt=PROMPT, **settings))


def reconfigured(name, **config):
    pipe = tiny.CASES[name].pipe()
    tiny.denoiser(pipe).register_to_config(**config)
    return pipe


def distilled_klein():
    return d.Flux2KleinPipeline(**pipelines.flux2_klein().components, is_distilled=True)


@pytest.mark.parametrize(
    ("build", "settings", "steps", "guidance", "scheduler"),
    [
        (r.sdxl, {"model": r.SDXL}, 50, 5, None),
        (r.sdxl, {"model": "stabilityai/sdxl-turbo"}, 4, 0, "trailing"),
        (r.sdxl, {"model": "sd_xl_turbo_1.0_fp16.safetensors"}, 4, 0, "trailing"),
        (r.sdxl, {"model": "sdxl_lightning_8step.safetensors"}, 8, 0, "trailing"),
        (r.sdxl, {"loras": "a/b/sdxl_lightning_2step_lora.safetensors"}, 2, 0, "trailing"),
        (r.sdxl, {"parts": "unet=sdxl_lightning_4step_unet.safetensors"}, 4, 0, "trailing"),
        (r.sdxl, {"loras": "latent-consistency/lcm-lora-sdxl"}, 4, 1, "LCM"),
        (lambda: reconfigured("sdxl", time_cond_proj_dim=256), {}, 4, 8, "LCM"),
        (r.sdxl, {"model": "sdxl-turbo/my-own-model"}, 50, 5, None),
        (r.sdxl, {"model": "stabilityai/sdxl-turbo", "advised": False}, 50, 5, None),
        (r.sdxl, {"model": "stabilityai/sdxl-turbo", "steps": 1}, 1, 0, "trailing"),
        (r.flux, {"model": r.FLUX}, 28, 3.5, None),
        (pipelines.flux, {"model": f"{BFL}1-schnell"}, 4, 0, None),
        (lambda: reconfigured("flux", num_layers=19, num_single_layers=38), {}, 4, 0, None),
        (distilled_klein, {}, 4, 1, None),
        (pipelines.flux2_klein, {}, 50, 4, None),
        (r.z_image, {"model": r.Z_IMAGE}, 8, 0, None),
        (r.z_image, {"model": "z_image_turbo_fp8_e4m3fn.safetensors"}, 8, 0, None),
        (r.z_image, {"model": "a/b/z-image-turbo-Q4_K_M.gguf"}, 8, 0, None),
        (r.z_image, {"model": "ostris/Z-Image-De-Turbo"}, 50, 5, None),
        (r.z_image, {"model": "z_image_de_turbo.safetensors", "base": r.Z_IMAGE}, 50, 5, None),
        (r.z_image, {"model": r.Z_IMAGE, "parts": "transformer=de_turbo"}, 50, 5, None),
        (r.z_image, {"model": "Tongyi-MAI/Z-Image", "loras": "ink_z_image_turbo"}, 50, 5, None),
        (r.sdxl, {"loras": "sdxl_turbo_car.safetensors"}, 50, 5, None),
        (r.sdxl, {"loras": "latent-consistency/lcm-lora-sdxl:0"}, 50, 5, None),
        (pipelines.sd3, {"model": "stabilityai/stable-diffusion-3.5-large-turbo"}, 4, 0, None),
    ],
)
def test_distilled_models(build, settings, steps, guidance, scheduler):
    recipe = defaults(build(), **settings)
    assert (recipe.steps, recipe.guidance) == (steps, guidance)
    assert scheduler in recipe.scheduler if scheduler else recipe.scheduler is None


def test_the_run_says_what_it_assumed_of_distillation():
    with pytest.warns(UserWarning, match="taken to be distilled, so it gets steps 8, guidance 0"):
        defaults(pipe := r.z_image(), model=r.Z_IMAGE)
    with pytest.warns(UserWarning, match="not known to be distilled.*Z-Image-De-Turbo"):
        defaults(pipe, model="Z-Image-De-Turbo")
    with warnings.catch_warnings(action="error"):
        defaults(pipe, model=r.Z_IMAGE, steps=6, guidance=0)


def test_other_advice():
    assert defaults(r.sdxl(), model="stabilityai/sdxl-turbo").size == (512, 512)
    assert defaults(pipelines.flux(), model="schnell").args == {"max_sequence_length": 256}
    wan = defaults(r.wan_5b())
    assert (wan.fps, wan.size, wan.frames) == (24, (1280, 704), 121)
    assert [defaults(reconfigured("cogvideox", patch_size_t=x)).fps for x in (None, 2)] == [8, 16]


def test_a_recipe_that_declines_advice_gets_none():
    pipe = r.qwen_image()
    assert defaults(pipe, advised=False).negative is None
    assert defaults(pipe).negative == " "


def header(*names, **shapes):
    shapes = dict.fromkeys(names, (1, 1)) | {f"{key}.weight": x for key, x in shapes.items()}
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}


DEV = header("double_blocks.0.img_attn.norm.key_norm.scale", "guidance_in.in_layer.bias")
DEV |= header(img_in=(3072, 64))
KLEIN = header("single_stream_modulation.lin.weight")
QWEN = header("transformer_blocks.0.img_mod.1.weight")
CROSS = "input_blocks.2.1.transformer_blocks.0.attn2.to_k"


def wan(width, channels, *names):
    return header("head.modulation", *names, patch_embedding=(width, channels, 1, 2, 2))


@pytest.mark.filterwarnings("ignore:.*choose with --base")
@pytest.mark.parametrize("prefix", ["", layouts.PREFIX])
@pytest.mark.parametrize(
    ("file", "keys", "base_repo"),
    [
        ("flux1-kontext-dev", DEV, r.KONTEXT),
        ("flux1-dev-fp8", DEV, r.FLUX),
        ("flux-2-klein-4b", KLEIN, f"{BFL}2-klein-4B"),
        ("flux-2-klein-base-9b", KLEIN | header("double_blocks.7.x"), f"{BFL}2-klein-base-9B"),
        ("mine", KLEIN | header("guidance_in.in_layer.weight"), f"{BFL}2-dev"),
        ("mine", wan(3072, 48), r.WAN_5B),
        ("mine", wan(5120, 36), f"{WAN}2-I2V-A14B-Diffusers"),
        ("wan2.1_i2v_720p", wan(5120, 36, "img_emb.proj"), f"{WAN}1-I2V-14B-720P-Diffusers"),
        ("wan2.2_t2v_low_noise_14B", wan(5120, 16), r.WAN_A14B),
        ("wan2.1_t2v_14B", wan(5120, 16), f"{WAN}1-T2V-14B-Diffusers"),
        ("qwen_image_bf16", QWEN, r.QWEN),
    ],
)
def test_the_base_repo_of_a_single_file(file, keys, base_repo, prefix):
    keys = {prefix + key: value for key, value in keys.items()}
    assert _guess_base_repo(Path(f"{file}.safetensors"), keys) == base_repo


def test_stable_diffusion_2_has_moved():
    homes = published.base_repos(header(**{layouts.PREFIX + CROSS: (320, 1024)}))
    assert {home.repository.split("/")[0] for home in homes} == {"sd2-community"}


def test_no_base_repo_is_guessed_silently():
    with pytest.warns(UserWarning, match=r"FLUX.1-dev. It fits .*Kontext.*--base"):
        _guess_base_repo(Path("mine.safetensors"), DEV)
    for keys in (KLEIN, QWEN):
        with pytest.raises(ValueError, match="Say which with --base"):
            _guess_base_repo(Path("mine.safetensors"), keys)


def test_the_output_names_the_base_repo_that_was_found(hub):
    with pytest.warns(UserWarning, match="--base"):
        stored = QUICK.changed(model=r.GGUF).run("cpu").recipe
    assert stored.base == r.FLUX


@pytest.mark.parametrize("prefix", ["", layouts.PREFIX])
def test_single_files_give_their_own_weights(prefix, hub):
    for base, model, layout in [
        (r.WAN_5B, r.wan_5b().transformer, layouts.wan),
        (r.FLUX, r.flux().transformer, layouts.flux),
        (r.QWEN, r.qwen_image().transformer, torch.nn.Module.state_dict),
    ]:
        r.save(layouts.renamed(layout(model), {}, prefix), "mine.safetensors")
        loaded = diffattn.load("mine.safetensors", "cpu", base=base).transformer
        torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_each_of_two_denoisers_from_its_file(hub):
    models = {name: pipelines.wan().transformer for name in ("high", "low")}
    files = {name: f"wan2.2_t2v_{name}_noise_14B.safetensors" for name in models}
    for name, model in models.items():
        r.save(layouts.wan(model), files[name])
    recipe = QUICK.changed(model=files["low"], base=r.WAN_A14B)
    pipe = preparing.load_for(recipe, "cpu")
    assert torch.equal(pipe.transformer_2.proj_out.weight, models["low"].proj_out.weight)
    pipe = preparing.load_for(recipe.changed(parts={"transformer": files["high"]}), "cpu")
    assert torch.equal(pipe.transformer.proj_out.weight, models["high"].proj_out.weight)
    with pytest.raises(DiffAttnError, match="--part transformer="):
        diffattn.load(shutil.copy(files["low"], "mine.safetensors"), base=r.WAN_A14B)


def test_a_v_prediction_file(hub):
    config = preparing.load_for(
        QUICK.changed(model=r.V_PREDICTION, parts={"vae": r.VAE}), "cpu"
    ).scheduler.config
    assert (config.prediction_type, config.timestep_spacing) == ("v_prediction", "trailing")
    assert config.rescale_betas_zero_snr


def test_a_byte_level_tokenizer_that_is_called_llamas(tmp_path):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {piece: n for n, piece in enumerate(["<pad>", *letters])}
    model = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    pipe = pipelines.hunyuan_video()
    pipe.tokenizer = t.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="<pad>")
    pipe.save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model_index.json").read_text())
    index["tokenizer"] = ["transformers", "LlamaTokenizerFast"]
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    assert diffattn.load(tmp_path).tokenizer("the fox").input_ids == model.encode("the fox").ids


def test_ltx_is_told_its_frame_rate_and_starts_from_a_picture(tmp_path):
    pipelines.ltx_video().save_pretrained(tmp_path)
    recipe = QUICK.changed(model=str(tmp_path), fps=30, image=tiny.picture(32, 32))
    interface = preparing.check(recipe).interface
    assert (interface.cls, arguments.arguments_of(interface, [recipe], {})["frame_rate"]) == (
        d.LTXImageToVideoPipeline,
        30,
    )


def test_starting_from_a_picture_keeps_the_dtype(hub):
    recipe = QUICK.changed(model=r.WAN_5B, image="photo.png", dtype="bfloat16")
    pipe = preparing.load_for(recipe, "cpu")
    assert (pipe.transformer.dtype, pipe.vae.dtype) == (torch.bfloat16, torch.float32)


def test_the_recipe_records_what_was_made(hub):
    assert QUICK.changed(model=r.FLUX, size=(30, 22)).run("cpu").recipe.size == (28, 20)
    assert QUICK.changed(model=r.WAN_A14B, frames=7).run("cpu").recipe.frames == 5


@pytest.mark.parametrize(("model", "usual"), [(r.SDXL, 0.3), (r.FLUX, 0.6)])
def test_strength(model, usual, hub):
    recipe = QUICK.changed(model=model, image="photo.png", steps=4)
    default, strong = recipe.run("cpu"), recipe.changed(strength=1).run("cpu")
    assert default.recipe.strength == usual
    assert default.frames != strong.frames


def test_z_image_guides_at_one(hub):
    recipe = QUICK.changed(model=r.Z_IMAGE, guidance=1)
    assert recipe.changed(negative="dark").run("cpu").frames != recipe.run("cpu").frames
    with pytest.raises(DiffAttnError, match="above 0"):
        recipe.changed(negative="dark", guidance=0).run("cpu")


@pytest.mark.parametrize("word", ["猫", "señor", "🐄"])
def test_a_word_that_the_encoder_cannot_read(word):
    case, pipe = tiny.CASES["wan"], tiny.shared_pipe("wan")
    with diffattn.attach(pipe, Reweight({word: 2})), pytest.warns(UserWarning, match="<unk>"):
        case.run(pipe, f"a {word}", num_inference_steps=1)
    with diffattn.attach(pipe, Reweight({"cow": 2})), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        case.run(pipe, f"cow {word}", num_inference_steps=1)


def test_weights_that_come_only_as_fp16(tmp_path):
    pipe = r.sdxl().to(torch.float16)
    pipe.save_pretrained(tmp_path, variant="fp16")
    recipe = QUICK.changed(model=str(tmp_path), parts={"vae": str(tmp_path)})
    loaded = preparing.load_for(recipe, "cpu")
    assert torch.equal(loaded.unet.conv_in.weight, pipe.unet.conv_in.weight.float())


@pytest.mark.parametrize("is_offline", [False, True])
def test_float16_is_downloaded_as_the_fp16_variant(is_offline, tmp_path, monkeypatch):
    stem = "diffusion_pytorch_model"
    files = [f"unet/{stem}.safetensors", f"unet/{stem}.fp16.safetensors", f"vae/{stem}.safetensors"]
    files += [f"{stem}.safetensors", "whole.fp16.safetensors", "unet/config.json"]
    for file in (tmp_path / name for name in files):
        file.parent.mkdir(exist_ok=True)
        file.touch()

    def listed(_):
        if is_offline:
            raise httpx2.ConnectError("no network")
        return files

    def cached(_, name):
        return str(tmp_path / name) if name in files else None

    monkeypatch.setattr(huggingface_hub, "list_repo_files", listed)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    whole = sources.Source("owner/repo")
    assert whole.child("unet").variant([torch.float16]) == "fp16"
    assert whole.child("unet").variant([torch.bfloat16]) is None
    assert whole.child("unet").variant([torch.float16, torch.float32]) is None
    assert whole.child("vae").variant([torch.float16]) is None
    assert whole.variant([torch.float16]) is None


def test_a_file_in_a_repository(hub, monkeypatch):
    def download(repository, file, **_):
        assert (repository, file) == ("owner/repo", "in/side.safetensors")
        return Path(r.LORA).absolute()

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    names = ("owner/repo/in/side.safetensors", r.LORA)
    remote, local = (QUICK.changed(model=r.SDXL, loras=name).run("cpu") for name in names)
    assert remote.frames == local.frames != QUICK.changed(model=r.SDXL).run("cpu").frames


def test_a_gated_repository(monkeypatch):
    def refuse(*_, **__):
        response = httpx2.Response(403, request=httpx2.Request("GET", "http://localhost"))
        raise GatedRepoError("Cannot access gated repo", response=response)

    monkeypatch.setattr(d.configuration_utils, "hf_hub_download", refuse)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    for name in ("owner/gated", "owner/gated/model.safetensors"):
        with pytest.raises(DiffAttnError, match="accept its licence"):
            diffattn.load(name)


def test_a_missing_torchvision_names_its_extra():
    with pytest.raises(DiffAttnError, match=r"\[torchvision\]"), sources.load_errors("a/b"):
        raise ImportError("Qwen2VLVideoProcessor requires the Torchvision library")


def test_a_text_encoder_from_a_file(hub):
    encoder = text.t5()
    r.save({key: x.clone() for key, x in encoder.state_dict().items()}, "t5xxl.safetensors")
    recipe = QUICK.changed(model=r.FLUX, parts="text_encoder_2=t5xxl.safetensors")
    loaded = preparing.load_for(recipe, "cpu").text_encoder_2
    torch.testing.assert_close(loaded.state_dict(), encoder.state_dict())


def test_decoding_that_runs_out_of_memory_is_done_in_tiles():
    pipe = tiny.CASES["sd"].pipe()
    expected = generate.generate(pipe, QUICK).frames

    def refuse_whole(*_):
        if not pipe.vae.use_tiling:
            raise torch.OutOfMemoryError("CUDA out of memory")

    pipe.vae.decoder.register_forward_pre_hook(refuse_whole)
    with pytest.warns(UserWarning, match="in tiles"):
        made = generate.generate(pipe, QUICK).frames
    assert np.abs(np.array(made, int) - expected).mean() < 3
    assert not pipe.vae.use_tiling


def test_an_overflow_is_no_black_picture():
    pipe = tiny.CASES["sd"].pipe()
    pipe.unet.conv_out.bias[0] = torch.inf
    with pytest.raises(DiffAttnError, match=r"overflowed.*float32"):
        generate.generate(pipe, QUICK)
