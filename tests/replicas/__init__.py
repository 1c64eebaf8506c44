"""Replicas of published checkpoints: their classes, file names, header keys and settings.

The weights are tiny and random. Each lies in a folder with its hub id, which is found first.
"""

import functools
from pathlib import Path

import diffusers as d
import pytest
import tokenizers
import torch
import transformers as t
from safetensors.torch import save_file

from tests.replicas import layouts
from tests.tiny import picture, pipelines, text

SDXL = "stabilityai/stable-diffusion-xl-base-1.0"
V_PREDICTION = "Laxhar/noobai-XL-Vpred-1.0/NoobAI-XL-Vpred-v1.0.safetensors"
VAE = "madebyollin/sdxl-vae-fp16-fix"
LORA = "nerijs/pixel-art-xl/pixel-art-xl.safetensors"
CONTROLNET = "diffusers/controlnet-canny-sdxl-1.0"
IP_ADAPTER = "h94/IP-Adapter/sdxl_models/ip-adapter_sdxl.safetensors"
FLUX, KONTEXT = "black-forest-labs/FLUX.1-dev", "black-forest-labs/FLUX.1-Kontext-dev"
GGUF = "city96/FLUX.1-dev-gguf/flux1-dev-Q4_K_S.gguf"
KONTEXT_FILE = f"{KONTEXT}/flux1-kontext-dev.safetensors"
WAN_A14B, WAN_5B = "Wan-AI/Wan2.2-T2V-A14B-Diffusers", "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
LIGHTNING = "lightx2v/Wan2.2-Lightning/Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1.1"
HIGH_NOISE, LOW_NOISE = (f"{LIGHTNING}/{x}_noise_model.safetensors" for x in ("high", "low"))
QWEN, Z_IMAGE = "Qwen/Qwen-Image", "Tongyi-MAI/Z-Image-Turbo"
FLUX_WIDTH = 32


def sdxl():
    scheduler = d.EulerDiscreteScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        steps_offset=1,
        timestep_spacing="leading",
    )
    # diffusers tells the two encoders of a single file apart by their widths.
    first, second = text.clip(width=4), text.clip(t.CLIPTextModelWithProjection, 12)
    second = type(second)(second.config.from_dict(second.config.to_dict() | {"projection_dim": 12}))
    added = {"addition_time_embed_dim": 2, "projection_class_embeddings_input_dim": 24}
    unet = pipelines.unet(addition_embed_type="text_time", **added)
    both = (text.clip_tokenizer(), text.clip_tokenizer())
    return d.StableDiffusionXLPipeline(pipelines.vae(), first, second, *both, unet, scheduler)


def flux(cls=d.FluxPipeline, guidance_embeds=True):
    sizes = {"attention_head_dim": FLUX_WIDTH // 2, "axes_dims_rope": (4, 6, 6)}
    config = pipelines.flux().transformer.config
    model = d.FluxTransformer2DModel.from_config(config, **sizes, guidance_embeds=guidance_embeds)
    scheduler = pipelines.flow(shift=3.0, use_dynamic_shifting=True)
    return cls(**pipelines.flux().components | {"transformer": model, "scheduler": scheduler})


def _unipc(shift):
    return d.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
    )


def wan_a14b():
    parts = pipelines.wan_with_two_denoisers().components | {"scheduler": _unipc(3.0)}
    return d.WanPipeline(**parts, boundary_ratio=0.875)


def wan_5b():
    vae = d.AutoencoderKLWan(
        base_dim=4, z_dim=48, dim_mult=[1] * 4, num_res_blocks=1, is_residual=True, patch_size=2,
        in_channels=12, out_channels=12, scale_factor_spatial=16,
        latents_mean=[0.1] * 48, latents_std=[0.5] * 48,
    )  # fmt: skip
    pipe = pipelines.wan()
    model = d.WanTransformer3DModel.from_config(
        pipe.transformer.config, in_channels=48, out_channels=48
    )
    parts = {"vae": vae, "transformer": model, "scheduler": _unipc(5.0)}
    return d.WanPipeline(**pipe.components | parts, expand_timesteps=True)


