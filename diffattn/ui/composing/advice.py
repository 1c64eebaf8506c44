"""Notes on valid settings that would do nothing, or did nothing in the last run."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from diffattn.extend import Sparse
from diffattn.processors.words.emphasis import Emphasis
from diffattn.recipe.model import Recipe
from diffattn.recipe.registry import workflow_classes
from diffattn.ui.composing.composition import ParsedForm
from diffattn.ui.composing.wording import Message
from diffattn.ui.runner import Comparison


class OutputShape(NamedTuple):
    """Holds the default output size, token size and frame count of a bundled model."""

    side: int  # pixels, by default
    token: int  # pixels on a token's side
    frames: int = 1


LARGE = "demo:video-large"
SHAPES = {
    "demo:dit": OutputShape(48, 4),
    "demo:unet": OutputShape(48, 4),
    "demo:flux": OutputShape(32, 2),
    "demo:video": OutputShape(32, 4, 8),
    LARGE: OutputShape(128, 4, 8),
}


def tokens_of(recipe: Recipe) -> int | None:
    """Return how many tokens the recipe's output has, or None unless it uses a demo model."""
    if not (shape := SHAPES.get(recipe.model)):
        return None
    sides = recipe.size or (shape.side, shape.side)
    return (recipe.frames or shape.frames) * math.prod(side // shape.token for side in sides)


def before_run(parsed: ParsedForm) -> Iterator[Message]:
    """Yield a note for each setting that will not do what it seems to."""
    settings = parsed.settings
    has_own_size = settings.get("image") or parsed.workflow
    shape = {name: settings[name] for name in ("model", "size", "frames") if name in settings}
    tokens = None if has_own_size else tokens_of(Recipe.model_validate(shape))
    for id, method in parsed.methods.items():
        if isinstance(method, Sparse) and tokens and tokens < method.min_tokens:
            offers = {"Set min tokens to 0": {f"{id}.min_tokens": "0"}}
            if method.min_tokens <= (tokens_of(Recipe(model=LARGE)) or 0):
                offers = {f"Use {LARGE}": {"model": LARGE, "size": "", "frames": ""}} | offers
            text = (
                f"It will do nothing here: {shape['model']} has {tokens} tokens, and layers with "
                f"fewer than {method.min_tokens} (`min_tokens`) stay dense."
            )
            yield Message(id, text, offers)
        if isinstance(method, Emphasis) and not settings.get("emphasis", True):
            text = "It will do nothing while `emphasis` is off."
            yield Message(id, text, {"Turn that on": {"emphasis": True}})
    if settings.get("image") and not any(
        x.kind in workflow_classes() for x in parsed.composition.cards
    ):
        yield Message("image", "With no workflow, the model starts from this picture.")


def after_run(parsed: ParsedForm, comparison: Comparison) -> Iterator[Message]:
    """Yield a note for each card whose processor did nothing, with the report's reason."""
    entries = comparison.processed.result.report.entries
    for kind in dict.fromkeys(each.processor for each in entries):
        cards = [each for each in parsed.composition.cards if each.kind == kind]
        for card, entry in zip(cards, (x for x in entries if x.processor == kind), strict=False):
            if comparison.did_nothing(entry):
                why = f": {'; '.join(entry.notes)}" if entry.notes else ""
                yield Message(card.id, f"It did nothing in the last run{why}.")
