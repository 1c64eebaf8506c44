from diffattn.extend import Call

LAYOUT_LEVEL = 2  # 16 × 16 tokens in Stable Diffusion


def is_coarse(call: Call) -> bool:
    """Whether the layer settles the layout. A UNet's fine ones draw texture, and blur words."""
    geometry = call.geometry
    if not geometry.family.halves_grid:
        return True
    return geometry.level >= min(LAYOUT_LEVEL, len(geometry.config.block_out_channels) - 1)
