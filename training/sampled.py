"""A CogVideoX transformer's prediction at a sample of its tokens, for training on one core.

The first block attends to every token, so it averages the noise as it will in a generation. Later
blocks attend to the sample alone, in which each key counts for those that it stands for. With every
token in the sample, this is the stock model.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb
from torch import Tensor

from diffattn.protocols import Denoiser


def one_per_cell(frames: int, side: int, cell: int) -> Tensor:
    """Return the number of one random token from each square of `cell` × `cell` tokens."""
    tokens = torch.arange(frames * side * side).view(frames, side, side)
    cells = tokens.unfold(1, cell, cell).unfold(2, cell, cell).reshape(-1, cell * cell)
    return cells.gather(1, torch.randint(cell * cell, (len(cells), 1)))[:, 0]


def patches(clips: Tensor, patch: int) -> Tensor:
    """Reshape (batch, frames, channels, height, width) to (batch, tokens, channels × patch²)."""
    return F.pixel_unshuffle(clips, patch).permute(0, 1, 3, 4, 2).flatten(1, 3)


@torch.autocast("cpu", torch.bfloat16)  # twice as fast, where the CPU has instructions for it
def predict(
    model: Denoiser,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor],
    sample: Tensor,
) -> Tensor:
    """Predict the `patches` of the sampled tokens. No block may write to the text."""
    embed, length = model.patch_embed, encoder_hidden_states.shape[1]
    time = model.time_embedding(model.time_proj(timestep))
    text = embed.text_proj(encoder_hidden_states).float()
    pixels = patches(hidden_states, embed.patch_size)
    x = F.linear(pixels, embed.proj.weight.flatten(1), embed.proj.bias)
    x = x.float() + embed.pos_embedding[:, length:]

    # Relative to the other sampled keys, the text and a query's own key stand for themselves alone.
    alone = -math.log((x.shape[1] - 1) / (len(sample) - 1))
    bias = alone * F.pad(torch.eye(len(sample)), (length, 0), value=1).bfloat16()
    rotary = [table[sample] for table in image_rotary_emb]
    for index, block in enumerate(model.transformer_blocks):
        keys, words, gate, _ = block.norm1(x, text, time)
        if index == 0:
            x, queries = x[:, sample], keys[:, sample]
            out = _attend(block.attn1, (queries, rotary), (keys, image_rotary_emb), words, 0)
        else:
            out = _attend(block.attn1, (keys, rotary), (keys, rotary), words, bias)
        x = x + gate * out
        normed, _, gate, _ = block.norm2(x, text, time)
        x = x + gate * block.ff(normed)
    return model.proj_out(model.norm_out(model.norm_final(x), temb=time))


def _attend(
    attn: Any, queries: tuple[Tensor, Any], keys: tuple[Tensor, Any], words: Tensor, bias: Any
) -> Tensor:
    """Run one attention layer on queries and keys that each come with their rotary tables."""

    def heads(x: Tensor) -> Tensor:
        return x.unflatten(2, (attn.heads, -1)).transpose(1, 2)

    q = apply_rotary_emb(attn.norm_q(heads(attn.to_q(queries[0]))), queries[1])
    k = apply_rotary_emb(attn.norm_k(heads(attn.to_k(keys[0]))), keys[1])
    k = torch.cat([attn.norm_k(heads(attn.to_k(words))), k], dim=2)
    v = heads(attn.to_v(torch.cat([words, keys[0]], dim=1)))
    # Written out, since a CPU's fused attention gains nothing from bfloat16.
    out = (attn.scale * q @ k.mT + bias).softmax(-1) @ v
    return attn.to_out[0](out.transpose(1, 2).flatten(2))
