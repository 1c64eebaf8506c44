"""What release 4ed3878 made with HighResolution, whose defaults were others then."""

import json
import shutil

import pytest
import torch

import diffattn
from diffattn import HighResolution, Recipe, SecondPass
from tests import FROZEN
from tests.checks import distance
from tests.command import command, largest_difference  # noqa: F401
from tests.jobs.batches import batch_command  # noqa: F401
from tests.tiny import large

STORED = FROZEN / "resolution-1"
LATENTS = json.loads((STORED / "latents.json").read_text())


@pytest.mark.parametrize("name", LATENTS)
def test_a_recipe_for_a_model_of_real_size_keeps_its_result(name):
    build, size, arguments, _ = large.OF_THE_RELEASE[name]
    with diffattn.attach(pipe := build(), *Recipe(**LATENTS[name]["recipe"]).processors):
        actual = large.sample(large.drawn(pipe, *size, **arguments))
    assert distance(actual, torch.tensor(LATENTS[name]["latents"])) < 2e-5


@pytest.mark.parametrize("name", ["dit", "unet", "second"])
def test_an_output_of_a_bundled_model_replays_and_is_stored_as_it_ran(diffattn, name):
    old = STORED / f"{name}.png"
    assert (
        diffattn("generate", "--recipe", old, "--out", "a.png", "--save-recipe", "a.toml")[0] == 0
    )
    assert largest_difference("a.png", old) <= 1
    assert Recipe.read("a.toml").methods == Recipe.read(old).methods


def test_a_batch_resumes(batch):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    typed = ("--steps", 2, "--size", 96, "--use")
    for options in [("--recipe", "unet.png"), ("--recipe", "second.png")]:
        assert "Made 0, found 1" in batch(*options, file="prompts.txt")
    assert "Made 1." in batch(*typed, "highresolution:resize=bicubic", file="prompts.txt")
    assert "Made 0, found 1" in batch(*typed, "highresolution", file="prompts.txt")


@pytest.mark.parametrize("name", LATENTS)
def test_a_recipe_that_toml_stored_without_its_nulls_means_the_same(name):
    (method,) = (stored := LATENTS[name]["recipe"])["processors"]
    short = {key: value for key, value in method.items() if value is not None}
    assert Recipe(**stored | {"processors": [short]}) == Recipe(**stored)


def test_a_typed_recipe_gets_todays_defaults():
    typed = Recipe(version=1, processors=[{"name": "HighResolution"}], workflow="secondpass")
    assert (*typed.processors, typed.workflow) == (HighResolution(), SecondPass())
