"""Recipes for the transformers that denoise a picture."""

from __future__ import annotations

import diffusers
import torch
from diffusers.models.embeddings import get_2d_rotary_pos_embed, get_2d_rotary_pos_embed_lumina
from diffusers.modular_pipelines.minimax_h3_image.before_denoise import build_image_packed_sequence

from benchmarks.survey.recipe import (
    CHANNELS,
    HALFWAY,
    HEAD_DIM,
    LENGTHS,
    MASK,
    PICTURE,
    POOLED,
    ROWS,
    TEXT,
    WIDTH,
    WORDS,
    Recipe,
    each,
    noise,
    picture,
    raster,
    tokens,
)

CELLS = 6 * 10
UNPATCHED = noise(ROWS, CHANNELS, 6, 10)
PACKED_2X2 = noise(ROWS, CELLS, 4 * CHANNELS)
JOINT_MASK = torch.cat([MASK, each(1, CELLS)], dim=1)
PLACES = torch.arange(WORDS)[:, None]
PACKED = picture().given(hidden_states=noise(ROWS, CELLS, CHANNELS), timestep=HALFWAY)
FOUR_AXES = PACKED.sized(axes_dims_rope=(4, 4, 4, 4))


def _ideogram() -> Recipe:
    """Text and picture share one sequence, padded on the left."""
    positions, segments, kinds = diffusers.Ideogram4Pipeline._prepare_ids(
        LENGTHS.tolist(), 6, 10, WORDS, torch.device("cpu")
    )
    return picture(adaln_dim=WIDTH, llm_features_dim=WIDTH, mrope_section=(4, 2, 2)).given(
        hidden_states=noise(ROWS, WORDS + CELLS, CHANNELS),
        encoder_hidden_states=torch.cat([TEXT, each(0.0, CELLS, WIDTH)], dim=1),
        timestep=HALFWAY,
        position_ids=positions,
        segment_ids=segments,
        indicator=kinds,
    )


