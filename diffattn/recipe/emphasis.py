"""A recipe's prompts with and without their weights, and the Emphasis that those need."""

import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from diffattn.errors import error_field
from diffattn.extend import Processor
from diffattn.prompts import markup
from diffattn.prompts.markup_checks import SIGN, Grammar
from diffattn.recipe.model import Recipe

if TYPE_CHECKING:
    from diffattn.processors.words.emphasis import Emphasis

_ANY_SIGN = re.compile(SIGN)
# From the first word with a sign of markup to the last. The text around it needs no parsing.
_MARKED_SPAN = re.compile(rf"(?<!\S)\S*{SIGN}(?:.*{SIGN})?\S*", re.DOTALL)


def without_markup(recipe: Recipe, text: str) -> str:
    """Return a prompt as the text encoder gets it under this recipe."""
    span = recipe.emphasis and _ANY_SIGN.search(text) and _MARKED_SPAN.search(text)
    if not span:
        return text
    return text[: span.start()] + _plain_text(span[0], grammar_of(recipe)) + text[span.end() :]


def grammar_of(recipe: Recipe) -> Grammar:
    """Return the grammar in which the recipe's prompts write their weights."""
    return listed.grammar if recipe.processors and (listed := _own_emphasis(recipe)) else "explicit"


def texts_of(recipe: Recipe) -> list[str]:
    """Return every text that will be encoded, negative prompts and the processors' included."""
    own = [getattr(each, name) for each in recipe.processors for name in each.prompt_settings]
    return _strings([*prompts_of(recipe), recipe.negative, *second_prompts(recipe).values(), *own])


def second_prompts(recipe: Recipe) -> dict[str, Any]:
    """Return the arguments that hold text for a further encoder, such as `prompt_2`."""
    return {name: x for name, x in recipe.args.items() if re.fullmatch(r"\w*prompt_\d", name)}


def _strings(value: Any) -> list[str]:
    """Return the texts in a setting, which holds one, several, or a table with them as keys."""
    if isinstance(value, str):
        return [value] * bool(value)
    return [x for each in value for x in _strings(each)] if isinstance(value, Iterable) else []


def prompts_of(recipe: Recipe) -> list[str]:
    """Return the recipe's prompt, followed by the prompts of its workflow."""
    held = [recipe.prompt, *_workflow_prompts(recipe).values()]
    return [text for each in held for text in ([each] if isinstance(each, str) else each or ())]


def unweighted(recipe: Recipe) -> Recipe:
    """Return the recipe with the markup removed from all its prompts."""

    def bare(text: Any) -> Any:
        if isinstance(text, tuple):
            return tuple(map(bare, text))
        return text and without_markup(recipe, text)

    further = {name: bare(text) for name, text in _workflow_prompts(recipe).items()}
    return recipe.changed(
        prompt=bare(recipe.prompt),
        negative=bare(recipe.negative),
        args=recipe.args
        | {k: bare(x) for k, x in second_prompts(recipe).items() if type(x) is str},
        workflow=recipe.workflow and recipe.workflow.model_copy(update=further),
        emphasis=False,
    )


def _workflow_prompts(recipe: Recipe) -> dict[str, Any]:
    workflow = recipe.workflow
    return {name: getattr(workflow, name) for name in workflow.prompts} if workflow else {}


def stack_of(recipe: Recipe) -> list[Processor]:
    """Return the recipe's processors, with Emphasis added if a prompt has (word:1.5) weights."""
    from diffattn.processors.words.emphasis import Emphasis  # which imports torch

    listed = _own_emphasis(recipe)
    if not recipe.emphasis:
        return [each for each in recipe.processors if each is not listed]
    for name in ("prompt", "negative"):  # first these, whose errors can name their setting
        with error_field(name):
            without_markup(recipe, getattr(recipe, name) or "")
    texts = texts_of(recipe)
    has_markup = [without_markup(recipe, text) for text in texts] != texts
    return [*([Emphasis()] if has_markup and not listed else []), *recipe.processors]


def _own_emphasis(recipe: Recipe) -> "Emphasis | None":
    from diffattn.processors.words.emphasis import Emphasis

    return next((each for each in recipe.processors if isinstance(each, Emphasis)), None)


@functools.lru_cache(maxsize=4096)
def _plain_text(text: str, grammar: Grammar) -> str:
    return markup.parse(text, grammar).text
