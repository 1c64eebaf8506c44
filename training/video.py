"""`demo:video`: a CogVideoX pipeline that predicts the clean frames."""

import math
import random

import torch
from diffusers import CogVideoXDPMScheduler, CogVideoXPipeline, CogVideoXTransformer3DModel
from torch import Tensor
from transformers import T5Config, T5EncoderModel, T5Tokenizer

from diffattn import compat
from training import parts
from training.course import Batch, Course, examples, schedule
from training.scenes import COLOURS, GROUND, VIDEOS, World

PATCH = 4
TEXT_LENGTH = 12
WORD_CODES = len(VIDEOS.words) + 2  # the end of the text, and all else
TEXT_WIDTH = WORD_CODES + len(COLOURS)
REACH = 4  # tokens from a colour to its direction, inclusive: "red circle moving left"


def text_encoder(tokenizer: T5Tokenizer) -> T5EncoderModel:
    """Build a T5 that gives each token one-hot codes for its word and its phrase's colour."""
    config = T5Config(
        vocab_size=len(tokenizer),
        d_model=TEXT_WIDTH,
        d_kv=len(COLOURS),
        d_ff=4,
        num_layers=1,
        num_heads=1,
        dropout_rate=0.0,
    )
    model = parts.zeroed(T5EncoderModel(config))
    known = tokenizer(" ".join(VIDEOS.words)).input_ids
    words = model.get_input_embeddings().weight
    words[:, len(known)] = 1
    words[known] = torch.eye(len(known), TEXT_WIDTH)
    layer = model.encoder.block[0].layer[0]
    layer.layer_norm.weight[:] = TEXT_WIDTH**-0.5  # which undoes the norm
    attention = layer.SelfAttention
    # Bucket n is the token n places back. Each token averages the colours within reach.
    attention.relative_attention_bias.weight[REACH:] = -100.0
    attention.v.weight[:, [VIDEOS.words.index(c) for c in COLOURS]] = torch.eye(len(COLOURS))
    attention.o.weight[WORD_CODES:] = REACH * torch.eye(len(COLOURS))
    model.encoder.final_layer_norm.weight[:] = 1
    return model


def blank_transformer(
    world: World, heads: int, head_size: int, depth: int
) -> CogVideoXTransformer3DModel:
    return CogVideoXTransformer3DModel(
        num_attention_heads=heads,
        attention_head_dim=head_size,
        num_layers=depth,
        in_channels=3,
        out_channels=3,
        time_embed_dim=64,
        text_embed_dim=TEXT_WIDTH,
        max_text_seq_length=TEXT_LENGTH,
        sample_width=world.size,
        sample_height=world.size,
        sample_frames=world.frames,
        patch_size=PATCH,
        temporal_compression_ratio=1,
        use_rotary_positional_embeddings=True,
        use_learned_positional_embeddings=True,
    )


@torch.no_grad()
def transformer(heads: int = 3, head_size: int = 32, depth: int = 4) -> CogVideoXTransformer3DModel:
    """Build the denoiser, initialised so that tokens start out attending to their neighbours."""
    model = blank_transformer(VIDEOS, heads, head_size, depth)
    embed, width = model.patch_embed, heads * head_size
    patterns, places = smooth_patterns(), _place_codes()
    embed.proj.weight.mul_(0.1)[: len(patterns)] = patterns
    embed.proj.bias.zero_()
    table = torch.zeros_like(embed.pos_embedding)
    table[0, TEXT_LENGTH:, len(patterns) : len(patterns) + places.shape[1]] = places
    del embed.pos_embedding  # a buffer, which would not learn
    embed.pos_embedding = torch.nn.Parameter(table)
    start_gently(model, width, ground=2 * GROUND - 1)
    keep_words_distinct(model, width)
    return model


def start_gently(model: CogVideoXTransformer3DModel, width: int, ground: float) -> None:
    """Initialise a model to draw the background, and to let similar tokens attend to each other."""
    model.proj_out.weight *= 0.1
    model.proj_out.bias[:] = ground
    model.norm_out.linear.weight.zero_()
    for block in model.transformer_blocks:
        block.attn1.to_k.weight.copy_(block.attn1.to_q.weight)
        for norm in (block.norm1, block.norm2):
            norm.linear.weight.zero_()
            norm.linear.bias.zero_()[2 * width : 3 * width] = 0.3  # the picture's gate


