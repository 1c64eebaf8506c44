"""The plain run of a recipe, which is the baseline that its methods are measured against."""

from diffattn.extend import Processor
from diffattn.processors.analysis.observer import Observer
from diffattn.prompts.words import Marked, occurrences
from diffattn.recipe import registry
from diffattn.recipe.emphasis import stack_of, unweighted
from diffattn.recipe.model import Recipe

PLAIN = "plain"


def acting_in(recipe: Recipe) -> list[str]:
    """Return the class names of the workflow and processors that change the recipe's output.

    "cache" is added if the recipe uses one. The plain run goes without all of these.
    """
    stack = [each for each in stack_of(recipe) if not isinstance(each, Observer)]
    workflow = recipe.workflow
    methods = [*([workflow] if workflow and workflow.baseline() != workflow else []), *stack]
    return [*(type(each).__name__ for each in methods), *(["cache"] if recipe.cache else [])]


def plain_of(recipe: Recipe) -> Recipe:
    """Return the recipe without its methods, cache and prompt weights. Observers are kept."""
    bare = unweighted(recipe)
    watching: list[Processor] = [each for each in recipe.processors if isinstance(each, Observer)]
    if any(each.drawn_prompts() for each in recipe.processors):  # their words go with them
        watching = [
            *filter(None, (_without_absent_words(bare.prompt or "", each) for each in watching))
        ]
    if recipe.loras:
        from diffattn.loading.adapters import without_regional_loras  # which imports diffusers

        bare = bare.changed(loras=without_regional_loras(recipe))
    workflow = bare.workflow and bare.workflow.baseline()
    return bare.changed(processors=watching, workflow=workflow, cache=None)


def _without_absent_words(prompt: str, observer: Processor) -> Processor | None:
    words = (each for each in observer.required_words() if isinstance(each, str))
    absent = [word for word in words if not occurrences(word, Marked(prompt))]
    return registry.without_words(observer, absent) if absent else observer
