"""Tiny pipelines with the strides, training sizes and schedulers of the real ones."""

import zlib

import diffusers as d
import torch

from tests.tiny import CASES, pipelines
from tests.tiny.text import PROMPT, T5_LENGTH, clip, clip_tokenizer, t5, t5_tokenizer

SD_NOISE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def filled(pipe):
    """Weights that follow from their names, so that other programs can be given the same."""
    for part in pipe.components.values():
        for name, weight in part.named_parameters() if isinstance(part, torch.nn.Module) else ():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim > 1:
                weight.data = noise / weight[0].numel() ** 0.5
            else:  # sharp attention, in which positions matter
                gain = 2 if "norm_q" in name or "norm_k" in name else 1
                weight.data = 0.1 * noise + gain * name.endswith("weight")
            part.eval().requires_grad_(False)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def vae(**settings):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "block_out_channels": (2,) * 4}
    blocks |= {"up_block_types": ["UpDecoderBlock2D"] * 4, "mid_block_add_attention": False}
    return d.AutoencoderKL(norm_num_groups=1, **blocks, **settings)


def flux(axes=(16, 56, 56), single_layers=1):
    model = d.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=single_layers, num_attention_heads=1,
        attention_head_dim=sum(axes), joint_attention_dim=16, pooled_projection_dim=16,
        axes_dims_rope=axes,
    )  # fmt: skip
    scheduler = pipelines.flow(shift=3.0, use_dynamic_shifting=True)
    text = (clip(), clip_tokenizer(), t5(), t5_tokenizer())
    return filled(d.FluxPipeline(scheduler, vae(shift_factor=0.0), *text, model))


def qwen_image():
    model = d.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=1, attention_head_dim=40, num_attention_heads=1,
        joint_attention_dim=16, axes_dims_rope=(8, 16, 16),
    )  # fmt: skip
    pipe = pipelines.qwen_image()
    pipe.transformer = model
    return filled(pipe)


def sd(width=32, attends=(0, 1, 1), layers=2, side=16, **scheduler):
    """A UNet of three levels, like SDXL's. `attends` says which of them have attention."""
    kinds = ["CrossAttn" * each for each in attends]
    model = d.UNet2DConditionModel(
        sample_size=side, block_out_channels=(width,) * 3, layers_per_block=layers,
        down_block_types=[f"{kind}DownBlock2D" for kind in kinds], norm_num_groups=width,
        up_block_types=[f"{kind}UpBlock2D" for kind in reversed(kinds)], cross_attention_dim=16,
        attention_head_dim=1,
    )  # fmt: skip
    euler = d.EulerDiscreteScheduler(steps_offset=1, **SD_NOISE, **scheduler)
    parts = (vae(), clip(), clip_tokenizer(), model, euler, None, None)
    return filled(d.StableDiffusionPipeline(*parts, requires_safety_checker=False))


def wan():
    model = d.WanTransformer3DModel(
        num_attention_heads=1, attention_head_dim=16, text_dim=16, freq_dim=8, ffn_dim=16,
        num_layers=1,
    )  # fmt: skip
    pipe = pipelines.wan()
    pipe.transformer = model
    return filled(pipe)


def ltx_video():
    pipe = pipelines.ltx_video()
    config = {**pipe.transformer.config, "num_layers": 1, "num_attention_heads": 1}
    pipe.transformer = pipe.transformer.from_config(config, attention_head_dim=16)
    return filled(pipe)


def drawn(pipe, width, height, steps, **arguments):
    if not hasattr(pipe, "unet"):
        arguments = {"max_sequence_length": T5_LENGTH} | arguments
    arguments = {"prompt": PROMPT, "generator": torch.Generator().manual_seed(0)} | arguments
    size = {"width": width, "height": height, "num_inference_steps": steps}
    return pipe(**size, **arguments, output_type="latent", return_dict=False)[0]


def sample(latents):
    """48 of the values, from all over the picture."""
    order = torch.randperm(latents.numel(), generator=torch.Generator().manual_seed(0))
    return latents.flatten()[order[:48]]


def of_case(name, stride=None):
    pipe = filled(CASES[name].pipe())
    if stride:
        pipe.vae_scale_factor = stride
    return pipe


# By name: the pipeline, its call, and the settings with which release 4ed3878 ran on it.
OF_THE_RELEASE = {
    "unet": (lambda: sd(side=32, attends=(0, 0, 1)), (512, 384, 4), {}, "HighResolution"),
    "unet by name": (
        lambda: sd(side=32, attends=(0, 0, 1)), (512, 384, 4), {},
        "HighResolution:method=shrink,resize=bicubic",
    ),
    "sd3": (lambda: of_case("sd3", 32), (512, 512, 4), {}, "HighResolution"),
    "flux": (lambda: flux((4, 6, 6)), (512, 384, 4), {}, "HighResolution:trained_size=256"),
    "flux by name": (
        lambda: flux((4, 6, 6)), (512, 384, 4), {}, "HighResolution:method=dype,trained_size=256",
    ),
    "flux under 256 pixels": (
        lambda: flux((4, 6, 6)), (256, 256, 4), {}, "HighResolution:trained_size=128",
    ),
    "portrait video": (
        wan, (320, 512, 2), {"num_frames": 1}, "HighResolution:trained_size=256x160",
    ),
    **{
        f"flux2 {method}": (
            lambda: of_case("flux2"), (288, 288, 1),
            {"max_sequence_length": 28, "text_encoder_out_layers": (1,)}, method,
        )
        for method in ("HighResolution", "EntropyScale")
    },
}  # fmt: skip
