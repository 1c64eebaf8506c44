"""Random text gets a result that survives storing, or our own error. DIFFATTN_DRAWS draws more."""

import contextlib
import os
import random

import pytest

from diffattn import DiffAttnError, Emphasis, Recipe
from diffattn.recipe import emphasis, registry
from diffattn.recipe.formats import as_text

DRAWS = 10 * int(os.environ.get("DIFFATTN_DRAWS", 40))
MARKUP = [*"(())[]:: \\.|<>\n-é", "cat", "1.4", ":2)", ":0)", "1e9", "nan", "٣", "BREAK", "lora:"]
SCALARS = [
    0, 1, 2, -1, 0.5, 1e308, 10**30, True, None, "", " ", "cat", "cow", "a,b", "a=b", "@1",
    "@1+2", "1", "0.5", "nan", "2x3", "*", "[", "no", "é\x85", "\0", "\ud800", "step", "x" * 300,
]  # fmt: skip
SIGNS = [*"{}[](),:=\"'#&*!|- \n\t\\\0", "name", "null", "1e999", "<<", "? "]


def value(dice, depth=0):
    kind = dice.random() + depth / 3
    if kind > 0.5:
        return dice.choice(SCALARS)
    if kind < 0.1:
        return dice.choice([[0, 0, 0.5, 1], [0, 0.5], ["cow", "cat"], {"cow": [0, 0, 1, 1]}])
    items = [value(dice, depth + 0.6) for _ in range(dice.randint(0, 4))]
    return items if kind < 0.35 else {str(dice.choice(SCALARS)): each for each in items}


def settings(dice, cls):
    names = [name for name, field in cls.model_fields.items() if field.is_required()]
    names += dice.sample(list(cls.model_fields), dice.randint(0, min(2, len(cls.model_fields))))
    return {name: value(dice) for name in names}


def damaged(dice, text):
    for _ in range(dice.randint(1, 3)):
        at = dice.randrange(len(text) + 1)
        text = text[:at] + dice.choice(SIGNS) * dice.randint(0, 1) + text[at + dice.randint(0, 3) :]
    return text


def built_in():
    classes = registry.all_classes()
    return {name: cls for name, cls in classes.items() if cls.__module__.startswith("diffattn.")}


def assert_survives(recipe, folder, dice):
    path = folder / f"recipe{dice.choice(['.json', '.yaml', '.toml'])}"
    try:
        recipe.save(path)
    except DiffAttnError:
        return
    assert Recipe.read(path).model_dump_json() == recipe.model_dump_json()


def try_markup(dice, folder):
    prompt = "".join(dice.choices(MARKUP, k=dice.randint(1, 12)))
    processor = Emphasis(grammar=dice.choice(["explicit", "a1111", "compel"]))
    with contextlib.suppress(DiffAttnError):
        text, spans = processor.rewrite(prompt)
        assert text.count("é") == prompt.count("é")
        assert all(0 <= each.start < each.stop <= len(text) for each in spans)
        assert emphasis.without_markup(Recipe(processors=[processor]), prompt) == text


def try_use(dice, folder):
    name, cls = dice.choice(list(built_in().items()))
    try:
        method = cls.from_settings(settings(dice, cls))
    except DiffAttnError:
        return
    text = registry.to_use(method)
    assert registry.to_settings(registry.build(text, lambda _: cls)) == registry.to_settings(method)
    place = "processors" if name in registry.processor_classes() else "workflow"
    assert_survives(Recipe(**{place: method}), folder, dice)
    for _ in range(5):
        with contextlib.suppress(DiffAttnError):
            registry.build(damaged(dice, text), lambda _: cls)


def try_recipe(dice, folder):
    try:
        recipe = Recipe.from_settings(settings(dice, Recipe))
    except DiffAttnError:
        recipe = Recipe(prompt="a cat", processors=["reweight:cat=2", "regions:cat=[0,0,1,1]"])
    assert_survives(recipe, folder, dice)
    path = folder / f"damaged{dice.choice(['.json', '.yaml', '.toml'])}"
    with contextlib.suppress(DiffAttnError):
        path.write_text(damaged(dice, as_text(recipe, path.suffix)), "utf-8")
        Recipe.read(path)


@pytest.mark.parametrize("attempt", [try_markup, try_use, try_recipe])
def test_random_text(attempt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(DRAWS):
        try:
            attempt(random.Random(seed), tmp_path)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise


def test_one_processor_needs_no_list():
    assert Recipe(processors=Emphasis()).processors == (Emphasis(),)


@pytest.mark.parametrize("settings", [{"model": "\udcff"}, {"processors": "reweight:\udcff=2"}])
def test_bytes_that_are_no_text_are_refused_before_anything_is_saved(settings):
    with pytest.raises(DiffAttnError, match="unicode"):
        Recipe(**settings)
