"""Recipes for the video models whose caller lays out one sequence of several kinds of token."""

from __future__ import annotations

import torch
from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

from benchmarks.survey.recipe import (
    CHANNELS,
    HALFWAY,
    POOLED,
    ROWS,
    TEXT,
    VIDEO,
    WIDTH,
    WORDS,
    Recipe,
    noise,
    raster,
    tokens,
    video,
)
from benchmarks.survey.videos import AXES, CELLS, CHANNELS_LAST


def _cosmos3() -> Recipe:
    """One unbatched sequence: causal text, then the video."""
    words, cells = torch.arange(WORDS), torch.arange(WORDS, WORDS + CELLS)
    places = raster(*VIDEO) + torch.tensor([WORDS + 15000, 0, 0])
    return video(
        latent_channel=CHANNELS, patch_latent_dim=4 * CHANNELS, rope_axes_dim=(4, 2, 2)
    ).given(
        input_ids=tokens(WORDS),
        text_indexes=words,
        position_ids=torch.cat([words.expand(3, -1), places.T], dim=1),
        und_len=WORDS,
        sequence_length=WORDS + CELLS,
        vision_tokens=[noise(1, CHANNELS, 3, 8, 12)],
        vision_token_shapes=[VIDEO],
        vision_sequence_indexes=cells,
        vision_mse_loss_indexes=cells,
        vision_timesteps=torch.full((CELLS,), 500.0),
        vision_noisy_frame_indexes=[AXES[0]],
    )


def _kandinsky_speech() -> Recipe:
    """One row, behind a reference picture and the last frame of the chunk before."""
    memory_places = [torch.tensor([-1]), *AXES[1:]]
    return video(
        in_audio_dim=WIDTH, num_audio_blocks=1, audio_inject_layers=(1,), enable_framepack=False
    ).given(
        hidden_states=CHANNELS_LAST[:1],
        encoder_hidden_states=TEXT[:1],
        pooled_projections=POOLED[:1],
        timestep=torch.tensor([500.0]),
        audio_hidden_states=noise(1, 9, WIDTH),
        reference_hidden_states=noise(1, 1, 8, 12, CHANNELS),
        memory_hidden_states=(torch.zeros(1, 1, 8, 12, CHANNELS),) * 3,
        visual_rope_pos=AXES,
        reference_rope_pos=[torch.tensor([40]), *AXES[1:]],
        memory_rope_pos=(memory_places,) * 3,
        text_rope_pos=torch.arange(WORDS),
        audio_rope_pos=torch.arange(9),
    )


def _minimax() -> Recipe:
    """One sequence of text, stereo sound and video, tagged 1, 2 and 0."""
    positions, tags, cells, sounds, words, *_ = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        torch.ones(WORDS, dtype=torch.long), 3, 8, 12, 5, (1, 2, 2), 2, audio_tag=2, video_tag=0
    )
    return video(rope_freq_dim=2).given(
        hidden_states=noise(ROWS, CELLS, 4 * CHANNELS),
        audio_hidden_states=noise(ROWS, len(sounds), CHANNELS),
        timestep=HALFWAY[:1],
        timestep_indices=torch.zeros_like(tags),
        token_tags=tags,
        position_ids=positions,
        video_indices=cells,
        audio_indices=sounds,
        text_indices=words,
    )


RECIPES: dict[str, Recipe] = {
    "Cosmos3OmniTransformer": _cosmos3(),
    "KandinskyS2VTransformer3DModel": _kandinsky_speech(),
    "MiniMaxH3Transformer3DModel": _minimax(),
}
