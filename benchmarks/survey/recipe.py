"""The sizes and inputs that most classes share, and the record of how one class differs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

Medium = Literal["picture", "video", "sound", "other"]
Grid = tuple[int, int, int]

ROWS, WORDS, CHANNELS, HEADS, HEAD_DIM = 2, 7, 4, 2, 16
WIDTH = HEADS * HEAD_DIM
PICTURE: Grid = (1, 6, 10)
VIDEO: Grid = (3, 4, 6)


def noise(*shape: int, seed: int = 0) -> torch.Tensor:
    """Normal noise that depends only on its arguments, so no recipe changes another's."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash((*shape, seed))))


def tokens(*shape: int) -> torch.Tensor:
    """Ids below 64, distinct along the last axis when it has no more than 64 places."""
    return noise(*shape).argsort(dim=-1) % 64


def raster(*sizes: int) -> torch.Tensor:
    """The coordinates of every cell of a grid, a row each, the last axis fastest."""
    return torch.cartesian_prod(*(torch.arange(size) for size in sizes)).float()


def each(value: float, *shape: int) -> torch.Tensor:
    """One value for every batch row, or for every place of `shape` in every row."""
    return torch.full((ROWS, *shape), value)


TEXT = noise(ROWS, WORDS, WIDTH)
LENGTHS = torch.tensor([5, WORDS])
MASK = (torch.arange(WORDS) < LENGTHS[:, None]).long()
POOLED = noise(ROWS, WIDTH)
HALFWAY = each(0.5)  # For the classes whose time runs from 0 to 1, not to 1000.

_NAMES_BY_VALUE: dict[Any, str] = {
    2: """num_layers num_single_layers num_hidden_layers n_layers depth num_mmdit_layers
        num_single_dit_layers mmdit_layers num_visual_blocks num_attention_heads num_heads n_heads
        n_kv_heads num_kv_heads num_key_value_heads num_cross_attention_heads
        audio_num_attention_heads""",
    1: "num_refiner_layers n_refiner_layers num_text_blocks layers_per_block",
    CHANNELS: """in_channels out_channels in_visual_dim out_visual_dim audio_in_channels
        audio_out_channels""",
    8: "norm_num_groups condition_dim",
    HEAD_DIM: """attention_head_dim head_dim cross_attention_head_dim audio_attention_head_dim
        multiple_of""",
    WIDTH: """hidden_size dim model_dim cross_attention_dim joint_attention_dim caption_channels
        caption_projection_dim pooled_projection_dim text_dim text_embed_dim text_embed_2_dim
        cap_feat_dim context_in_dim in_text_dim in_text_dim2 time_dim time_embed_dim freq_dim
        time_embed_hidden_dim audio_cross_attention_dim image_embed_dim""",
    2 * WIDTH: "ffn_dim ff_dim intermediate_size ffn_hidden_size vocab_size",
    (4, 6, 6): "axes_dims_rope axes_dim_rope rope_axes_dim axes_dims rope_dim_list rope_dim",
}
# Constructor arguments by name: a class gets those that it takes.
CONFIG = {name: value for value, names in _NAMES_BY_VALUE.items() for name in names.split()}

# Forward arguments by name, likewise. The latents suit patches of 2×2.
INPUTS: dict[str, Any] = {
    "timestep": each(500.0),
    "encoder_hidden_states": TEXT,
    "encoder_attention_mask": MASK,
    "encoder_hidden_states_mask": MASK,
    "pooled_projections": POOLED,
    "img_ids": raster(*PICTURE),
    "txt_ids": torch.zeros(WORDS, 3),
    "original_size": torch.tensor([[96.0, 160.0]] * ROWS),
    "target_size": torch.tensor([[96.0, 160.0]] * ROWS),
    "crop_coords": each(0.0, 2),
}
LATENTS: dict[Medium, dict[str, torch.Tensor]] = {
    "picture": {
        "hidden_states": noise(ROWS, CHANNELS, 12, 20),
        "sample": noise(ROWS, CHANNELS, 6, 10),
    },
    "video": {
        "hidden_states": noise(ROWS, CHANNELS, 3, 8, 12),
        "sample": noise(ROWS, CHANNELS, *VIDEO),
    },
    "sound": {"hidden_states": noise(ROWS, CHANNELS, 20)},
    "other": {},
}


@dataclass(frozen=True)
class Recipe:
    """How one class differs from the shared tables."""

    medium: Medium
    grid: Grid | None
    config: dict[str, Any]
    inputs: dict[str, Any] = field(default_factory=dict)
    reads_text: bool = True

    def sized(self, **config: Any) -> Recipe:
        """With these constructor arguments too."""
        return replace(self, config=self.config | config)

    def given(self, **inputs: Any) -> Recipe:
        """With these inputs too. None leaves one out; a function is called with the model."""
        return replace(self, inputs=self.inputs | inputs)

    def on(self, grid: Grid) -> Recipe:
        """For a class that cannot take the usual grid."""
        return replace(self, grid=grid)

    def textless(self) -> Recipe:
        """For a class whose attention gets no sequence of text tokens."""
        return replace(self, reads_text=False)


def picture(**config: Any) -> Recipe:
    return Recipe("picture", PICTURE, config)


def video(**config: Any) -> Recipe:
    return Recipe("video", VIDEO, config)


def sound(**config: Any) -> Recipe:
    return Recipe("sound", None, config)


def other(**config: Any) -> Recipe:
    return Recipe("other", None, config)
