"""Notes on what is sound and yet would not do what it seems to."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from diffattn.extend import Sparse
from diffattn.processors.words.emphasis import Emphasis
from diffattn.recipe.catalogue import workflow_classes
from diffattn.recipe.model import Recipe
from diffattn.ui.composing.composition import Reading, Remark


class Canvas(NamedTuple):
    side: int  # pixels, by default
    token: int  # pixels on a token's side
    frames: int = 1


LARGE = "demo:video-large"
CANVASES = {
    "demo:dit": Canvas(48, 4),
    "demo:unet": Canvas(48, 4),
    "demo:flux": Canvas(32, 2),
    "demo:video": Canvas(32, 4, 8),
    LARGE: Canvas(128, 4, 8),
}


def tokens_of(recipe: Recipe) -> int | None:
    """Of a bundled model's picture. Of others the run itself tells."""
    if not (canvas := CANVASES.get(recipe.model)):
        return None
    sides = recipe.size or (canvas.side, canvas.side)
    return (recipe.frames or canvas.frames) * math.prod(side // canvas.token for side in sides)


def advice(reading: Reading) -> Iterator[Remark]:
    settings = reading.settings
    has_own_size = settings.get("image") or reading.workflow
    shape = {name: settings[name] for name in ("model", "size", "frames") if name in settings}
    tokens = None if has_own_size else tokens_of(Recipe.model_validate(shape))
    for id, method in reading.methods.items():
        if isinstance(method, Sparse) and tokens and tokens < method.min_tokens:
            offers = {"Set min tokens to 0": {f"{id}.min_tokens": "0"}}
            if method.min_tokens <= (tokens_of(Recipe(model=LARGE)) or 0):
                offers = {f"Use {LARGE}": {"model": LARGE, "size": "", "frames": ""}} | offers
            text = (
                f"It will do nothing here: {shape['model']} has {tokens} tokens, and layers with "
                f"fewer than {method.min_tokens} (`min_tokens`) stay dense."
            )
            yield Remark(id, text, offers)
        if isinstance(method, Emphasis) and not settings.get("emphasis", True):
            text = "It will do nothing while `emphasis` is off."
            yield Remark(id, text, {"Turn that on": {"emphasis": True}})
    if settings.get("image") and not any(
        x.kind in workflow_classes() for x in reading.composition.cards
    ):
        yield Remark("image", "With no workflow, the model starts from this picture.")
