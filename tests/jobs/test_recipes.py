"""A recipe is the same thing in Python, in a file and on the command line."""

import contextlib
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from diffattn import DeLeak, DiffAttnError, Emphasis, EntropyScale, Maps, Piecewise, Reweight, Story
from diffattn.jobs.plain import plain_of
from diffattn.recipe import registry
from diffattn.recipe.emphasis import stack_of, without_markup
from diffattn.recipe.model import Recipe
from diffattn.recipe.registry import parse_use, to_use
from tests import FROZEN
from tests.command import command, largest_difference, pixels  # noqa: F401
from tests.public_names import built_in_methods
from tests.reference import opened, stored_methods

STORED = FROZEN / "recipe-1.json"
WORKFLOWS = [each for each in stored_methods() if each["name"] in registry.workflow_classes()]


def test_what_version_1_stored_opens_whole():
    """Settings may be added, but none that was stored may change."""
    read, stored = Recipe.read(STORED).model_dump(mode="json"), json.loads(STORED.read_text())
    assert (stored.pop("version"), read["version"]) == (1, 2)
    now = [read.pop("workflow"), *read.pop("processors")]
    then = [stored.pop("workflow"), *stored.pop("processors")]
    for new, old in zip([read, *now], [stored, *then], strict=True):
        assert new.items() >= old.items()


@pytest.mark.parametrize("stored", stored_methods(), ids=lambda each: each["name"])
def test_a_stored_method_opens_whole(stored):
    assert registry.to_settings(opened(stored)).items() >= stored.items()


def test_a_stored_output_replays_without_the_defaults_that_came_later():
    output = FROZEN / "output-1.png"
    stored = Recipe.read(output)
    assert stored == Recipe.read(output.with_suffix(".toml"))
    as_stored, refined = (
        np.abs(np.asarray(each.run("cpu").frames[0], int) - pixels(output)).mean()
        for each in (stored, stored.with_setting("piecewise", "refine", True))
    )
    assert as_stored < refined / 5  # not 0, since another CPU's rounding can form other blocks


def test_a_stored_recipe_keeps_its_meaning_when_changed_or_saved(diffattn):
    file = FROZEN / "output-1.toml"
    Recipe.read(file).with_setting("piecewise", "density", 0.25).save("again.toml")
    assert Recipe.read("again.toml").processors[1] == Piecewise(
        0.25, min_tokens=0, check_rows=0, regroup_every=4, refine=False, adaptive=False
    )
    assert json.loads(diffattn("batch", file, "--dry-run")[1])["chunks"] is False


def test_a_new_recipe_takes_the_new_default_and_stores_its_precision(diffattn):
    use = ("--use", "piecewise:min_tokens=0,precision=int8")
    diffattn("generate", "a red circle", *use, "--steps", "2", "--out", "a.png")
    (stored,) = Recipe.read("a.png").processors
    assert (stored.refine, stored.precision) == (True, "int8")
    diffattn("generate", "--recipe", "a.png", "--out", "b.png")
    diffattn("generate", "--recipe", "a.png", "--use", "piecewise:min_tokens=0", "--out", "c.png")
    assert largest_difference("a.png", "b.png") == 0 < largest_difference("a.png", "c.png")