def smooth_patterns() -> Tensor:
    """Return the nine lowest cosine patterns of a patch, in each channel: (27, 3, patch, patch)."""
    cosines = (torch.arange(3)[:, None] * (torch.arange(PATCH) + 0.5) * math.pi / PATCH).cos()
    cosines /= cosines.norm(dim=1, keepdim=True)
    return torch.einsum("cd,iy,jx->cijdyx", torch.eye(3), cosines, cosines).flatten(0, 2)


def _place_codes() -> Tensor:
    """Return position codes, (tokens, 32): waves in time and space, some moving with objects."""
    side, drift = VIDEOS.size // PATCH, VIDEOS.speed / PATCH
    along_x = [(0.0, 0, k) for k in (0.35, 0.7, 1.4)]
    along_x += [(sign * drift * k, 0, k) for sign in (-1, 1) for k in (0.5, 1.1)]
    frequencies = [
        (0.4, 0, 0),
        (math.pi - 0.1, 0, 0),
        *along_x,
        *((t, x, y) for t, y, x in along_x),
    ]
    places = torch.cartesian_prod(*(torch.arange(n) for n in (VIDEOS.frames, side, side)))
    return 1.2 * parts.waves(places.float() @ torch.tensor(frequencies).T)


def keep_words_distinct(model: CogVideoXTransformer3DModel, width: int) -> None:
    """Let a text token's value hold its own word alone, so that the picture must attend to it.

    The phrase's colour lies in the last channels, which keys read and values do not. The gates of
    the text stay shut, so no block writes to it.
    """
    own = torch.arange(width) < width - len(COLOURS)
    projection = model.patch_embed.text_proj
    projection.weight.normal_(std=0.25)
    parts.train_only(projection.weight, own[:, None] == (torch.arange(TEXT_WIDTH) < WORD_CODES))
    projection.weight[~own, WORD_CODES:] = 1.5 * torch.eye(len(COLOURS))
    all_but_text_gate = torch.arange(6 * width) < 5 * width
    for block in model.transformer_blocks:
        parts.train_only(block.attn1.to_v.weight, own)
        for norm in (block.norm1, block.norm2):
            parts.train_only(norm.linear.weight, all_but_text_gate[:, None])
            parts.train_only(norm.linear.bias, all_but_text_gate)


def pipeline_around(model: CogVideoXTransformer3DModel) -> CogVideoXPipeline:
    tokenizer = parts.t5_tokenizer(VIDEOS.words)
    return CogVideoXPipeline(
        tokenizer=tokenizer,
        text_encoder=text_encoder(tokenizer),
        vae=parts.video_vae(model.config.sample_width),
        transformer=model,
        # It adds fresh noise at each step, which settles an object that lies between two places.
        scheduler=CogVideoXDPMScheduler(**schedule(beta=0.008), snr_shift_scale=1.0),
    )


def draw_batch(
    pipe: CogVideoXPipeline,
    rng: random.Random,
    size: int,
    world: World = VIDEOS,
    occupancy: float = 0,
) -> Batch:
    prompts, timesteps, noisy, clean = examples(world, pipe.scheduler, rng, size, occupancy)
    text, _ = pipe.encode_prompt(prompts, None, False, max_sequence_length=TEXT_LENGTH)
    rotary = compat.rotary_embeddings(pipe, world.size, world.frames, noisy.device)
    inputs = {
        "hidden_states": noisy,
        "encoder_hidden_states": text,
        "timestep": timesteps,
        "image_rotary_emb": rotary,
    }
    return Batch(inputs, target=clean)


COURSE = Course(
    lambda: pipeline_around(transformer()),
    draw_batch,
    steps=3000,
    batch_size=8,
    call_defaults={
        "num_inference_steps": 20,
        "guidance_scale": 1.0,
        "max_sequence_length": TEXT_LENGTH,
    },
)
