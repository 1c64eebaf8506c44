"""A picture of another shape than the output is cropped, with all that was drawn on it."""

import numpy as np
import pytest
from PIL import Image

import diffattn
from diffattn import AnomalyDiffusion, Inpaint, Recipe, RegionalPrompts, Regions
from diffattn.errors import SettingError
from diffattn.jobs import generate, pictures, preparing
from diffattn.loading.pipeline_interface import interface_of
from tests import replicas as r
from tests.replicas import hub_fixture  # noqa: F401
from tests.tiny import PROMPT

QUICK = Recipe(prompt="a red circle", steps=2, seed=0, size=48)
WIDE = np.random.default_rng(0).integers(0, 256, (48, 96, 3), dtype=np.uint8)
HOLE = np.zeros((48, 96), bool)
HOLE[8:28, 30:50] = True
MIDDLE = np.s_[:, 24:72]
FILL = Inpaint(strength=0, painta=False, margin=0)

JOBS = {
    "image to image": lambda image, mask: {"image": image, "strength": 0.5},
    "inpaint": lambda image, mask: {"image": image, "mask": mask, "workflow": FILL},
    "edit": lambda image, mask: {
        "image": image,
        "mask": mask,
        "workflow": "prompttoprompt:a cross",
    },
    "insert": lambda image, mask: {
        "image": image,
        "mask": mask,
        "workflow": diffattn.Insert(WIDE, any_model=True),
    },
    "second pass": lambda image, mask: {"image": image, "workflow": "secondpass:scale=1"},
    "anomaly": lambda image, mask: {"processors": AnomalyDiffusion("red", image=image, mask=mask)},
    "regions": lambda image, mask: {"image": image, "processors": Regions({"red": mask})},
}


@pytest.fixture(scope="module")
def pipe():
    return diffattn.load("demo:dit", "cpu")


@pytest.mark.parametrize("job", JOBS)
def test_a_wide_picture_gives_what_its_middle_gives_and_replays(pipe, job, tmp_path):
    recipe = QUICK.changed(**JOBS[job](WIDE, HOLE))
    with pytest.warns(UserWarning, match="cropped from 96x48 to its middle 48x48"):
        result = recipe.run(pipe=pipe)
    middle = QUICK.changed(**JOBS[job](WIDE[MIDDLE], HOLE[MIDDLE])).run(pipe=pipe)
    assert (result.frames, result.extras) == (middle.frames, middle.extras)
    assert result.recipe.run(pipe=pipe).frames == result.frames
    assert recipe.changed(fit="stretch").run(pipe=pipe).frames != result.frames


def test_a_workflow_crops_outside_a_recipe_too(pipe):
    given = {"prompt": "a cross", "num_inference_steps": 1, "width": 48, "height": 48}
    (made,) = FILL.run(pipe, image=WIDE, mask=HOLE, **given).pictures
    assert np.array_equal((np.asarray(made) != WIDE[MIDDLE]).any(-1), HOLE[MIDDLE])


def test_inpainting_keeps_the_edges_of_a_picture_of_nearly_that_shape(pipe):
    result = QUICK.changed(image=WIDE[:, :52], mask=HOLE[:, :52], workflow=FILL).run(pipe=pipe)
    assert np.array_equal((np.asarray(result.frames[0]) != WIDE[:, :52]).any(-1), HOLE[:, :52])


def test_a_mask_that_the_crop_would_lose_is_refused():
    with pytest.raises(SettingError, match=r"marks nothing in the middle 48x48.*`size`"):
        pictures.pictures_of(QUICK.changed(image=WIDE, mask=np.roll(HOLE, -30, 1), workflow=FILL))


@pytest.mark.parametrize("model", ["demo:dit", "demo:unet", "demo:flux"])
@pytest.mark.parametrize("photo", [WIDE, WIDE[:43, :93]], ids=["round", "odd"])
def test_without_a_size_the_output_has_the_pictures_shape_and_replays(model, photo, tmp_path):
    Image.fromarray(photo).save(file := tmp_path / "wide.png")
    result = QUICK.changed(model=model, image=file, size=None, strength=0.5).run("cpu")
    assert result.frames[0].width >= 2 * result.frames[0].height
    assert result.recipe.run("cpu").frames == result.frames


@pytest.mark.parametrize("size", [32, None])
def test_a_control_picture_is_cropped_as_the_starting_picture_is(hub, size):
    parts = {"controlnet": r.CONTROLNET}
    recipe = QUICK.changed(model=r.SDXL, parts=parts, image=WIDE[MIDDLE], strength=1, size=size)
    pipe, seen = preparing.load_for(recipe.changed(control=WIDE), "cpu"), []
    pipe.controlnet.controlnet_cond_embedding.register_forward_pre_hook(lambda _, x: seen.extend(x))
    for control in (WIDE, WIDE[MIDDLE]):
        generate.generate(pipe, recipe.changed(control=control))
    assert seen[0].equal(seen[-1])


def test_both_ends_of_a_clip_are_cropped(hub):
    Image.fromarray(WIDE).save("wide.png")
    Image.fromarray(WIDE[MIDDLE]).save("middle.png")
    clip = QUICK.changed(prompt=PROMPT, model=r.WAN_5B, size=32, steps=1, frames=5)
    wide, middle = (
        clip.changed(image=x, args={"last_image": x}) for x in ("wide.png", "middle.png")
    )
    expected = middle.run("cpu").frames
    with pytest.warns(UserWarning, match="`last_image` is cropped from 96x48"):
        assert wide.run("cpu").frames == expected
    with pytest.warns(UserWarning, match="stretched from 96x48"):
        assert wide.changed(fit="stretch").run("cpu").frames != expected


def test_a_clip_without_a_size_takes_its_pipelines_own():
    from diffusers import WanImageToVideoPipeline

    recipe = QUICK.changed(image=WIDE, size=None)
    parameters = interface_of(WanImageToVideoPipeline).parameters
    assert pictures.with_fitting_size(None, recipe, parameters).size == (832, 480)


@pytest.mark.parametrize("method", [Regions, RegionalPrompts])
def test_a_region_of_another_shape_is_stretched_like_a_box_and_that_is_said(pipe, method):
    recipe = QUICK.changed(processors=method({"red": HOLE}))
    with pytest.warns(UserWarning, match="mask of 96x48 is stretched"):
        result = recipe.run(pipe=pipe)
    assert (
        result.frames
        == QUICK.changed(processors=method({"red": HOLE[:, ::2]})).run(pipe=pipe).frames
    )


def test_black_on_white_names_the_setting_that_decides(pipe):
    image, mask = WIDE[MIDDLE], ~HOLE[MIDDLE] * np.uint8(255)
    recipe = QUICK.changed(image=image, mask=mask, workflow=FILL)
    with pytest.raises(SettingError, match="Set `mask_part` to black or white"):
        recipe.run(pipe=pipe)
    for part, changed in (("black", HOLE[MIDDLE]), ("white", ~HOLE[MIDDLE])):
        (made,) = recipe.changed(mask_part=part).run(pipe=pipe).frames
        assert np.array_equal((np.asarray(made) != image).any(-1), changed)

    def anomaly(**settings):
        return QUICK.changed(processors=AnomalyDiffusion("red", image=image, **settings))

    with pytest.raises(SettingError, match="AnomalyDiffusion's `mask_part`"):
        anomaly(mask=mask).run(pipe=pipe)
    expected = anomaly(mask=HOLE[MIDDLE]).run(pipe=pipe).frames
    assert anomaly(mask=mask, mask_part="black").run(pipe=pipe).frames == expected
