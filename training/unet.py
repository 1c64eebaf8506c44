"""`demo:unet`: a Stable Diffusion pipeline that predicts the clean picture."""

import random

import torch
from diffusers import DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextModel, CLIPTokenizer

from training import parts
from training.course import Batch, Course, examples, schedule
from training.scenes import GROUND, PICTURES

# The channels of a text token. Each range holds a one-hot code.
WORD, PREVIOUS_WORD, POSITION = slice(0, 12), slice(12, 24), slice(24, 24 + parts.TEXT_LENGTH)
TEXT_WIDTH = POSITION.stop


def text_encoder(tokenizer: CLIPTokenizer) -> CLIPTextModel:
    """Build a CLIP whose one head copies the previous word, so that a shape knows its colour."""
    model = parts.zeroed(CLIPTextModel(parts.clip_config(tokenizer, TEXT_WIDTH)))
    known = tokenizer(" ".join(PICTURES.words)).input_ids
    words = model.embeddings.token_embedding.weight
    words[:, len(known)] = 1  # any other word
    words[known] = torch.eye(len(known), TEXT_WIDTH)
    each_position = torch.eye(parts.TEXT_LENGTH)
    model.embeddings.position_embedding.weight[:, POSITION] = each_position
    (layer,) = model.encoder.layers
    # Every token holds two ones, so this scale and shift undo the norm.
    mean = 2 / TEXT_WIDTH
    layer.layer_norm1.weight[:], layer.layer_norm1.bias[:] = (mean - mean**2) ** 0.5, mean
    attention = layer.self_attn
    attention.q_proj.weight[POSITION, POSITION] = 100 * each_position.roll(1, dims=1)
    attention.k_proj.weight[POSITION, POSITION] = each_position
    attention.v_proj.weight[PREVIOUS_WORD, WORD] = torch.eye(WORD.stop)
    attention.out_proj.weight[:] = torch.eye(TEXT_WIDTH)
    model.final_layer_norm.weight[:] = 1
    return model


@torch.no_grad()
def unet() -> UNet2DConditionModel:
    """Build the UNet, with attention only on its coarsest grid, 12 × 12, where that is cheap."""
    model = UNet2DConditionModel(
        sample_size=PICTURES.size,
        in_channels=3,
        out_channels=3,
        block_out_channels=(16, 16, 64),
        down_block_types=("DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=TEXT_WIDTH,
        attention_head_dim=4,  # which diffusers reads as the number of heads
        use_linear_projection=True,
        resnet_time_scale_shift="scale_shift",
    )
    # Keys see the previous word. Values do not, or the picture could ignore the colour's token.
    readable = torch.ones(TEXT_WIDTH, dtype=torch.bool)
    readable[PREVIOUS_WORD] = False
    for name, parameter in model.named_parameters():
        if name.endswith("attn2.to_v.weight"):
            parts.train_only(parameter, readable)
        elif name.endswith(("conv2.weight", "conv_out.weight")):
            parameter *= 0.1
    model.conv_out.bias[:] = 2 * GROUND - 1
    return model.to(memory_format=torch.channels_last)


def untrained_pipeline() -> StableDiffusionPipeline:
    tokenizer = parts.clip_tokenizer(PICTURES.words)
    return StableDiffusionPipeline(
        vae=parts.picture_vae(),
        text_encoder=text_encoder(tokenizer),
        tokenizer=tokenizer,
        unet=unet(),
        # This pipeline overrules clip_sample=True and any other offset, with a warning.
        scheduler=DDIMScheduler(**schedule(beta=0.007), clip_sample=False, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def draw_batch(pipe: StableDiffusionPipeline, rng: random.Random, size: int) -> Batch:
    prompts, timesteps, noisy, clean = examples(PICTURES, pipe.scheduler, rng, size)
    text, _ = pipe.encode_prompt(prompts, "cpu", 1, do_classifier_free_guidance=False)
    inputs = {"sample": noisy[:, 0], "timestep": timesteps, "encoder_hidden_states": text}
    return Batch(inputs, target=clean[:, 0])


COURSE = Course(
    untrained_pipeline,
    draw_batch,
    steps=2000,
    batch_size=8,
    call_defaults={"num_inference_steps": 20, "guidance_scale": 1.5},
)
