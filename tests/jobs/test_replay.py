"""What the first release stored still gives the same pictures."""

import shutil
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest

from diffattn import Recipe
from diffattn.jobs.plain import plain_of
from tests import FROZEN
from tests.command import command, pixels  # noqa: F401

OUTPUTS = sorted(path for path in FROZEN.glob("outputs-1/*") if path.suffix != ".json")


@pytest.mark.parametrize("output", OUTPUTS, ids=lambda path: path.stem)
def test_a_stored_output_replays(output, tmp_path):
    def distance(recipe):
        saved, *_ = recipe.run("cpu").save(tmp_path / output.name)
        return np.abs(imageio.imread(saved).astype(int) - imageio.imread(output)).mean()

    recipe = Recipe.read(output)
    # Not 0, since another CPU rounds otherwise, and a video's compression magnifies that.
    assert distance(recipe) < distance(plain_of(recipe)) / (4 if recipe.frames else 20)


def test_an_output_of_the_earlier_demo_flux_still_runs_with_its_settings(diffattn):
    stored = FROZEN / "output-1-demo-flux.png"
    assert diffattn("generate", "--recipe", stored, "--out", "again.png")[0] == 0
    assert Recipe.read("again.png") == Recipe.read(stored)
    assert pixels("again.png").shape == pixels(stored).shape


def test_a_stored_batch_resumes_and_makes_only_what_it_lacks(diffattn):
    shutil.copytree(FROZEN / "batch-1", ".", dirs_exist_ok=True)
    (lost,) = Path("out").glob("a-yellow-cross-*.png")
    lost.unlink()
    status, printed = diffattn("batch", "prompts.csv", "--out", "out", "--steps", 2)
    assert status == 0
    assert "Made 1, found 3 already made" in printed
    assert np.abs(pixels(lost).astype(int) - pixels(FROZEN / "batch-1" / lost)).max() <= 1
