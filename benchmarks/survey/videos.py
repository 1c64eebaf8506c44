"""Recipes for the transformers that denoise a video."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import diffusers
import torch
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

from benchmarks.survey.recipe import (
    CHANNELS,
    HEAD_DIM,
    HEADS,
    MASK,
    ROWS,
    TEXT,
    VIDEO,
    WIDTH,
    WORDS,
    Recipe,
    each,
    noise,
    video,
)

CELLS = 3 * 4 * 6
CPU = torch.device("cpu")
AXES = [torch.arange(size) for size in VIDEO]
UNPATCHED = noise(ROWS, CHANNELS, *VIDEO)
PACKED = noise(ROWS, CELLS, CHANNELS)
FRAMES_FIRST = noise(ROWS, 3, CHANNELS, 8, 12)
CHANNELS_LAST = noise(ROWS, 3, 8, 12, CHANNELS)

ANYFLOW = video().given(
    hidden_states=FRAMES_FIRST, timestep=each(500.0, 3), r_timestep=each(250.0, 3)
)
COGVIDEO = video(
    sample_frames=9,
    sample_height=8,
    sample_width=12,
    max_text_seq_length=WORDS,
    use_rotary_positional_embeddings=True,
).given(
    hidden_states=FRAMES_FIRST,
    image_rotary_emb=get_3d_rotary_pos_embed(HEAD_DIM, ((0, 0), (4, 6)), (4, 6), 3),
)
HUNYUAN = video().given(guidance=each(6000.0), encoder_attention_mask=MASK.float())
LTX = video().given(hidden_states=PACKED, num_frames=3, height=4, width=6)


def _history(frames: int) -> torch.Tensor:
    """What precedes the first chunk of a video that is made chunk by chunk."""
    return each(0.0, CHANNELS, frames, 8, 12)


def _allegro_rotary(model: Any) -> Any:
    pipeline = SimpleNamespace(transformer=model, vae_scale_factor_spatial=1)
    return diffusers.AllegroPipeline._prepare_rotary_positional_embeddings(
        pipeline, ROWS, 8, 12, 3, CPU
    )


def _anyflow_cache(model: Any) -> dict[int, dict[str, torch.Tensor]]:
    shape = (2, ROWS, HEADS, 3 * CELLS, HEAD_DIM)
    return {
        block: {"full_cache": torch.zeros(shape), "compressed_cache": torch.zeros(shape)}
        for block in range(len(model.blocks))
    }


def _wan_animate_2() -> Recipe:
    """The pass that fills the cache: the denoising pass compiles a flex attention mask."""
    return video(in_dim=2 * CHANNELS, out_dim=CHANNELS, text_len=WORDS, use_img_emb=False).given(
        hidden_states=list(noise(ROWS, CHANNELS, 3, 8, 12)),
        condition_latents=list(noise(ROWS, CHANNELS, 3, 8, 12, seed=1)),
        encoder_hidden_states=[TEXT[0, :5], TEXT[1]],
        kv_cache=WanAnimate2KVCache(2),
        kv_cache_mode="extract",
        seq_len=CELLS,
        offset_grid_sizes=torch.tensor([VIDEO] * ROWS),
    )


RECIPES: dict[str, Recipe] = {
    # Its rotary embedding gives each of three axes an even share of a head.
    "AllegroTransformer3DModel": video(attention_head_dim=12, cross_attention_dim=24).given(
        image_rotary_emb=_allegro_rotary
    ),
    "AnyFlowFARTransformer3DModel": ANYFLOW.given(
        chunk_partition=[3],
        kv_cache=_anyflow_cache,
        kv_cache_flag={"num_cached_chunks": 0, "is_cache_step": False},
    ),
    "AnyFlowTransformer3DModel": ANYFLOW,
    "ChronoEditTransformer3DModel": video(),
    "CogVideoXTransformer3DModel": COGVIDEO,
    "ConsisIDTransformer3DModel": COGVIDEO,
    # Without the padding mask's channel, which needs torchvision.
    "CosmosTransformer3DModel": video(
        adaln_lora_dim=8, max_size=(4, 16, 16), concat_padding_mask=False
    ).given(fps=24),
    "EasyAnimateTransformer3DModel": video(patch_size=2),
    "HeliosTransformer3DModel": video().given(
        indices_hidden_states=torch.arange(20, 23)[None],
        indices_latents_history_short=torch.tensor([[0, 19]]),
        indices_latents_history_mid=torch.arange(17, 19)[None],
        indices_latents_history_long=torch.arange(1, 17)[None],
        latents_history_short=_history(2),
        latents_history_mid=_history(2),
        latents_history_long=_history(16),
    ),
    # Text to video still passes picture embeddings, all zero, and an empty second text.
    "HunyuanVideo15Transformer3DModel": video(task_type="t2v").given(
        hidden_states=UNPATCHED,
        encoder_attention_mask=MASK.float(),
        encoder_hidden_states_2=each(0.0, 3, WIDTH),
        encoder_attention_mask_2=each(0.0, 3),
        image_embeds=each(0.0, 2, WIDTH),
    ),
    "HunyuanVideoFramepackTransformer3DModel": HUNYUAN.sized(
        has_image_proj=True, image_proj_dim=WIDTH, has_clean_x_embedder=True
    ).given(
        image_embeds=noise(ROWS, 3, WIDTH),
        indices_latents=torch.arange(1, 4),
        indices_latents_clean=torch.tensor([0, 4]),
        indices_latents_history_2x=torch.arange(5, 7),
        indices_latents_history_4x=torch.arange(7, 23),
        latents_clean=noise(ROWS, CHANNELS, 2, 8, 12),
        latents_history_2x=_history(2),
        latents_history_4x=_history(16),
    ),
    "HunyuanVideoTransformer3DModel": HUNYUAN,
    "Kandinsky5Transformer3DModel": video().given(
        hidden_states=CHANNELS_LAST, visual_rope_pos=AXES, text_rope_pos=torch.arange(WORDS)
    ),
    # Its sparse attention works on blocks of 8×8 tokens.
    "Kandinsky6SRTransformer3DModel": video()
    .given(hidden_states=noise(ROWS, 3, 8, 16, 2 * CHANNELS + 1))
    .on((3, 8, 16))
    .textless(),
    "Kandinsky6Transformer3DModel": video(visual_cond=False).given(
        hidden_states=CHANNELS_LAST,
        audio_hidden_states=noise(ROWS, 9, 20),
        encoder_attention_mask=MASK.bool(),
    ),
    "LTX2VideoTransformer3DModel": LTX.given(
        audio_hidden_states=noise(ROWS, 9, CHANNELS),
        audio_num_frames=9,
        audio_encoder_hidden_states=noise(ROWS, WORDS, WIDTH, seed=1),
        audio_encoder_attention_mask=MASK,
    ),
    "LTXVideoTransformer3DModel": LTX.given(
        encoder_attention_mask=MASK.bool(), rope_interpolation_scale=(8 / 25, 32, 32)
    ),
    "LatteTransformer3DModel": video(
        patch_size=2, sample_size=8, video_length=3, norm_type="ada_norm_single"
    ).given(encoder_attention_mask=None),
    "MochiTransformer3DModel": video().given(encoder_attention_mask=MASK.bool()),
    "MotifVideoTransformer3DModel": video(image_embed_dim=None).given(
        encoder_attention_mask=MASK.bool()
    ),
    "PAN2Transformer3DModel": video(),
    "SanaVideoTransformer3DModel": video(),
    "SanaWMLTX2RefinerTransformer3DModel": video().given(
        hidden_states=PACKED,
        timestep=each(500.0, CELLS),
        video_rotary_emb=lambda model: model.build_rotary_emb_for_absolute_positions(
            ROWS, [0, 1, 2], 4, 6, CPU, 24.0
        ),
    ),
    "SanaWMTransformer3DModel": video(
        softmax_every_n=2, linear_head_dim=HEAD_DIM, chunk_plucker_channels=CHANNELS
    ).given(
        hidden_states=UNPATCHED,
        timestep=each(500.0, 1, 3),
        encoder_hidden_states=TEXT[:, None],
        encoder_attention_mask=None,
        mask=MASK,
        # A camera at rest: its pose, then its focal lengths and centre.
        camera_conditions=torch.cat([torch.eye(4).flatten(), torch.tensor([6, 6, 3, 2])]).repeat(
            ROWS, 3, 1
        ),
        chunk_plucker=noise(ROWS, CHANNELS, *VIDEO, seed=1),
    ),
    "SkyReelsV2Transformer3DModel": video(),
    "WanAnimate2Transformer3DModel": _wan_animate_2(),
    # The first frame is the reference picture, so there are poses and faces for the other two.
    "WanAnimateTransformer3DModel": video(
        in_channels=2 * CHANNELS + 4,
        latent_channels=CHANNELS,
        image_dim=WIDTH,
        added_kv_proj_dim=WIDTH,
        motion_encoder_channel_sizes={"4": 8, "8": 8},
        motion_encoder_size=8,
        motion_style_dim=8,
        motion_dim=4,
        motion_encoder_dim=8,
        face_encoder_hidden_dim=8,
        inject_face_latents_blocks=2,
    ).given(
        hidden_states=noise(ROWS, 2 * CHANNELS + 4, 3, 8, 12),
        # Attention takes the last 512 tokens as text and any before them as the picture's.
        encoder_hidden_states=torch.cat([TEXT, each(0.0, 512 - WORDS, WIDTH)], dim=1),
        encoder_hidden_states_image=noise(ROWS, 3, WIDTH),
        pose_hidden_states=noise(ROWS, CHANNELS, 2, 8, 12),
        face_pixel_values=noise(ROWS, 3, 5, 8, 8),
    ),
    "WanTransformer3DModel": video(),
    "WanVACETransformer3DModel": video(vace_layers=[0], vace_in_channels=CHANNELS).given(
        control_hidden_states=noise(ROWS, CHANNELS, 3, 8, 12, seed=1),
        control_hidden_states_scale=torch.ones(1),
    ),
}
