"""`demo:flux`: a FLUX pipeline on textured pictures, whose frozen encoder mixes words."""

import math
import random
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from torch import Tensor
from transformers import CLIPTextModel, T5Config, T5EncoderModel, T5Tokenizer

from diffattn.protocols import Denoiser
from training import parts, stills
from training.course import Batch, Course, dimmed
from training.scenes import STILLS

HEADS, HEAD_SIZE, ROTARY = 4, 24, (4, 10, 10)
TEXT_WIDTH, POOLED_WIDTH = 32, 4
SIDE, PIXELS = STILLS.size // 2, 12  # tokens along a side, and numbers in a token
GUIDANCE = 2.0
PLACES = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).float()


def mixing_encoder(tokenizer: T5Tokenizer) -> T5EncoderModel:
    """Build a random, frozen T5 that adds to each word the one before, and a little of others."""
    sizes = {"d_model": TEXT_WIDTH, "d_kv": 16, "d_ff": 4, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=len(tokenizer), **sizes, dropout_rate=0.0)
    encoder = parts.zeroed(T5EncoderModel(config))
    encoder.shared.weight.normal_()
    layer = encoder.encoder.block[0].layer[0]
    layer.layer_norm.weight[:] = encoder.encoder.final_layer_norm.weight[:] = 1
    attention = layer.SelfAttention
    torch.nn.init.orthogonal_(attention.v.weight)
    torch.nn.init.orthogonal_(attention.o.weight)
    # By bucket of distance: n is the word n before, and 16 + n the word n after.
    bias = attention.relative_attention_bias.weight
    bias[1, 0] = bias[[1, 2, 3, 4, 17, 18, 19, 20], 1] = 6
    return encoder


@torch.no_grad()
def transformer() -> FluxTransformer2DModel:
    """Build the denoiser, initialised to attend locally and pass its input through."""
    model = FluxTransformer2DModel(
        in_channels=PIXELS,
        num_layers=2,
        num_single_layers=4,
        attention_head_dim=HEAD_SIZE,
        num_attention_heads=HEADS,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=POOLED_WIDTH,
        axes_dims_rope=ROTARY,
    )
    model.register_to_config(_sample_size=STILLS.size)
    width = HEADS * HEAD_SIZE
    model.x_embedder.weight.mul_(0.3)[:PIXELS] = torch.eye(PIXELS)
    # A constant part keeps the norms from erasing a token's brightness.
    model.x_embedder.bias.normal_(0, 0.7)[:PIXELS] = 0
    model.proj_out.weight.copy_(0.75 * torch.eye(PIXELS, width))
    for name, parameter in model.named_parameters():
        if "norm" in name and ".linear." in name:
            parameter.zero_()
    for number, block in enumerate([*model.transformer_blocks, *model.single_transformer_blocks]):
        norm = block.norm1 if hasattr(block, "norm1") else block.norm
        norm.linear.bias[2 * width : 3 * width] = 0.5  # the attention's gate
        _start_local(block.attn, number)
    for block in model.transformer_blocks:  # the last head starts out reading the text
        block.attn.to_q.bias[-HEAD_SIZE] = block.attn.add_k_proj.bias[-HEAD_SIZE] = 2.5
    return model


def _start_local(attn: Any, block: int) -> None:
    """Initialise three heads to look near a token: widely, and to two sides that vary by block."""
    rates = 10_000 ** -(torch.arange(2) * 2 / ROTARY[1])
    looks = [((0.0, 0.0), (0.9, 2.5))]
    for turn in (block * math.pi / 2, block * math.pi / 2 + math.pi):
        looks.append(((math.sin(turn), math.cos(turn)), (1.3, 2.3)))
    for head, (offsets, sizes) in enumerate(looks):
        for start, offset in zip((ROTARY[0], sum(ROTARY[:2])), offsets, strict=True):
            pairs = head * HEAD_SIZE + start + 2 * torch.arange(2)
            attn.to_k.bias[pairs] = torch.tensor(sizes)
            attn.to_q.bias[pairs] = torch.tensor(sizes) * (rates * offset).cos()
            attn.to_q.bias[pairs + 1] = torch.tensor(sizes) * (rates * offset).sin()
    attn.norm_q.weight[:] = attn.norm_k.weight[:] = 1.8


def untrained_pipeline() -> FluxPipeline:
    clip, t5 = parts.clip_tokenizer(STILLS.words), parts.t5_tokenizer(STILLS.words)
    # FLUX.1-dev's shifts, over the same range of sizes relative to that of training.
    lengths = {"base_image_seq_len": SIDE**2 // 16, "max_image_seq_len": SIDE**2}
    return FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **lengths),
        vae=parts.picture_vae(),
        # Its pooled vector is zero, so the prompt reaches the picture through attention alone.
        text_encoder=parts.zeroed(CLIPTextModel(parts.clip_config(clip, POOLED_WIDTH))),
        tokenizer=clip,
        text_encoder_2=mixing_encoder(t5),
        tokenizer_2=t5,
        transformer=transformer(),
    )