def _omnigen() -> Recipe:
    """Left padding, causal text, one time token, then a picture that sees everything."""
    place = torch.arange(WORDS + 1 + CELLS)
    query, key, padding = place[:, None], place[None], (WORDS - LENGTHS)[:, None, None]
    visible = (((key <= query) | (query > WORDS)) & (key >= padding)) | (query < padding)
    factors = [1.0] * (HEAD_DIM // 2)
    return picture(
        pad_token_id=63,
        pos_embed_max_size=16,
        rope_scaling={"short_factor": factors, "long_factor": factors},
    ).given(
        timestep=HALFWAY,
        input_ids=tokens(ROWS, WORDS),
        input_img_latents=[],
        input_image_sizes={},
        attention_mask=visible.float(),
        position_ids=(place - padding[:, 0]).clamp(min=0),
    )


def _minimax() -> Recipe:
    positions, tags, cells, words, _ = build_image_packed_sequence(
        torch.ones(WORDS, dtype=torch.long), [], 12, 20, (1, 2, 2), image_tag=0
    )
    return picture(rope_freq_dim=2).given(
        hidden_states=PACKED_2X2,
        timestep=HALFWAY[:1],
        timestep_indices=torch.zeros_like(tags),
        token_tags=tags,
        position_ids=positions,
        image_indices=cells,
        text_indices=words,
        pdd_step_index=0,
    )


RECIPES: dict[str, Recipe] = {
    "AuraFlowTransformer2DModel": picture(pos_embed_max_size=256).given(timestep=HALFWAY),
    # A resampler turns the text into gist tokens; the second block also attends to the text.
    "BriaFibo2Transformer2DModel": picture(
        injection_layer_ids=(1,), min_num_gist_tokens=8, max_num_gist_tokens=8, gist_step=4
    ).given(
        timestep=HALFWAY,
        encoder_hidden_states=noise(ROWS, 2, WORDS, WIDTH),
        encoder_attention_mask=MASK.bool(),
    ),
    "BriaFiboTransformer2DModel": PACKED.sized(text_encoder_dim=WIDTH).given(
        timestep=each(500.0),
        pooled_projections=None,
        text_encoder_layers=list(noise(4, ROWS, WORDS, WIDTH)),
        joint_attention_kwargs={"attention_mask": JOINT_MASK.bool()[:, None, None]},
    ),
    "BriaTransformer2DModel": PACKED.given(timestep=each(500.0), pooled_projections=None),
    "ChromaTransformer2DModel": PACKED.sized(
        approximator_hidden_dim=WIDTH, approximator_layers=1
    ).given(attention_mask=JOINT_MASK.float()),
    "CogView3PlusTransformer2DModel": picture(pos_embed_max_size=16),
    "CogView4Transformer2DModel": picture(rope_axes_dim=(16, 16)),
    # It takes the square root of the token count for both sides.
    "DiTTransformer2DModel": picture(sample_size=16)
    .given(hidden_states=noise(ROWS, CHANNELS, 16, 16), class_labels=torch.tensor([1, 2]))
    .on((1, 8, 8))
    .textless(),
    "ErnieImageTransformer2DModel": picture(text_in_dim=WIDTH).given(
        hidden_states=UNPATCHED, text_bth=TEXT, text_lens=LENGTHS
    ),
    "Flux2Transformer2DModel": FOUR_AXES.given(
        img_ids=raster(*PICTURE, 1).long().repeat(ROWS, 1, 1),
        txt_ids=raster(1, 1, 1, WORDS).long().repeat(ROWS, 1, 1),
        guidance=each(4.0),
    ),
    "Flux3Transformer2DModel": FOUR_AXES.given(
        img_ids=raster(*PICTURE, 1) / 2, txt_ids=raster(1, 1, 1, WORDS)
    ),
    "FluxTransformer2DModel": PACKED,
    "GlmImageTransformer2DModel": picture(prior_vq_quantizer_codebook_size=64).given(
        prior_token_id=tokens(ROWS, CELLS), prior_token_drop=each(False, CELLS)
    ),
    "HiDreamImageTransformer2DModel": picture(
        patch_size=2,
        caption_channels=[WIDTH, WIDTH],
        text_emb_dim=WIDTH,
        axes_dims_rope=(8, 4, 4),
        max_resolution=(16, 16),
        llama_layers=[0, 1, 2, 3],
    ).given(
        img_ids=None,
        timesteps=each(500.0),
        encoder_hidden_states_t5=TEXT,
        encoder_hidden_states_llama3=noise(4, ROWS, WORDS, WIDTH),
        pooled_embeds=POOLED,
    ),
    "HunyuanDiT2DModel": picture(
        patch_size=2, cross_attention_dim_t5=WIDTH, text_len=WORDS, text_len_t5=WORDS
    ).given(
        text_embedding_mask=MASK,
        encoder_hidden_states_t5=noise(ROWS, WORDS, WIDTH, seed=1),
        text_embedding_mask_t5=MASK,
        image_meta_size=torch.tensor([[96.0, 160.0, 96.0, 160.0, 0.0, 0.0]] * ROWS),
        style=each(0),
        image_rotary_emb=get_2d_rotary_pos_embed(
            HEAD_DIM, ((0, 0), (6, 10)), (6, 10), output_type="pt"
        ),
    ),
    # The second text holds the words to be drawn, and is empty when the prompt quotes none.
    "HunyuanImageTransformer2DModel": picture(rope_axes_dim=(8, 8)).given(
        hidden_states=UNPATCHED,
        encoder_hidden_states_2=each(0.0, 3, WIDTH),
        encoder_attention_mask_2=each(0, 3),
    ),
    "Ideogram4Transformer2DModel": _ideogram(),
    "JoyImageEditPlusTransformer3DModel": picture().given(
        hidden_states=noise(ROWS, CELLS, CHANNELS, 1, 2, 2), shape_list=[[PICTURE]] * ROWS
    ),
    "JoyImageEditTransformer3DModel": picture().given(
        hidden_states=noise(ROWS, 1, CHANNELS, 1, 12, 20)
    ),
    "Krea2Transformer2DModel": PACKED.sized(
        text_hidden_dim=WIDTH,
        num_text_layers=3,
        text_num_attention_heads=2,
        text_num_key_value_heads=2,
        text_intermediate_size=WIDTH,
    ).given(
        encoder_hidden_states=noise(ROWS, WORDS, 3, WIDTH),
        encoder_attention_mask=MASK.bool(),
        position_ids=torch.cat([torch.zeros(WORDS, 3), raster(*PICTURE)]),
    ),
    "LongCatImageTransformer2DModel": PACKED.given(
        txt_ids=PLACES * torch.tensor([0.0, 1.0, 1.0]),
        img_ids=raster(*PICTURE) + torch.tensor([1, WORDS, WORDS]),
    ),
    "Lumina2Transformer2DModel": picture().given(timestep=HALFWAY),
    "LuminaNextDiT2DModel": picture().given(
        timestep=HALFWAY,
        encoder_mask=MASK,
        image_rotary_emb=get_2d_rotary_pos_embed_lumina(HEAD_DIM, 16, 16),
        cross_attention_kwargs={},
    ),
    "MiniMaxH3ImageTransformer2DModel": _minimax(),
    "NucleusMoEImageTransformer2DModel": PACKED.sized(
        in_channels=4 * CHANNELS,
        num_layers=5,  # The first three and the last have no experts.
        mlp_ratio=6.0,  # Any less rounds the dense layers down to no channels.
        num_experts=4,
        moe_intermediate_dim=WIDTH,
        capacity_factors=2.0,
    ).given(hidden_states=PACKED_2X2, img_shapes=[PICTURE] * ROWS),
    "OmniGenTransformer2DModel": _omnigen(),
    "OvisImageTransformer2DModel": PACKED.given(txt_ids=PLACES * torch.tensor([0.0, 1.0, 1.0])),
    "PRXTransformer2DModel": picture(axes_dim=[8, 8]).given(
        timestep=HALFWAY, attention_mask=MASK.bool()
    ),
    "PixArtTransformer2DModel": picture(sample_size=16).given(
        added_cond_kwargs={"resolution": None, "aspect_ratio": None}
    ),
    # `img_mask` marks the text encoder's picture slots, each of which stands for four tokens.
    "QwenImage21Transformer2DModel": PACKED.given(
        img_shapes=[[PICTURE]] * ROWS,
        img_mask=torch.cat([each(False, WORDS), each(True, CELLS // 4)], dim=1),
    ),
    "QwenImageTransformer2DModel": PACKED.sized(in_channels=4 * CHANNELS).given(
        hidden_states=PACKED_2X2, img_shapes=[[PICTURE]] * ROWS
    ),
    "SD3Transformer2DModel": picture(sample_size=16, pos_embed_max_size=16),
    "SanaTransformer2DModel": picture().given(hidden_states=UNPATCHED),
    # As VQ-Diffusion uses it: a square of discrete codes.
    "Transformer2DModel": picture(
        in_channels=None,
        out_channels=None,
        sample_size=8,
        num_vector_embeds=64,
        num_embeds_ada_norm=10,
        norm_type="ada_norm",
    )
    .given(hidden_states=tokens(ROWS, 64), timestep=torch.tensor(5), encoder_attention_mask=None)
    .on((1, 8, 8)),
    "ZImageTransformer2DModel": picture().given(
        x=list(noise(ROWS, CHANNELS, 1, 12, 20)),
        t=HALFWAY,
        cap_feats=[row[:length] for row, length in zip(TEXT, LENGTHS, strict=True)],
    ),
}
