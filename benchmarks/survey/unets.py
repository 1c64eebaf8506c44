"""Recipes for the U-Nets that denoise a picture or a video."""

from __future__ import annotations

from typing import Any

import torch

from benchmarks.survey.recipe import (
    CHANNELS,
    HALFWAY,
    HEADS,
    POOLED,
    ROWS,
    TEXT,
    VIDEO,
    WIDTH,
    Recipe,
    each,
    noise,
    picture,
    tokens,
    video,
)


def levels(kind: str, attention: str = "CrossAttn") -> dict[str, Any]:
    """Two levels, with attention at full size and in the middle block."""
    return {
        "block_out_channels": (WIDTH, WIDTH),
        "down_block_types": (f"{attention}DownBlock{kind}", f"DownBlock{kind}"),
        "up_block_types": (f"UpBlock{kind}", f"{attention}UpBlock{kind}"),
    }


# These classes read `attention_head_dim` as the number of heads.
HEAD_COUNT = {"attention_head_dim": HEADS, "num_attention_heads": None}
TEXT_PER_FRAME = TEXT.repeat_interleave(VIDEO[0], dim=0)

RECIPES: dict[str, Recipe] = {
    "DreamLiteUNetModel": picture(
        block_out_channels=(WIDTH, WIDTH),
        down_block_types=("DreamLiteCrossAttnDownBlock2D",) * 2,
        up_block_types=("DreamLiteCrossAttnUpBlock2D",) * 2,
        num_kv_heads=1,
        **HEAD_COUNT,
    ),
    "I2VGenXLUNet": video(**levels("3D"), num_attention_heads=None).given(
        fps=each(16),
        image_latents=noise(ROWS, CHANNELS, *VIDEO, seed=1),
        image_embeddings=POOLED[:, None],
    ),
    # Its first level has no attention.
    "Kandinsky3UNet": picture(
        time_embedding_dim=WIDTH,
        groups=4,
        layers_per_block=2,
        block_out_channels=(WIDTH, 2 * WIDTH),
        encoder_hid_dim=WIDTH,
    ).given(sample=noise(ROWS, CHANNELS, 12, 20), timestep=torch.tensor(500.0)),
    # As the prior, which keeps one size throughout.
    "StableCascadeUNet": picture(
        conditioning_dim=WIDTH,
        block_out_channels=(WIDTH, WIDTH),
        num_attention_heads=(HEADS, HEADS),
        down_num_layers_per_block=(1, 1),
        up_num_layers_per_block=(1, 1),
        clip_text_in_channels=WIDTH,
        clip_text_pooled_in_channels=WIDTH,
        clip_image_in_channels=WIDTH,
        switch_level=(False,),
    ).given(
        timestep_ratio=HALFWAY,
        clip_text=TEXT,
        clip_text_pooled=POOLED[:, None],
        clip_img=each(0.0, 1, WIDTH),
    ),
    "UNet2DConditionModel": picture(**levels("2D"), **HEAD_COUNT).given(
        encoder_attention_mask=None  # Stable Diffusion's pipelines pass none.
    ),
    "UNet2DModel": picture(**levels("2D", "Attn")).textless(),
    "UNet3DConditionModel": video(**levels("3D"), num_attention_heads=None),
    "UNetMotionModel": video(**levels("Motion"), motion_num_attention_heads=HEADS).given(
        encoder_hidden_states=TEXT_PER_FRAME
    ),
    # Its cross-attention reads one embedding of a picture.
    "UNetSpatioTemporalConditionModel": video(
        **levels("SpatioTemporal"),
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=3 * 8,
    )
    .given(
        sample=noise(ROWS, 3, CHANNELS, 4, 6),
        encoder_hidden_states=POOLED[:, None],
        added_time_ids=torch.tensor([[6.0, 127.0, 0.02]] * ROWS),
    )
    .textless(),
    "UVit2DModel": picture(
        in_channels=WIDTH,
        block_out_channels=WIDTH,
        cond_embed_dim=WIDTH,
        encoder_hidden_size=WIDTH,
        micro_cond_encode_dim=8,
        micro_cond_embed_dim=5 * 8,
        codebook_size=64,
        num_res_blocks=1,
        block_num_heads=HEADS,
    ).given(
        input_ids=tokens(ROWS, 60).view(ROWS, 6, 10),
        pooled_text_emb=POOLED,
        micro_conds=torch.tensor([[160.0, 96.0, 0.0, 0.0, 6.0]] * ROWS),
    ),
}
