"""What a job says of its pictures, what it stores of them, and that a result keeps its own."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

import diffattn
from diffattn import Maps, Recipe
from diffattn.errors import SettingError
from diffattn.extend import Report
from diffattn.images.pictures import read_picture
from diffattn.jobs.outputs.result import Result
from diffattn.processors.sparse.learned import LayerTensors
from diffattn.recipe import large_pictures
from tests import FROZEN
from tests.command import command, pixels  # noqa: F401
from tests.images.profiles import DISPLAY_P3, p3_to_srgb
from tests.images.test_files_as_saved import LINES, NOISE, SQUARE
from tests.images.test_pictures import with_alpha

QUICK = Recipe(prompt="a red circle", steps=2, seed=0)
INPAINT = QUICK.changed(workflow="inpaint:strength=0,painta=false,margin=0")
PHOTO = np.random.default_rng(1).integers(0, 256, (150, 200, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def pipe():
    return diffattn.load("demo:dit", "cpu")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(NOISE.astype(np.uint8)).save("p3.png", icc_profile=DISPLAY_P3)
    with_alpha(LINES, ~SQUARE).save("lines.png")


def said_by(run):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = run()
    return result, [str(each.message) for each in caught if each.category is UserWarning]


def test_inpainting_keeps_the_colours_shows_the_part_and_says_each_thing_once():
    result, said = said_by(lambda: INPAINT.changed(image="p3.png", mask="lines.png").run("cpu"))
    starts = ("The picture p3.png is converted", "The mask lines.png is taken", "The picture is 80")
    assert [[text.startswith(x) for text in said].count(True) for x in starts] == [1, 1, 1]
    result.save("a.png")
    assert np.abs(pixels("a.png") - p3_to_srgb(NOISE))[~SQUARE].max() <= 2
    changed = (pixels("a.marked.png") != pixels("a.png")).any(-1)
    assert (changed[SQUARE].mean() > 0.99, changed[~SQUARE].any()) == (True, False)


def test_without_tidy_pictures_profiles_are_ignored_and_masks_are_guessed(pipe):
    recipe = INPAINT.changed(image="p3.png", mask="lines.png", tidy_pictures=False)
    result, said = said_by(lambda: recipe.run(pipe=pipe))
    kept = (np.asarray(result.frames[0]) == NOISE).all(-1)
    assert np.array_equal(kept, SQUARE | (LINES[..., 0] == 0))
    assert any("ignored without `tidy_pictures`" in text for text in said)


def test_a_doubtful_mask_names_the_setting_that_decides(diffattn):
    with_alpha(LINES * 0, ~SQUARE).save("sheet.png")
    given = ("inpaint", "a cross", "--image", "p3.png", "--mask", "sheet.png", "--steps", 1)
    given += ("--set", "strength=0,painta=false,margin=0", "--no-tidy-pictures", "--out", "a.png")
    assert "`mask_part` to erased or painted" in diffattn(*given, "--tidy-pictures")[1]
    assert "has no white part" in diffattn(*given, "--mask-part", "white")[1]
    assert diffattn(*given, "--mask-part", "erased")[0] == 0
    assert np.array_equal((pixels("a.png") != NOISE).any(-1), SQUARE)
    assert "Give a `mask`" in diffattn("generate", "a cross", "--mask-part", "white")[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workflow": "prompttoprompt:a cross"}, "200x150, and is edited and returned at 56x40"),
        ({"size": "48x48", "strength": 1}, "cropped from 200x150 to its middle 150x150"),
        ({"strength": 1}, "to the `size` 56x40"),
        ({"strength": 1, "fit": "stretch"}, "output is 48x48, and the picture was 200x150"),
        (
            {"workflow": diffattn.Insert(PHOTO, any_model=True), "image": NOISE, "mask": SQUARE},
            "and its new part is painted at",
        ),
    ],
    ids=["edit", "image to image", "no size", "the pipeline's own size", "insert"],
)
def test_pictures_are_stored_at_the_size_used_and_replay_exactly(pipe, settings, message):
    result, said = said_by(lambda: QUICK.changed(**{"image": PHOTO, **settings}).run(pipe=pipe))
    assert [message in text for text in said].count(True) == 1
    Image.fromarray(NOISE.astype(np.uint8)).save("under-the-mask.png")
    stored = Recipe.read(result.save("a.png")[0])
    assert max(read_picture(getattr(stored.workflow, "subject", stored.image)).size) <= 56
    assert said_by(lambda: stored.run(pipe=pipe))[0].frames == result.frames


def test_a_stored_recipe_finds_the_picture_beside_it():
    recipe = Recipe.read(FROZEN / "beside-1" / "recipe.json")
    assert np.array_equal(read_picture(recipe.image), np.dstack([SQUARE * 255] * 3))


@pytest.mark.parametrize(
    "name", ["a.yaml", "a.toml", "a.json", "a.png", "a.jpg", "a.webp", "a.gif"]
)
def test_a_recipe_beyond_the_limit_is_saved_so_that_it_opens(monkeypatch, name):
    monkeypatch.setattr(large_pictures, "RECIPE_BYTES", 50_000)
    recipe = QUICK.changed(workflow=diffattn.Insert(PHOTO[::-1]), image=PHOTO, fps=1)
    recipe = recipe.changed(frames=1 if name == "a.gif" else None, dtype="float32")
    is_output = Path(name).suffix not in (".yaml", ".toml", ".json")
    frames, path = [Image.new("RGB", (8, 8))], Path("out", name)
    with pytest.warns(UserWarning, match="Keep the two together"):
        (Result(frames, recipe, Report(())) if is_output else recipe).save(path)
    moved = Path("out").rename("moved")
    assert Recipe.read(moved / name) == recipe
    one, other = moved.glob("picture-*.png")
    one.write_bytes(other.read_bytes())
    with pytest.raises(SettingError, match=f"{one.name} is missing or changed"):
        Recipe.read(moved / name)


def test_a_result_owns_its_maps(pipe):
    maps = Maps(["red"], per="step")
    first = QUICK.changed(processors=[maps]).run(pipe=pipe)
    files = first.save("before.png")
    overlay, recorded = first.overlay(maps, "red"), maps["red"]
    for recipe in (QUICK.changed(processors=[maps]), first.recipe):
        assert not recipe.changed(seed=2).run(pipe=pipe).recipe.processors[0]["red"].equal(recorded)
    assert not maps["red"].equal(recorded)
    assert first.overlay(maps, "red") == overlay
    assert [x.read_bytes() for x in first.save("after.png")] == [x.read_bytes() for x in files]
    assert load_file("after.maps.safetensors")["mean/red"].equal(recorded)

    LayerTensors("Piecewise").write(weights := Path("weights.safetensors"))
    assert len({file.stat().st_mode for file in (*files, weights)}) == 1
