"""The parts of `demo:flux` before training, and a forward pass that is quick to train."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from diffusers.models.embeddings import apply_rotary_emb
from torch import Tensor
from transformers import CLIPTextModel, T5Config, T5EncoderModel, T5Tokenizer

from diffattn.protocols import Denoiser
from training import parts
from training.scenes import STILLS

HEADS, HEAD_SIZE, ROTARY = 4, 24, (4, 10, 10)
WIDTH, TEXT_WIDTH, POOLED_WIDTH = HEADS * HEAD_SIZE, 32, 4
SIDE, PIXELS = STILLS.size // 2, 12  # tokens along a side, and numbers in a token

NEAR = [(0, 1), (1, 0), (0, -1), (-1, 0)]
FAR = [(2 * row, 2 * column) for row, column in NEAR]
DIAGONAL = [(1, 1), (1, -1), (-1, -1), (-1, 1)]
# In these blocks each head attends to one fixed neighbour, as a convolution would. A model this
# small takes too long to learn such heads, and draws lopsided shapes without them.
NEIGHBOURS = {0: NEAR, 2: DIAGONAL, 3: FAR, 5: FAR, 6: NEAR, 7: NEAR}
PROBED = 6  # the block whose features must tell each token's place within its object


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
        num_layers=8,
        num_single_layers=1,
        attention_head_dim=HEAD_SIZE,
        num_attention_heads=HEADS,
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=POOLED_WIDTH,
        axes_dims_rope=ROTARY,
    )
    model.register_to_config(_sample_size=STILLS.size)
    model.x_embedder.weight.mul_(0.3)[:PIXELS] = torch.eye(PIXELS)
    # A constant part keeps the norms from erasing a token's brightness.
    model.x_embedder.bias.normal_(0, 0.7)[:PIXELS] = 0
    model.proj_out.weight.copy_(0.75 * torch.eye(PIXELS, WIDTH))
    # The fast waves of the timestep's embedding would only add noise.
    waves = model.time_text_embed.timestep_embedder.linear_1.weight
    parts.train_only(waves, torch.arange(256) % 128 >= 60)
    for name, parameter in model.named_parameters():
        if "norm" in name and ".linear." in name:
            parameter.zero_()
    for number, block in enumerate(model.transformer_blocks):
        _open_gates(block.norm1)
        if number in NEIGHBOURS:
            _fix_on_neighbours(block.attn, NEIGHBOURS[number], marks_border=number == 0)
            parts.zeroed(block.norm1_context)
            parts.zeroed(block.ff_context)
        else:
            _open_gates(block.norm1_context)
            _start_local(block.attn)
            # The last head starts out reading the text.
            block.attn.to_q.bias[-HEAD_SIZE] = block.attn.add_k_proj.bias[-HEAD_SIZE] = 2.5
        # Text tokens learn nothing by attention, so the padding cannot stand in for the words.
        parts.zeroed(block.attn.add_q_proj)
        parts.zeroed(block.attn.to_add_out)
    for block in model.single_transformer_blocks:
        _open_gates(block.norm)
        _start_local(block.attn)
    return model


def _open_gates(norm: Any) -> None:
    norm.linear.bias.view(-1, 3, WIDTH)[:, 2] = 0.5


def _aim(attn: Any, head: int, offsets: tuple[int, int], sizes: tuple[float, float]) -> None:
    """Point a head at an offset, by biases of these sizes on the two fastest rotary frequencies."""
    rates = 10_000 ** -(torch.arange(2) * 2 / ROTARY[1])
    for start, offset in zip((ROTARY[0], sum(ROTARY[:2])), offsets, strict=True):
        pairs = head * HEAD_SIZE + start + 2 * torch.arange(2)
        attn.to_k.bias[pairs] = torch.tensor(sizes)
        attn.to_q.bias[pairs] = torch.tensor(sizes) * (rates * offset).cos()
        attn.to_q.bias[pairs + 1] = torch.tensor(sizes) * (rates * offset).sin()


def _start_local(attn: Any) -> None:
    """Initialise two heads to look around a token, one widely and one closely."""
    _aim(attn, 0, (0, 0), (0.3, 2.5))
    _aim(attn, 1, (0, 0), (1.0, 2.5))
    attn.norm_q.weight[:] = attn.norm_k.weight[:] = 1.8


def _fix_on_neighbours(attn: Any, offsets: list[tuple[int, int]], marks_border: bool) -> None:
    """Freeze each head on one neighbour. Text tokens get a logit and a value of zero.

    With `marks_border`, only that neighbour outweighs them, so a head that looks past the edge of
    the picture returns nothing.
    """
    for part in (attn.to_q, attn.to_k, attn.add_k_proj, attn.add_v_proj):
        parts.zeroed(part)
    for head, offset in enumerate(offsets):
        _aim(attn, head, offset, (1.0, 1.0))
    if marks_border:
        attn.to_q.bias[::HEAD_SIZE], attn.to_k.bias[::HEAD_SIZE] = 1.9, -1.9
    for norm in (attn.norm_q, attn.norm_k):
        norm.requires_grad_(False).weight[:] = 5.1 if marks_border else 3.4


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


def _neighbour_block(block: Any, x: Tensor, time: Tensor, rotary: tuple[Tensor, ...]) -> Tensor:
    """Run a block whose attention is fixed, so that one matrix serves the whole batch."""
    attn, turns = block.attn, tuple(each[parts.TEXT_LENGTH :] for each in rotary)
    query, key = (
        apply_rotary_emb(norm(linear.bias.view(1, HEADS, 1, -1)).expand(-1, -1, SIDE**2, -1), turns)
        for norm, linear in ((attn.norm_q, attn.to_q), (attn.norm_k, attn.to_k))
    )
    logits = F.pad(query @ key.mT / HEAD_SIZE**0.5, (0, parts.TEXT_LENGTH))
    weights = F.threshold(logits.softmax(-1), 1e-9, 0)[0, ..., : SIDE**2]  # denormals are slow
    normed, gate, shift, scale, mlp_gate = block.norm1(x, emb=time)
    values = attn.to_v(normed).unflatten(2, (HEADS, -1))
    x = x + gate[:, None] * attn.to_out[0](
        torch.einsum("hqk,bkhd->bqhd", weights, values).flatten(2)
    )
    return x + mlp_gate[:, None] * block.ff(block.norm2(x) * (1 + scale[:, None]) + shift[:, None])


def forward(
    model: Denoiser,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    pooled_projections: Tensor,
    timestep: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the stock model's velocity, and the picture's features after the probed block."""
    time = model.time_text_embed(1000 * timestep, pooled_projections)
    places = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).float()
    rotary = model.pos_embed(F.pad(places, (1, 0, parts.TEXT_LENGTH, 0)))
    x, text = model.x_embedder(hidden_states), model.context_embedder(encoder_hidden_states)
    for number, block in enumerate([*model.transformer_blocks, *model.single_transformer_blocks]):
        if number in NEIGHBOURS:
            x = _neighbour_block(block, x, time, rotary)
        else:
            text, x = block(x, text, time, rotary)
        if number == PROBED:
            features = x
    return model.proj_out(model.norm_out(x, time)), features
