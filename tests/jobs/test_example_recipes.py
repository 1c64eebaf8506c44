"""Each recipe in examples/, on a replica, against the same job written with diffusers."""

import functools
from pathlib import Path

import diffusers as d
import numpy as np
import pytest
import torch
import transformers as t
from PIL import Image, ImageOps

from diffattn import NAG, Piecewise, Recipe, Regions, attach
from diffattn.loading.components import keep_odd_layers_unpacked
from tests import ROOT
from tests import replicas as r
from tests.replicas import hub_fixture  # noqa: F401
from tests.tiny import PROMPT

SMALL = {"size": (32, 32), "steps": 3}
CLIP = {"size": (128, 96), "frames": 9}


def small():
    return {"width": 32, "height": 32, "num_inference_steps": 3, **seeded()}


def seeded():
    return {"generator": torch.Generator().manual_seed(1)}


def load_lora(pipe, file, name, **options):
    folder, file = Path(file).parent, Path(file).name
    pipe.load_lora_weights(folder, weight_name=file, adapter_name=name, **options)


def sdxl_v_prediction():
    vae = d.AutoencoderKL.from_pretrained(r.VAE)
    pipe = d.StableDiffusionXLPipeline.from_single_file(r.V_PREDICTION, config=r.SDXL, vae=vae)
    pipe.scheduler = d.EulerDiscreteScheduler.from_config(
        pipe.scheduler.config,
        prediction_type="v_prediction",
        rescale_betas_zero_snr=True,
        timestep_spacing="trailing",
    )
    load_lora(pipe, r.LORA, "pixels")
    pipe.set_adapters("pixels", 0.8)
    guidance = {"negative_prompt": "blurry", "guidance_scale": 4.5, "guidance_rescale": 0.2}
    return pipe("a spotted cow beside green apples", **guidance, **small()).images


def sdxl_controlnet():
    controlnet = d.ControlNetModel.from_pretrained(r.CONTROLNET)
    pipe = d.StableDiffusionXLControlNetPipeline.from_pretrained(r.SDXL, controlnet=controlnet)
    pipe.load_ip_adapter("h94/IP-Adapter", "sdxl_models", "ip-adapter_sdxl.safetensors")
    pipe.set_ip_adapter_scale(0.4)
    pictures = {"image": Image.open("edges.png"), "ip_adapter_image": Image.open("style.png")}
    with attach(pipe, Regions({"spotted cow": (0, 0, 0.5, 1), "brown horse": (0.5, 0, 1, 1)})):
        return pipe(PROMPT, controlnet_conditioning_scale=0.5, **pictures, **small()).images


def flux_gguf():
    model = d.FluxTransformer2DModel.from_single_file(
        r.GGUF,
        quantization_config=d.GGUFQuantizationConfig(torch.float32),
        config=r.FLUX,
        subfolder="transformer",
    )
    four_bits = t.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    t5 = t.T5EncoderModel.from_pretrained(
        r.FLUX, subfolder="text_encoder_2", quantization_config=four_bits
    )
    keep_odd_layers_unpacked(t5)
    pipe = d.FluxPipeline.from_pretrained(r.FLUX, transformer=model, text_encoder_2=t5)
    with attach(pipe, NAG("blurry")):
        return pipe(PROMPT, **small()).images


KONTEXT_SIZE = {"max_area": 32 * 32, "_auto_resize": False}


def kontext():
    model = d.FluxTransformer2DModel.from_single_file(
        r.KONTEXT_FILE, config=r.KONTEXT, subfolder="transformer"
    )
    pipe = d.FluxKontextPipeline.from_pretrained(r.KONTEXT, transformer=model)
    photo = Image.open("photo.png")
    return pipe(
        photo, "make the apples green", guidance_scale=2.5, **KONTEXT_SIZE, **small()
    ).images


def clip():
    return {"width": 128, "height": 96, "num_frames": 9, "output_type": "pil", **seeded()}


def wan_four_steps():
    pipe = d.WanPipeline.from_pretrained(r.WAN_A14B)
    scheduler = pipe.scheduler = d.FlowMatchEulerDiscreteScheduler()
    makers = functools.partial(scheduler.set_timesteps, sigmas=[1, 0.9375, 0.83333, 0.625])
    scheduler.set_timesteps = makers
    load_lora(pipe, r.HIGH_NOISE, "high")
    load_lora(pipe, r.LOW_NOISE, "low", load_into_transformer_2=True)
    steps = {"num_inference_steps": 4, "guidance_scale": 1, "guidance_scale_2": 1}
    with attach(pipe, Piecewise()):
        return pipe("a brown horse trots beside a spotted cow", **steps, **clip()).frames[0]


def wan_from_picture():
    pipe = d.WanImageToVideoPipeline.from_pretrained(r.WAN_5B)
    photo = ImageOps.fit(Image.open("photo.png"), (128, 96), Image.Resampling.LANCZOS)
    return pipe(photo, "the horse turns its head", num_inference_steps=3, **clip()).frames[0]


def qwen_image():
    pipe = d.QwenImagePipeline.from_pretrained(r.QWEN)
    return pipe(PROMPT, negative_prompt=" ", true_cfg_scale=4.0, **small()).images


def z_image_turbo():
    pipe = d.ZImagePipeline.from_pretrained(r.Z_IMAGE)
    return pipe(PROMPT, guidance_scale=0, **small() | {"num_inference_steps": 8}).images


JOBS = {
    sdxl_v_prediction: SMALL,
    sdxl_controlnet: SMALL,
    flux_gguf: SMALL,
    kontext: SMALL | {"args": KONTEXT_SIZE},
    wan_four_steps: CLIP,
    wan_from_picture: CLIP | {"steps": 3},
    qwen_image: SMALL | {"seed": 1},
    z_image_turbo: {"size": (32, 32), "seed": 1},
}


def test_every_example_is_tried():
    assert {path.stem for path in ROOT.glob("examples/*.yaml")} == {job.__name__ for job in JOBS}


@pytest.mark.parametrize("by_hand", JOBS)
def test_it_equals_the_job_by_hand_and_replays(by_hand, hub):
    recipe = Recipe.read(ROOT / "examples" / f"{by_hand.__name__}.yaml").changed(**JOBS[by_hand])
    result = recipe.run("cpu")
    made = np.array(result.frames, int)
    assert made.std() > 2
    assert np.abs(made - np.array(by_hand(), int)).max() <= 1
    (file, *_) = result.save()
    assert np.array_equal(Recipe.read(file).run("cpu").frames, made)
