"""`demo:flux`: a FLUX pipeline on textured pictures, whose frozen encoders mix words."""

import math
import random
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from torch import Tensor
from transformers import CLIPTextModel, CLIPTokenizer, T5Config, T5EncoderModel, T5Tokenizer

from diffattn.protocols import Denoiser
from training import parts, stills
from training.course import Batch, Course, dimmed
from training.scenes import STILLS

HEADS, HEAD_SIZE, ROTARY = 4, 32, (4, 14, 14)
TEXT_WIDTH, POOLED_WIDTH = 32, 12
SIDE, PIXELS = STILLS.size // 2, 12  # tokens along a side, and numbers in a token
GUIDANCE = 2.0


def mixing_encoder(tokenizer: T5Tokenizer) -> T5EncoderModel:
    """Build a random, frozen T5 that adds to each word its neighbours and the whole prompt."""
    sizes = {"d_model": TEXT_WIDTH, "d_kv": 8, "d_ff": 4, "num_layers": 1, "num_heads": 4}
    config = T5Config(vocab_size=len(tokenizer), **sizes, dropout_rate=0.0)
    encoder = parts.zeroed(T5EncoderModel(config))
    encoder.shared.weight.normal_()[tokenizer.pad_token_id] = 0
    layer = encoder.encoder.block[0].layer[0]
    layer.layer_norm.weight[:] = encoder.encoder.final_layer_norm.weight[:] = 1
    attention = layer.SelfAttention
    torch.nn.init.orthogonal_(attention.v.weight)
    torch.nn.init.orthogonal_(attention.o.weight)
    # By bucket of distance: n is the word n before, and 16 + n the word n after.
    bias = attention.relative_attention_bias.weight
    bias[1, 0] = bias[17, 1] = 6
    bias[[1, 2, 3, 4, 17, 18, 19, 20], 2] = 3
    attention.o.weight[:, 16:] *= 3  # a mean of many words is short
    return encoder


def pooling_encoder(tokenizer: CLIPTokenizer) -> CLIPTextModel:
    """Build a CLIP whose pooled vector says which words the prompt has, but not their order."""
    encoder = parts.zeroed(CLIPTextModel(parts.clip_config(tokenizer, POOLED_WIDTH)))
    weights, known = encoder.state_dict(), tokenizer(" ".join(STILLS.words)).input_ids
    for name, weight in weights.items():
        if "token_embedding" in name:
            weight[known] = torch.eye(len(known), POOLED_WIDTH)
        elif name.endswith(("v_proj.weight", "out_proj.weight")):
            weight[:] = 3 * torch.eye(POOLED_WIDTH)
        elif "norm" in name and name.endswith("weight"):
            weight[:] = 1
    return encoder


@torch.no_grad()
def transformer() -> FluxTransformer2DModel:
    """Build the denoiser, initialised to attend locally and pass its input through."""
    model = FluxTransformer2DModel(
        in_channels=PIXELS,
        num_layers=2,
        num_single_layers=3,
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
    return model


def _start_local(attn: Any, block: int) -> None:
    """Initialise three heads to look near a token: widely, and to two sides that vary by block."""
    rates = 10_000 ** -(torch.arange(2) * 2 / ROTARY[1])
    looks = [((0.0, 0.0), (0.7, 2.5))]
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
        text_encoder=pooling_encoder(clip),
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
    sigma = torch.sigmoid(0.9 + 1.1 * torch.special.ndtri(quantiles)).view(-1, 1, 1)
    noises = (sigma / (1 - sigma)).flatten().tolist()
    examples = [stills.noisy_example(*pair) for pair in zip(drawn, noises, strict=True)]
    seen, clean = (_tokens(torch.cat(each)) for each in zip(*examples, strict=True))
    noisy = (1 - sigma) * seen
    inputs = {
        "hidden_states": noisy,
        "encoder_hidden_states": text[:-1],
        "pooled_projections": pooled[:-1],
        "timestep": sigma.flatten(),
    }
    if is_guided:
        empty = {"encoder_hidden_states": text, "pooled_projections": pooled}
        rows = {name: each[-1:].expand_as(each[:-1]) for name, each in empty.items()}
        inputs["unconditional"] = _velocity(pipe.transformer, **inputs | rows)
    return Batch(inputs, dimmed((noisy - clean) / sigma))


def _velocity(model: Denoiser, **inputs: Tensor) -> Tensor:
    places = F.pad(torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)), (1, 0))
    ids = {"img_ids": places.float(), "txt_ids": torch.zeros(parts.TEXT_LENGTH, 3)}
    return model(**inputs, **ids, return_dict=False)[0]


def predict(model: Denoiser, unconditional: Tensor | None = None, **inputs: Tensor) -> Tensor:
    """Return the prediction to train. With `unconditional`, one pass learns the guided velocity.

    That is model guidance (Tang et al., 2025), and makes it a distilled model like FLUX.1-dev.
    """
    velocity = _velocity(model, **inputs)
    if unconditional is not None:
        velocity = velocity - (1 - 1 / GUIDANCE) * (velocity.detach() - unconditional)
    return dimmed(velocity)


COURSE = Course(
    untrained_pipeline,
    draw_batch,
    steps=5500,
    batch_size=16,
    call_defaults={
        "num_inference_steps": 20,
        "width": STILLS.size,
        "height": STILLS.size,
        "max_sequence_length": parts.TEXT_LENGTH,
    },
    predict=predict,
    curriculum=lambda progress: {"is_guided": progress > 0.75},
)
