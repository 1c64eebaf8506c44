"""Every scheduler that is offered draws a picture, or is refused before any weights load."""

import diffusers as d
import numpy as np
import pytest
import torch

import diffattn
from diffattn import DiffAttnError, Recipe
from diffattn.loading import schedulers
from diffattn.loading.pipeline_interface import interface_of
from diffattn.recipe.diffusers_features import PLAIN_SAMPLERS, SAMPLERS
from tests import ROOT, tiny
from tests import replicas as r


@pytest.mark.parametrize(
    ("model", "offered", "refused"),
    [
        (
            "demo:dit",
            {"Euler", "UniPC", "DPM++ 2M"},
            {"DPM++ 2M Karras", "DEIS", "UniPC Beta"},
        ),
        ("demo:unet", {"Euler", "DDIM", "DPM++ 2M Karras"}, {"Euler a"}),
    ],
)
def test_each_name_draws_the_prompt_or_is_refused(model, offered, refused):
    recipe = Recipe(model=model, prompt="a red circle", seed=4)
    pipe = diffattn.load(model, "cpu")
    names = schedulers.fitting_names(pipe.scheduler, interface_of(pipe).code_for(recipe), SAMPLERS)
    assert offered <= {*names} <= SAMPLERS.keys() - refused
    failed = {}
    for name in (x for x in names if x in PLAIN_SAMPLERS or model == "demo:dit" or "2M K" in x):
        picture = np.array(recipe.changed(scheduler=name).run(pipe=pipe).frames[0], int)
        red = (picture[..., 0] - picture[..., 1:].max(-1) > 80).mean()
        grain = np.median(np.abs(np.diff(picture, axis=0)))  # 20 with DEIS on a flow
        if grain > 12 or not 0.02 < red < 0.6:
            failed[name] = red, grain
    assert not failed
    for name in refused:
        with pytest.raises(DiffAttnError, match="does not fit") as caught:
            recipe.changed(scheduler=name).run("cpu")
        assert caught.value.field == "scheduler"


@pytest.mark.parametrize(
    "name", ["flux", "flux kontext", "flux2", "qwen-image", "z-image", "wan", "ltx video", "mochi"]
)
def test_each_flow_pipeline_can_call_the_schedulers_that_it_is_offered(name):
    case, pipe = tiny.CASES[name], tiny.CASES[name].pipe()
    own, code = pipe.scheduler, interface_of(pipe).code_for(Recipe())
    names = schedulers.fitting_names(own, code, PLAIN_SAMPLERS)
    assert "Euler" in names
    for each in names:
        pipe.scheduler = schedulers.scheduler_for(Recipe(scheduler=each), own, code)
        assert case.run(pipe, num_inference_steps=2).isfinite().all(), each


def test_every_class_of_diffusers_is_built_or_refused_by_us():
    for own in (r.sdxl().scheduler, r.z_image().scheduler):
        classes = [name for name in dir(d) if name.endswith("Scheduler")]
        names = schedulers.fitting_names(own, "", classes)
        assert "UniPCMultistepScheduler" in names
        assert not [x for x in names if x.startswith("EDM") or "Inverse" in x]


def test_a_stored_recipe_keeps_a_scheduler_that_ran_poorly():
    with pytest.warns(UserWarning, match="does not fit"):
        made = schedulers.scheduler_for(
            Recipe(scheduler="DEIS", strict=False), tiny.pipelines.flow()
        )
    assert isinstance(made, d.DEISMultistepScheduler)


def test_the_four_step_example_has_its_makers_timesteps():
    recipe = Recipe.read(ROOT / "examples" / "wan_four_steps.yaml")
    scheduler = schedulers.scheduler_for(recipe, r.wan_a14b().scheduler)
    scheduler.set_timesteps(recipe.steps)
    assert scheduler.timesteps.tolist() == pytest.approx([1000, 937.5, 833.33, 625], abs=0.01)


def test_the_trial_takes_nothing_from_the_noise_of_a_run(monkeypatch):
    # FLUX hands its scheduler no generator, so this one draws from torch's own.
    pipe, trial = tiny.CASES["flux"].pipe(), schedulers._trial
    recipe = Recipe(prompt="a", seed=1, steps=2, size=32, scheduler=":stochastic_sampling=true")
    expected = recipe.run(pipe=pipe).frames
    monkeypatch.setattr(schedulers, "_trial", lambda *x: trial(*x) + 0 * torch.rand(1))
    assert recipe.run(pipe=pipe).frames == expected
