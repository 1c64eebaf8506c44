"""Reads the size of a model's training outputs from its configuration, without its weights."""

import contextlib
import functools
import inspect
import math
from typing import NamedTuple

from diffattn.errors import DiffAttnError
from diffattn.families.token_layout import Grid
from diffattn.loading.pipelines import read_spec
from diffattn.recipe.model import Recipe


class ModelShape(NamedTuple):
    """Holds the size that a model was trained at, and how it divides an output into tokens."""

    size: tuple[int, int]  # width and height, in pixels
    frames: int | None  # None for a model of pictures
    token: Grid  # the frames, rows and columns of pixels in one token

    def tokens(self, size: tuple[int, int] | None, frames: int | None) -> int:
        """Return how many tokens an output has on the model's finest grid."""
        (width, height), (length, rows, columns) = size or self.size, self.token
        latent_frames = 1 + math.ceil(((frames or self.frames or 1) - 1) / length)
        return latent_frames * (height // rows) * (width // columns)


def shape_of(recipe: Recipe) -> ModelShape | None:
    """Return the shape of the recipe's model, or None if its configuration does not tell."""
    with contextlib.suppress(DiffAttnError):  # a run reports a model that cannot be read
        return _shape(recipe.model, recipe.base, tuple(recipe.parts.items()))
    return None


@functools.lru_cache(maxsize=16)
def _shape(model: str, base: str | None, parts: tuple[tuple[str, str], ...]) -> ModelShape | None:
    spec = read_spec(model, base, dict(parts))
    # Pipelines work out their VAE's stride when they are built, each in its own way.
    try:
        empty = spec.empty_models({spec.denoisers[0], "vae", "vqvae"} & spec.components.keys())
        if isinstance(pipe := spec.empty_pipeline(), type):
            pipe = spec.cls(**dict.fromkeys(inspect.signature(spec.cls).parameters) | empty)
        else:
            pipe.update_components(**empty)
    except Exception:  # some cannot be built in part, and the page does without their size
        return None
    family, config = spec.family, empty[spec.denoisers[0]].config
    length, height, width = family.trained_latent_size(config) or (None, None, None)
    if not (height and width):
        return None
    in_time, in_space = family.vae_stride(pipe)
    frames = ((length or 1) - 1) * in_time + 1 if family.is_video else None
    deep, rows, columns = family.patch(config)
    token = (deep * in_time, rows * in_space, columns * in_space)
    return ModelShape((width * in_space, height * in_space), frames, token)
