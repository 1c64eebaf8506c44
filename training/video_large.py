"""`demo:video-large`: like `demo:video`, on 8,192 tokens and a textured, moving ground."""

import math
import random
from typing import Any

import torch
from diffusers import CogVideoXPipeline, CogVideoXTransformer3DModel
from torch import Tensor

from training import parts, sampled, video
from training.course import Batch, Course, dimmed
from training.scenes import COLOURS, DIRECTIONS, SHAPES
from training.scenes import LARGE_VIDEOS as WORLD
from training.video import PATCH, TEXT_LENGTH

HEADS, HEAD_SIZE, DEPTH = 2, 64, 4
SIDE = WORLD.size // PATCH

# What the channels of a token hold at first.
PIXELS, TIMES, PLACES, IS_TEXT = slice(0, 27), slice(27, 35), slice(35, 83), 83
FOLLOWED, BLURRED = slice(84, 111), slice(111, 114)  # what the first block's two heads gather
WORDS = slice(114, 125)  # what the second block reads in the prompt

# Within a head, where the rotary pairs of rows and of columns start, and the fastest four's rates.
ROTARY_STARTS = (16, 40)
ROTARY_RATES = 10_000 ** -(torch.arange(4) / 12)
BARELY_ROTATED = torch.cat([torch.arange(12, 16), torch.arange(32, 40), torch.arange(56, 64)])
SIGNS = torch.tensor([1.0, -1.0])  # a pair that a LayerNorm leaves in its direction
BARELY_ROTATED_SIGNS = SIGNS.repeat(len(BARELY_ROTATED) // 2)


@torch.no_grad()
def transformer() -> CogVideoXTransformer3DModel:
    model = video.blank_transformer(WORLD, HEADS, HEAD_SIZE, DEPTH)
    embed, width = model.patch_embed, HEADS * HEAD_SIZE
    embed.proj.weight.mul_(0.05)[PIXELS] = 0.7 * video.smooth_patterns()
    embed.proj.bias.zero_()
    embed.pos_embedding = torch.zeros(embed.pos_embedding.shape)
    embed.pos_embedding[0, TEXT_LENGTH:, TIMES.start : PLACES.stop] = _place_codes()
    video.start_gently(model, width, ground=0)
    _gather_evidence(model.transformer_blocks[0].attn1)
    for block in model.transformer_blocks[1:]:
        _notice_text(block.attn1)
    video.keep_words_distinct(model, width)
    _read_prompt(embed.text_proj, model.transformer_blocks[1].attn1)
    return model


def _place_codes() -> Tensor:
    """Return position codes, (tokens, 56): waves in time and space, some moving with objects."""
    t, y, x = torch.cartesian_prod(*map(torch.arange, (WORLD.frames, SIDE, SIDE))).T[..., None]
    rates = torch.tensor([math.pi / 16, math.pi / 8, math.pi / 4, math.pi / 2])
    drifts = (-WORLD.speed / PATCH, 0, WORLD.speed / PATCH)
    places = torch.cat([rates * (axis - drift * t) for axis in (y, x) for drift in drifts], dim=1)
    times = ROTARY_RATES * WORLD.drift / PATCH * t
    return torch.cat([parts.waves(times), parts.waves(places)], dim=1)


def _gather_evidence(attn: Any) -> None:
    """Initialise one head to follow the background's drift, and another to blur colours."""
    weight, bias = attn.to_q.weight.zero_(), attn.to_q.bias.zero_()
    sines, cosines = torch.arange(TIMES.start, TIMES.stop).chunk(2)
    for start in ROTARY_STARTS:
        # Turning back by the frame what RoPE turns by the place leaves the place on the ground.
        pairs = start + 2 * torch.arange(len(ROTARY_RATES))
        weight[pairs, cosines], weight[pairs + 1, sines] = 4.0, -4.0
        blurring = bias[HEAD_SIZE + start :]
        blurring[4:6], blurring[6:8] = 3.0 * SIGNS, 7.0 * SIGNS
    bias[HEAD_SIZE + BARELY_ROTATED] = 3.5 * BARELY_ROTATED_SIGNS
    attn.to_k.load_state_dict(attn.to_q.state_dict())
    attn.norm_q.weight[:] = attn.norm_k.weight[:] = 1.7

    read, write = attn.to_v.weight.zero_(), attn.to_out[0].weight.mul_(0.1)
    attn.to_v.bias.zero_()
    read[PIXELS, PIXELS], write[FOLLOWED, PIXELS] = 2 * torch.eye(27), 2 * torch.eye(27)
    colours = slice(HEAD_SIZE, HEAD_SIZE + 3)
    read[colours, 0:27:9], write[BLURRED, colours] = 3 * torch.eye(3), 3 * torch.eye(3)


def _notice_text(attn: Any) -> None:
    """Boost the initial attention to the text, which among 8,192 keys is too weak to learn from."""
    attn.norm_q.bias[BARELY_ROTATED] = 1.5 * BARELY_ROTATED_SIGNS
    attn.to_k.weight.view(HEADS, HEAD_SIZE, -1)[:, BARELY_ROTATED, IS_TEXT] = (
        0.6 * BARELY_ROTATED_SIGNS
    )


def _read_prompt(projection: Any, attn: Any) -> None:
    """Initialise the second head to copy the colours, shapes and directions in the prompt."""
    words = [WORLD.words.index(word) for word in (*COLOURS, *SHAPES, *DIRECTIONS)]
    own, in_head = slice(len(words)), slice(HEAD_SIZE, HEAD_SIZE + len(words))
    projection.weight[own] = projection.weight[IS_TEXT] = 0
    projection.weight[range(len(words)), words] = projection.weight[IS_TEXT, words] = 1.5
    attn.to_q.bias[HEAD_SIZE + BARELY_ROTATED] = 3 * BARELY_ROTATED_SIGNS
    attn.to_v.weight[in_head] = attn.to_v.bias[in_head] = 0
    attn.to_v.weight[in_head, own] = torch.eye(len(words))
    attn.to_out[0].weight[WORDS, in_head] = 4 * torch.eye(len(words))


def curriculum(progress: float) -> dict[str, Any]:
    """Start with the object on all its tracks, and thin them out. End on a denser sample.

    A single object covers so few tokens that the model would never learn what a direction means.
    """
    occupancy = min(1, 2 ** (1 - 10 * progress)) if progress < 0.4 else 0
    return {"occupancy": occupancy, "cell": 4 if progress < 0.92 else 2}


def draw_batch(
    pipe: CogVideoXPipeline, rng: random.Random, size: int, occupancy: float, cell: int
) -> Batch:
    inputs, clean = video.draw_batch(pipe, rng, size, WORLD, occupancy)
    sample = sampled.one_per_cell(WORLD.frames, SIDE, cell)
    return Batch({**inputs, "sample": sample}, dimmed(sampled.patches(clean, PATCH)[:, sample]))


def predict(model: CogVideoXTransformer3DModel, **inputs: Any) -> Tensor:
    return dimmed(sampled.predict(model, **inputs))


COURSE = Course(
    lambda: video.pipeline_around(transformer()),
    draw_batch,
    steps=5000,
    batch_size=4,
    call_defaults={**video.COURSE.call_defaults, "num_inference_steps": 15},
    predict=predict,
    curriculum=curriculum,
)