def _qwen_tokenizer():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {piece: n for n, piece in enumerate(["<|endoftext|>", *letters])}
    return t.Qwen2Tokenizer(vocab=vocab, merges=[], chat_template=text.CHAT)


def qwen_image():
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    rotary = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rotary}
    ids = {"vocab_size": 320, "bos_token_id": 0, "eos_token_id": 0}
    config = t.Qwen2_5_VLConfig(
        text_config={**sizes, **heads, **ids, "num_hidden_layers": 1},
        vision_config={**sizes, "depth": 1, "num_heads": 2, "out_hidden_size": 16},
    )
    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    vae = d.AutoencoderKLQwenImage(4, 4, [1] * 4, num_res_blocks=1, **statistics)
    scheduler = pipelines.flow(use_dynamic_shifting=True, max_shift=0.9, shift_terminal=0.02)
    encoder, model = (
        t.Qwen2_5_VLForConditionalGeneration(config),
        pipelines.qwen_image().transformer,
    )
    return d.QwenImagePipeline(scheduler, vae, encoder, _qwen_tokenizer(), model)


def z_image():
    parts = {"tokenizer": _qwen_tokenizer(), "scheduler": pipelines.flow(shift=3.0)}
    pipe = d.ZImagePipeline(**pipelines.z_image().components | parts)
    for token in (pipe.transformer.x_pad_token, pipe.transformer.cap_pad_token):
        token.data.normal_()  # they start as whatever was in memory
    return pipe


def save(weights, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (layouts.save_gguf if Path(path).suffix == ".gguf" else save_file)(weights, str(path))


def _write_sdxl(root):
    (pipe := sdxl()).save_pretrained(root / SDXL)
    markers = {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)}
    save(layouts.sdxl(sdxl()) | markers, root / V_PREDICTION)
    pipelines.vae().save_pretrained(root / VAE)
    save(layouts.unet_lora(pipe.unet), root / LORA)
    build = pipelines.with_controlnet(lambda: pipe, d.StableDiffusionXLControlNetPipeline)
    build().controlnet.save_pretrained(root / CONTROLNET)
    save(layouts.ip_adapter(pipe.unet, 8), root / IP_ADAPTER)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "projection_dim": 8, "patch_size": 112}
    config = t.CLIPVisionConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    encoder = t.CLIPVisionModelWithProjection(config)
    encoder.save_pretrained((root / IP_ADAPTER).with_name("image_encoder"))


@functools.cache
def _written(root):
    torch.manual_seed(0)
    _write_sdxl(root)
    kontext = functools.partial(flux, d.FluxKontextPipeline)
    builders = {FLUX: flux, KONTEXT: kontext, WAN_A14B: wan_a14b, WAN_5B: wan_5b}
    for name, build in (builders | {QWEN: qwen_image, Z_IMAGE: z_image}).items():
        build().save_pretrained(root / name)
    for name in (GGUF, KONTEXT_FILE):
        save(layouts.flux(flux().transformer), root / name)
    for name in (HIGH_NOISE, LOW_NOISE):
        save(layouts.wan_lora(pipelines.wan().transformer), root / name)
    for turns, name in enumerate(("edges", "style", "photo")):
        picture(32, 32).rotate(90 * turns).save(root / f"{name}.png")
    return root


@pytest.fixture(name="hub")
def hub_fixture(tmp_path_factory, tmp_path, monkeypatch):
    """Work in an empty folder, beside the replicas."""
    for each in _written(tmp_path_factory.getbasetemp() / "replicas").iterdir():
        (tmp_path / each.name).symlink_to(each)
    monkeypatch.chdir(tmp_path)
    split = torch.split

    def narrowed(tensor, sizes, dim=0):
        """diffusers' converter has the real FLUX's width written into it."""
        is_flux = sizes == (3072, 3072, 3072, 4 * 3072)
        return split(tensor, [x * FLUX_WIDTH // 3072 for x in sizes] if is_flux else sizes, dim)

    monkeypatch.setattr(torch, "split", narrowed)