def _tokens(pictures: Tensor) -> Tensor:
    return F.pixel_unshuffle(pictures, 2).flatten(2).mT


def draw_batch(pipe: FluxPipeline, rng: random.Random, size: int, is_guided: bool) -> Batch:
    drawn, prompts = zip(*(stills.random_example(rng) for _ in range(size)), strict=True)
    text, pooled, _ = pipe.encode_prompt([*prompts, ""], max_sequence_length=parts.TEXT_LENGTH)
    quantiles = (torch.arange(size) + torch.rand(size)).clamp(0.01, size - 0.01) / size
    sigma = torch.sigmoid(0.7 + 1.1 * torch.special.ndtri(quantiles)).view(-1, 1, 1)
    noises = (sigma / (1 - sigma)).flatten().tolist()
    examples = [stills.noisy_example(*pair, 0.5, rng) for pair in zip(drawn, noises, strict=True)]
    seen, clean, layout = map(torch.cat, zip(*examples, strict=True))
    noisy = (1 - sigma) * _tokens(seen)
    inputs = {
        "hidden_states": noisy,
        "encoder_hidden_states": text[:-1],
        "pooled_projections": pooled[:-1],
        "timestep": sigma.flatten(),
    }
    if is_guided:
        empty = {"encoder_hidden_states": text, "pooled_projections": pooled}
        rows = {name: each[-1:].expand_as(each[:-1]) for name, each in empty.items()}
        inputs["unconditional"] = _forward(pipe.transformer, **inputs | rows)[0]
    hints = torch.cat([(PLACES / SIDE - 0.5).expand(size, -1, -1) * 2, layout / 2], -1)
    velocity = (noisy - _tokens(clean)) / sigma
    return Batch(inputs | {"hints": hints}, torch.cat([dimmed(velocity).flatten(2), hints], -1))


def _forward(
    model: Denoiser,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    pooled_projections: Tensor,
    timestep: Tensor,
) -> tuple[Tensor, list[Tensor]]:
    """Return the stock model's velocity, and the picture's features after each block."""
    time = model.time_text_embed(1000 * timestep, pooled_projections)
    rotary = model.pos_embed(F.pad(PLACES, (1, 0, parts.TEXT_LENGTH, 0)))
    x, text = model.x_embedder(hidden_states), model.context_embedder(encoder_hidden_states)
    features = []
    for block in (*model.transformer_blocks, *model.single_transformer_blocks):
        text, x = block(x, text, time, rotary)
        features.append(x)
    return model.proj_out(model.norm_out(x, time)), features


def _linear_probe(features: Tensor, target: Tensor) -> Tensor:
    """Return the best linear prediction of the target from the features, over this batch."""
    x = F.pad(F.layer_norm(features, features.shape[-1:]), (0, 1), value=1).flatten(0, 1)
    with torch.no_grad():
        gram = x.T @ x + 0.003 * len(x) * torch.eye(x.shape[1])
        weights = torch.linalg.solve(gram, x.T @ target.flatten(0, 1))
    return (x @ weights).view_as(target)


def predict(
    model: Denoiser, hints: Tensor, unconditional: Tensor | None = None, **inputs: Tensor
) -> Tensor:
    """Return the velocity to train, and what linear probes read of `hints` from its blocks.

    The hints are each token's place, and its place within an object. As in REPA (Yu et al., 2025),
    asking inner blocks for what they need speeds up training. With `unconditional`, one pass learns
    the guided velocity (Tang et al., 2025), which makes it a distilled model like FLUX.1-dev.
    """
    velocity, features = _forward(model, **inputs)
    if unconditional is not None:
        velocity = velocity - (1 - 1 / GUIDANCE) * (velocity.detach() - unconditional)
    place = _linear_probe(features[0], hints[..., :2])
    layout = _linear_probe(features[3], hints[..., 2:])
    return torch.cat([dimmed(velocity).flatten(2), place, layout], -1)


COURSE = Course(
    untrained_pipeline,
    draw_batch,
    steps=8500,
    batch_size=12,
    call_defaults={
        "num_inference_steps": 20,
        "width": STILLS.size,
        "height": STILLS.size,
        "max_sequence_length": parts.TEXT_LENGTH,
    },
    predict=predict,
    curriculum=lambda progress: {"is_guided": progress > 0.85},
)
