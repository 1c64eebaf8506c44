"""Recipes for the sound models, the priors and the blocks that are no denoiser of their own."""

from __future__ import annotations

import torch
from diffusers.models.embeddings import get_1d_rotary_pos_embed

from benchmarks.survey.recipe import (
    CHANNELS,
    HALFWAY,
    HEAD_DIM,
    HEADS,
    MASK,
    POOLED,
    ROWS,
    TEXT,
    WIDTH,
    WORDS,
    Recipe,
    each,
    noise,
    other,
    sound,
)
from benchmarks.survey.unets import HEAD_COUNT, levels

STEPS = 20
CHANNELS_LAST = noise(ROWS, STEPS, CHANNELS)

RECIPES: dict[str, Recipe] = {
    "AceStepTransformer1DModel": sound(
        in_channels=3 * CHANNELS, audio_acoustic_hidden_dim=CHANNELS, sliding_window=4
    ).given(
        hidden_states=CHANNELS_LAST,
        timestep=HALFWAY,
        timestep_r=HALFWAY,
        context_latents=noise(ROWS, STEPS, 2 * CHANNELS),
    ),
    # Each layer attends to itself, to a language model's summary, and to the text.
    "AudioLDM2UNet2DConditionModel": sound(
        **levels("2D"), **HEAD_COUNT, cross_attention_dim=[[None, WIDTH, WIDTH]] * 2
    ).given(
        sample=noise(ROWS, CHANNELS, 10, 6),
        encoder_hidden_states=noise(ROWS, 8, WIDTH),
        encoder_attention_mask=None,
        encoder_hidden_states_1=TEXT,
        encoder_attention_mask_1=MASK,
    ),
    "DreamLiteTransformer2DModel": other(in_channels=WIDTH, out_channels=WIDTH).given(
        hidden_states=noise(ROWS, WIDTH, 6, 10), timestep=None
    ),
    "LongCatAudioDiTTransformer": sound(
        dit_dim=WIDTH, dit_depth=2, dit_heads=HEADS, dit_text_dim=WIDTH, latent_dim=CHANNELS
    ).given(
        hidden_states=CHANNELS_LAST,
        timestep=HALFWAY,
        encoder_attention_mask=MASK.bool(),
        attention_mask=each(True, STEPS),
        latent_cond=each(0.0, STEPS, CHANNELS),
    ),
    "MiniMaxMusic3RVQDepthDecoder": other(audio_vocab_size=64)
    .given(inputs_embeds=noise(ROWS, 8, WIDTH))
    .textless(),
    # Its condition is joined to the latents as channels, step by step.
    "MiniMaxMusic3Transformer1DModel": sound(ff_inner_dim=WIDTH, rotary_dim=8)
    .given(timestep=HALFWAY, encoder_hidden_states=noise(ROWS, STEPS, 8))
    .textless(),
    "PriorTransformer": other(embedding_dim=WIDTH, num_embeddings=WORDS).given(
        hidden_states=noise(ROWS, WIDTH, seed=1), proj_embedding=POOLED, attention_mask=MASK.bool()
    ),
    "RFD4ProteinaTransformer": other(
        nlayers=2,
        token_dim=WIDTH,
        nheads=HEADS,
        dim_cond=WIDTH,
        pair_repr_dim=8,
        latent_dim=CHANNELS,
        t_emb_dim=8,
        tri_mult_c=8,
        feats_seq=("xt_bb_ca", "xt_local_latents"),
        feats_pair_repr=("xt_bb_ca_pair_dists",),
    )
    .given(
        bb_ca=noise(ROWS, STEPS, 3),
        local_latents=CHANNELS_LAST,
        bb_ca_time=HALFWAY,
        local_latents_time=HALFWAY,
        padding_mask=each(True, STEPS),
        conditioning={
            "is_in_context_conditioning": each(False, STEPS),
            "supports_local_latent": each(True, STEPS),
        },
    )
    .textless(),
    # Its rotary embedding turns 32 channels of a head, whatever the head's size.
    "StableAudio3DiTModel": sound(
        io_channels=CHANNELS,
        embed_dim=2 * WIDTH,
        cond_token_dim=WIDTH,
        global_cond_dim=WIDTH,
        num_memory_tokens=4,
    ).given(timestep=HALFWAY, global_hidden_states=POOLED),
    "StableAudioDiTModel": sound(
        num_key_value_attention_heads=HEADS,
        global_states_input_dim=WIDTH,
        cross_attention_input_dim=WIDTH,
    ).given(
        timestep=HALFWAY[:1],
        global_hidden_states=POOLED[:, None],
        encoder_attention_mask=None,
        rotary_embedding=get_1d_rotary_pos_embed(
            HEAD_DIM // 2, STEPS + 1, use_real=True, repeat_interleave_real=False
        ),
    ),
    # It attends to encoded notes, not to text.
    "T5FilmDecoder": sound(
        input_dims=CHANNELS, targets_length=STEPS, d_model=WIDTH, d_kv=HEAD_DIM, d_ff=WIDTH
    )
    .given(
        encodings_and_masks=[(TEXT, MASK.bool())],
        decoder_input_tokens=CHANNELS_LAST,
        decoder_noise_time=HALFWAY,
    )
    .textless(),
    "TransformerTemporalModel": other(in_channels=WIDTH, cross_attention_dim=None)
    .given(
        hidden_states=noise(ROWS * 3, WIDTH, 4, 6),
        num_frames=3,
        timestep=None,
        encoder_hidden_states=None,
    )
    .textless(),
    # Its blocks have a head for every 32 channels.
    "UNet1DModel": sound(extra_in_channels=2 * WIDTH, block_out_channels=(WIDTH, WIDTH, 2 * WIDTH))
    .given(sample=noise(ROWS, CHANNELS, 64), timestep=torch.tensor(0.5))
    .textless(),
}
