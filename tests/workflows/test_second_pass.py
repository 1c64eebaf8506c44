import pytest
import torch
from diffusers import AutoPipelineForImage2Image
from PIL import Image

import diffattn
from diffattn import DiffAttnError, HighResolution, Recipe, Reweight, SecondPass
from tests import tiny
from tests.checks import snapshot
from tests.command import command, largest_difference, pixels  # noqa: F401

CALL = {"prompt": tiny.PROMPT, "num_inference_steps": 4, "guidance_scale": 2.0}
SMALL, WORDS = {"width": 16, "height": 16}, Reweight({"cow": 3})


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("name", ["sd", "sdxl", "sd3"])
@pytest.mark.parametrize("has_refiner", [False, True])
def test_it_is_the_two_passes_written_by_hand(name, has_refiner):
    pipe = tiny.shared_pipe(name)
    other = tiny.shared_pipe("sd3" if name == "sd" else "sd") if has_refiner else pipe
    before, given = snapshot(pipe), {"refiner": other} if has_refiner else {}
    outcome = SecondPass().run(pipe, WORDS, generator=seeded(), **CALL, **SMALL, **given)
    assert snapshot(pipe) == before

    generator, second = seeded(), AutoPipelineForImage2Image.from_pipe(other)
    with diffattn.attach(pipe, WORDS):
        (small,) = pipe(generator=generator, **CALL, **SMALL).images
    large = small.resize((32, 32), Image.Resampling.BICUBIC)
    size = {"width": 32, "height": 32} if hasattr(other, "transformer") else {}
    with diffattn.attach(second, WORDS, HighResolution()):
        expected = second(image=large, strength=0.5, generator=generator, **CALL, **size).images
    assert outcome.pictures == expected != [large]
    assert outcome.extras == {"original": small}


def test_its_own_resolution_settings_act_in_the_second_pass_alone():
    def made(workflow, *processors):
        return workflow.run(
            tiny.shared_pipe("sd"), *processors, generator=seeded(), **CALL, **SMALL
        )

    own = SecondPass(resolution=(chosen := HighResolution(until=1)))
    assert made(own).pictures == made(SecondPass(), chosen).pictures != made(SecondPass()).pictures
    assert made(own, HighResolution(method="none")).pictures == made(own).pictures
    assert len(made(own).report.entries) == 1


def test_several_outputs_each_start_from_their_own_picture():
    def made(*seeds):
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        call = {**CALL, **SMALL, "generator": generators, "num_images_per_prompt": len(seeds)}
        return SecondPass().run(tiny.shared_pipe("sd"), **call).pictures

    together, alone = (torch.tensor(bytearray(x[-1].tobytes())) for x in (made(0, 1), made(1)))
    assert (together - alone).abs().max() <= 1


def test_from_the_command_line_with_a_refiner_and_replayed(diffattn):
    job = ("a red circle", "--steps", 4, "--workflow", "secondpass:refiner=demo:unet")
    diffattn("generate", *job, "--out", "large.png")
    assert pixels("large.png").shape == (96, 96, 3)
    assert pixels("large.original.png").shape == (48, 48, 3)
    Recipe.read("large.png").run().save("again.png")
    assert largest_difference("large.png", "again.png") == 0


def test_a_given_picture_replaces_the_first_pass():
    picture = tiny.picture(16, 24)
    outcome = SecondPass(scale=1.5).run(tiny.shared_pipe("sd"), image=picture, **CALL)
    assert outcome.pictures[0].size == (24, 32)
    assert [each.processor for each in outcome.report.entries] == ["HighResolution"]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("wan", {}, "needs a model of pictures"),
        ("pixart", {}, "no image-to-image"),
        ("sd", {"strength": 0.1}, "none of 4 steps"),
        ("sd", {"refiner": "demo:dit"}, "refiner=diffattn.load"),
    ],
)
def test_what_cannot_work_is_refused(name, settings, message):
    with pytest.raises(DiffAttnError, match=message):
        SecondPass(**settings).run(tiny.shared_pipe(name), **CALL, **SMALL)


def test_strength_means_the_same_noise_as_at_the_first_size():
    pipe, times = diffattn.load("demo:flux", "cpu"), []
    pipe.transformer.register_forward_pre_hook(
        lambda _, __, kwargs: times.append(float(kwargs["timestep"])), with_kwargs=True
    )
    SecondPass().run(pipe, prompt="a red circle", num_inference_steps=4)
    assert times[4] == pytest.approx(times[2], abs=1e-4)
    assert pipe.scheduler.config.use_dynamic_shifting
