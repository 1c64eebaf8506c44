"""`demo:dit`: a Stable Diffusion 3 pipeline, trained by flow matching."""

import math
import random

import torch
from diffusers import (
    FlowMatchEulerDiscreteScheduler,
    SD3Transformer2DModel,
    StableDiffusion3Pipeline,
)
from transformers import CLIPTextModelWithProjection, CLIPTokenizer

from training import parts, scenes
from training.course import Batch, Course
from training.scenes import PICTURES

TEXT_WIDTH = 12
PATCH = 4


def lookup_encoders(tokenizer: CLIPTokenizer) -> list[CLIPTextModelWithProjection]:
    """Build two CLIPs that cannot mix words: one encodes the word, and the other its position.

    The pipeline reads the penultimate hidden state, which with one layer is the embedding table.
    The pooled vector is zero, so the prompt reaches the picture through attention alone.
    """
    config = parts.clip_config(tokenizer, TEXT_WIDTH)
    which, where = (parts.zeroed(CLIPTextModelWithProjection(config)) for _ in range(2))
    known = tokenizer(" ".join(PICTURES.words)).input_ids
    which.text_model.embeddings.token_embedding.weight[known] = 3 * torch.eye(
        len(known), TEXT_WIDTH
    )
    angles = torch.arange(parts.TEXT_LENGTH)[:, None] * torch.linspace(0.2, 1.2, TEXT_WIDTH // 2)
    where.text_model.embeddings.position_embedding.weight[:] = parts.waves(angles)
    return [which, where]


@torch.no_grad()
def transformer(width: int = 128, depth: int = 5) -> SD3Transformer2DModel:
    """Build the denoiser, initialised to attend locally and pass its input through."""
    side = 2 * PICTURES.size // PATCH  # room for pictures of twice the size
    model = SD3Transformer2DModel(
        sample_size=PICTURES.size,
        patch_size=PATCH,
        in_channels=3,
        out_channels=3,
        num_layers=depth,
        attention_head_dim=width // 4,
        num_attention_heads=4,
        joint_attention_dim=2 * TEXT_WIDTH,
        caption_projection_dim=width,
        pooled_projection_dim=8,
        pos_embed_max_size=side,
        qk_norm="rms_norm",
    )
    pixels = 3 * PATCH**2
    embed = model.pos_embed
    embed.proj.weight.copy_(torch.eye(width, pixels).view(width, PATCH, PATCH, 3).movedim(-1, 1))
    embed.proj.bias.zero_()
    model.proj_out.weight.copy_(torch.eye(pixels, width))
    # The stock table barely tells neighbours apart on so small a grid.
    turns = torch.arange(24) * math.pi * (3 - math.sqrt(5))
    frequencies = torch.linspace(0.12, 1.3, 24) * torch.stack([turns.cos(), turns.sin()])
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).float()
    embed.pos_embed.zero_()[0, :, pixels : pixels + 48] = 1.4 * parts.waves(places @ frequencies)
    for name, parameter in model.named_parameters():
        if "norm" in name and ".linear." in name:  # adaLN-Zero
            parameter.zero_()
    for block in model.transformer_blocks:
        block.attn.to_k.weight.copy_(block.attn.to_q.weight)
    keep_words_distinct(model)
    return model


def keep_words_distinct(model: SD3Transformer2DModel) -> None:
    """Let a text token's value hold its own word and nothing else, in every block.

    Left alone, the model copies each shape into its colour's token and then ignores the shape
    word. So the encoders' channels are never written to, and values read only them. Queries and
    keys still see the context, which is how a colour finds its shape.
    """
    own = torch.arange(model.inner_dim) < 2 * TEXT_WIDTH
    writers = [model.context_embedder]
    for block in model.transformer_blocks:
        parts.train_only(block.attn.add_v_proj.weight, own)
        if not block.context_pre_only:
            writers += [block.attn.to_add_out, block.ff_context.net[-1]]
    for linear in writers:
        parts.train_only(linear.weight, ~own[:, None])
        parts.train_only(linear.bias, ~own)
    model.context_embedder.weight[own] = torch.eye(2 * TEXT_WIDTH)


def untrained_pipeline() -> StableDiffusion3Pipeline:
    tokenizer = parts.clip_tokenizer(PICTURES.words)
    which, where = lookup_encoders(tokenizer)
    return StableDiffusion3Pipeline(
        transformer=transformer(),
        scheduler=FlowMatchEulerDiscreteScheduler(shift=4.0),
        vae=parts.picture_vae(),
        text_encoder=which,
        tokenizer=tokenizer,
        text_encoder_2=where,
        tokenizer_2=tokenizer,
        text_encoder_3=None,
        tokenizer_3=None,
    )


def draw_batch(pipe: StableDiffusion3Pipeline, rng: random.Random, size: int) -> Batch:
    drawn = [scenes.random_scene(PICTURES, rng) for _ in range(size)]
    prompts = [scenes.training_prompt([item for item, _ in scene], rng) for scene in drawn]
    # Without T5 the stock pipeline appends zero tokens, 256 by default: learn to ignore them.
    filler = rng.choices((0, 256), weights=(97, 3))[0]
    text, _, pooled, _ = pipe.encode_prompt(
        prompts, None, None, do_classifier_free_guidance=False, max_sequence_length=filler
    )
    # Place, colour and shape are all settled above a noise level of 0.7, so train mostly there.
    sigma = torch.sigmoid(1.3 + 1.1 * torch.randn(size, 1, 1, 1))
    noises = (sigma / (1 - sigma)).flatten().tolist()
    examples = [scenes.noisy_example(PICTURES, *pair) for pair in zip(drawn, noises, strict=True)]
    seen, clean = map(torch.cat, zip(*examples, strict=True))
    noisy = (1 - sigma) * seen
    inputs = {
        "hidden_states": noisy,
        "encoder_hidden_states": text,
        "pooled_projections": pooled,
        "timestep": 1000 * sigma.flatten(),
    }
    return Batch(inputs, target=(noisy - clean) / sigma)


COURSE = Course(
    untrained_pipeline,
    draw_batch,
    steps=4000,
    batch_size=24,
    call_defaults={"num_inference_steps": 20, "guidance_scale": 3.0, "max_sequence_length": 0},
)
