"""Notes on valid settings that would do nothing, or did nothing in the last run."""

from collections.abc import Iterator

from diffattn.extend import Sparse
from diffattn.processors.words.emphasis import Emphasis
from diffattn.recipe.registry import workflow_classes
from diffattn.ui.composing.composition import ParsedForm
from diffattn.ui.composing.wording import Message
from diffattn.ui.model_shape import ModelShape
from diffattn.ui.runner import Comparison


def too_few_tokens(parsed: ParsedForm, shape: ModelShape) -> Iterator[Message]:
    """Yield a note for each sparse processor that would stay dense at the output's size."""
    if parsed.settings.get("image") or parsed.workflow:  # which bring a size of their own
        return
    recipe = parsed.recipe_of("size", "frames")
    tokens = shape.tokens(recipe.size, recipe.frames)
    for id, method in parsed.methods.items():
        if isinstance(method, Sparse) and tokens < method.min_tokens:
            text = (
                f"It will do nothing here: at this size no layer has more than {tokens} tokens, "
                f"and layers with fewer than {method.min_tokens} (`min_tokens`) stay dense."
            )
            yield Message(id, text, {"Set min tokens to 0": {f"{id}.min_tokens": "0"}})


def before_run(parsed: ParsedForm) -> Iterator[Message]:
    """Yield a note for each setting that will not do what it seems to."""
    settings = parsed.settings
    for id, method in parsed.methods.items():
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