@pytest.mark.parametrize(
    ("device", "tokens", "size"),
    [
        ("cuda", 4096, (128, 64)),
        ("cpu", 16_384, (128, 64)),
        ("cpu", 8192, (64, 64)),
        ("cuda", 512, (16, 16)),
    ],
)
def test_only_a_new_recipe_takes_larger_blocks_where_they_pay(device, tokens, size):
    stored = Recipe.read(FROZEN / "output-1.toml").processors[1]
    assert Piecewise()._usual_block_size(tokens, torch.device(device)) == size
    assert stored._usual_block_size(tokens, torch.device(device)) == (min(64, tokens // 32),) * 2


def test_every_method_has_a_frozen_sample():
    """`make reference` stores that of a new one."""
    assert {each["name"] for each in stored_methods()} == built_in_methods().keys()


def test_every_setting_has_a_frozen_sample_that_opens_whole():
    for name in ("1-parts", "1-guider", "1-pictures", "1-tuned", "2", "2-strict"):
        sample = FROZEN / f"recipe-{name}.json"
        stored = json.loads(sample.read_text()) | {"version": 2}
        if name == "1-pictures":  # the migration keeps its Inpaint's earlier rounding
            stored["workflow"]["accumulate"] = False
        assert Recipe.read(sample).model_dump(mode="json").items() >= stored.items()
    assert stored.keys() == Recipe.model_fields.keys()


@pytest.mark.parametrize("workflow", WORKFLOWS, ids=lambda each: each["name"])
def test_a_workflow_opens_the_same_from_toml_and_as_an_option(tmp_path, workflow):
    (recipe := Recipe(workflow=workflow)).save(tmp_path / "a.toml")
    assert Recipe.read(tmp_path / "a.toml") == recipe == Recipe(workflow=to_use(recipe.workflow))


@pytest.mark.parametrize("suffix", [".yaml", ".toml", ".json"])
@pytest.mark.parametrize("prompt", ["no", "1.50", "null", 'ça: "va" # bien\n猫\x85'])
def test_a_saved_recipe_opens_the_same(tmp_path, suffix, prompt):
    recipe = Recipe.read(STORED).changed(prompt=prompt, guidance=1e-7, seed=2**63 - 1)
    recipe.save(tmp_path / f"a{suffix}")
    assert Recipe.read(tmp_path / f"a{suffix}").model_dump() == recipe.model_dump()


def test_one_recipe_runs_in_python_in_generate_and_in_batch(diffattn):
    recipe = Recipe(prompt="a red circle", seed=3, steps=3, processors=[Reweight({"red": 2})])
    recipe.run("cpu").save("python.png")
    recipe.save("a.toml")
    diffattn("generate", "--recipe", "a.toml", "--out", "cli.png", "--save-recipe", "b.yaml")
    diffattn("batch", "b.yaml", "--out", "out")
    (batched,) = Path("out").glob("*.png")
    assert largest_difference("python.png", "cli.png") == 0
    assert largest_difference("python.png", batched) == 0


@pytest.mark.parametrize(
    ("processor", "text"),
    [
        (Piecewise(), "piecewise"),
        (Reweight({"a b": 2}, during=(0, 0.5)), "reweight:a b=2.0,during=[0.0,0.5]"),
        (DeLeak(["cow", "horse"], image_text=False), "deleak:cow,horse,image_text=false"),
        (EntropyScale(heads={0: [1]}), "entropyscale:heads={0:[1]}"),
        (Reweight({"heads": 2}), 'reweight:{"weights": {"heads": 2.0}}'),
        (Maps(["a, b", 5]), 'maps:{"words": ["a, b", "@5"]}'),
    ],
)
def test_a_processor_as_an_option(processor, text):
    assert to_use(processor) == text
    assert parse_use(text).model_dump() == processor.model_dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt: a\nprompt: b", "line 2: 'prompt' is given twice"),
        ("prompt: " + "a" * 2**27, "limit of 128 MiB"),
        ("size: 8192\nframes: 4096", "pixels in a video"),
        ("just words", "should hold settings"),
    ],
    ids=["twice", "long", "video", "words"],
)
def test_a_bad_recipe_is_refused(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(DiffAttnError, match=message):
        Recipe.read(tmp_path / "a.yaml")


@pytest.mark.parametrize("grammar", ["explicit", "a1111", "compel"])
def test_parsing_only_the_marked_part_gives_the_same_text(grammar):
    pieces = [*"()[]<>\\|: \n", " ", "cat", "16", ":1.5)", "lora:", "BREAK", "AND"]
    pieces += [*"{}（）：+,", "__", "--", "1,5", "1.5", "embedding", "Negative prompt:"]
    emphasis, rng = Emphasis(grammar=grammar), random.Random(0)
    recipe = Recipe(processors=[emphasis])
    for _ in range(3000):
        text, whole, quick = "".join(rng.choices(pieces, k=9)), None, None
        with contextlib.suppress(DiffAttnError):
            whole = emphasis.rewrite(text).text
        with contextlib.suppress(DiffAttnError):
            quick = without_markup(recipe, text)
        assert quick == whole, text


def test_a_text_keeps_its_commas():
    assert parse_use("nag:glasses,hat,during=[0,1]").negative == "glasses, hat"


def test_weights_in_the_prompts_of_a_workflow_are_read_and_left_out_of_the_plain_run():
    recipe = Recipe(prompt="a circle", workflow=Story(["and a (red:2) square", "alone"]))
    assert [*map(type, stack_of(recipe))] == [Emphasis]
    assert plain_of(recipe).workflow.scenes == ("and a red square", "alone")


def test_token_positions_stay_positions_and_numbers_stay_words(tmp_path):
    recipe = Recipe(processors=[Reweight({5: 2, (6, 7): 3, "5": 4}), DeLeak([3, (4, 5)])])
    recipe.save(tmp_path / "recipe.json")
    assert Recipe.read(tmp_path / "recipe.json") == recipe
