"""The bundled models, their training and the demonstration."""

import functools
import itertools
import random

import diffusers
import numpy as np
import pytest
import torch

import diffattn
from diffattn.demo import showcase
from diffattn.jobs.plain import plain_of
from diffattn.kernels import backends
from diffattn.loading.sources import DEMOS
from training import dit, judge, sampled, scenes, textured, train, unet, video, video_large
from training.scenes import LARGE_VIDEOS, PICTURES, STILLS, VIDEOS, Item

WORLDS = {"dit": PICTURES, "flux": STILLS, "unet": PICTURES, "video": VIDEOS}
PIPELINES = {
    "dit": diffusers.StableDiffusion3Pipeline,
    "flux": diffusers.FluxPipeline,
    "unet": diffusers.StableDiffusionPipeline,
    "video": diffusers.CogVideoXPipeline,
}


@functools.cache
def demo(name):
    pipe = diffattn.load(f"demo:{name}", "cpu")
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.fixture
def pipe():
    return demo("dit")


def coloured(pictures, colour):
    return (pictures - torch.tensor(scenes.COLOURS[colour])[:, None, None]).norm(dim=-3) < 0.35


def draw(pipe, prompts, **settings):
    generator = torch.Generator().manual_seed(2026)
    return pipe(prompts, generator=generator, output_type="pt", return_dict=False, **settings)[0]


@pytest.mark.parametrize("name", WORLDS)
def test_it_is_a_small_stock_pipeline_that_draws_what_it_is_told(name):
    assert isinstance(demo(name), PIPELINES[name])
    assert sum(file.stat().st_size for file in (DEMOS / name).rglob("*")) < 8e6
    world = WORLDS[name]
    directions = itertools.cycle(scenes.DIRECTIONS if world.speed else [None])
    wanted = [Item(c, s, next(directions)) for c in scenes.COLOURS for s in world.shapes]
    clips = draw(demo(name), [scenes.describe([item]) for item in wanted])
    clips = clips.view(len(wanted), world.frames, 3, world.size, world.size)
    found = [[each.item for each in judge.find_objects(world, clip)] for clip in clips]
    drawn = [item in items for item, items in zip(wanted, found, strict=True)]
    assert sum(drawn) >= 10 / 12 * len(wanted)


def test_the_large_model_is_small_and_draws_what_it_is_told_on_8192_tokens():
    pipe, item = demo("video-large"), Item("red", "circle", "left")
    assert sum(file.stat().st_size for file in (DEMOS / "video-large").rglob("*")) < 8e6
    with diffattn.attach(pipe, *showcase.CLIP.recipe.processors) as run:
        (clip,) = draw(pipe, showcase.CLIP.prompt)
    assert clip[:, 0].numel() // video.PATCH**2 == 8192
    assert list(run.report().entries[0].backends) == [backends.for_device(None, clip.device)]
    assert run.report().entries[0].density == pytest.approx(0.125, abs=1e-4)
    assert [each.item for each in judge.find_objects(LARGE_VIDEOS, clip)] == [item]

    ground = clip[:, 2] - clip[:, 2].mean()  # blue, which shows the red circle least
    drifted = ground[:-1].roll((LARGE_VIDEOS.drift,) * 2, (1, 2))
    assert ground.std() > 0.08
    assert (ground[1:] - drifted).std() < (ground[1:] - ground[:-1]).std() / 1.5


def test_the_judge_reads_true_clips_on_a_textured_ground():
    rng = random.Random(0)
    for _ in range(12):
        scene = scenes.random_scene(LARGE_VIDEOS, rng)
        clip = textured.render(LARGE_VIDEOS, scene, textured.random_ground(LARGE_VIDEOS))
        found = judge.find_objects(LARGE_VIDEOS, clip / 2 + 0.5)
        assert judge.judge([item for item, _ in scene], found).correct


@torch.no_grad()
def test_predicting_at_a_sample_of_all_tokens_is_the_stock_model():
    pipe = demo("video-large")
    inputs, _ = video_large.draw_batch(pipe, random.Random(0), 1, occupancy=0, cell=1)
    actual = sampled.predict.__wrapped__(pipe.transformer, **inputs)
    del inputs["sample"]
    expected = sampled.patches(pipe.transformer(**inputs).sample, video.PATCH)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("example", showcase.PICTURES, ids=lambda each: each.title)
def test_each_example_of_the_demonstration_does_its_job(pipe, example):
    words = [each for each in example.prompt.split() if each not in ("a", "and")]
    items = map(Item, words[::2], words[1::2])
    wanted = [item for item in items if f"{item.name}=0" not in example.use]
    world = PICTURES.enlarged(2) if example.size else PICTURES

    def right(recipe):
        drawn = torch.tensor(np.array(showcase.pictures(pipe, recipe))).movedim(-1, 1) / 255
        return sum(judge.judge(wanted, judge.find_objects(world, x[None])).correct for x in drawn)

    assert right(example.recipe) > right(plain_of(example.recipe))


def test_a_map_finds_its_colour_and_weight_zero_removes_one(pipe):
    prompts, maps = [showcase.PROMPT] * 4, diffattn.Maps(["blue"])
    with diffattn.attach(pipe, maps):
        plain = draw(pipe, prompts, num_inference_steps=8)
    with diffattn.attach(pipe, diffattn.Reweight({"red circle": 0})):
        edited = draw(pipe, prompts, num_inference_steps=8)
    assert coloured(edited, "red").sum() < coloured(plain, "red").sum() / 2
    on_blue = torch.max_pool2d(coloured(plain, "blue").float(), dit.PATCH) > 0
    assert maps["blue"][on_blue].mean() > 2 * maps["blue"][~on_blue].mean()


def test_values_of_text_tokens_hold_their_own_word_alone(pipe):
    own = 2 * dit.TEXT_WIDTH
    for block in pipe.transformer.transformer_blocks[:-1]:
        assert not block.attn.add_v_proj.weight[:, own:].any()
        assert not block.attn.to_add_out.weight[:own].any()
        assert not block.ff_context.net[-1].weight[:own].any()


def test_the_unets_values_cannot_read_the_previous_word():
    layers = [m for name, m in demo("unet").unet.named_modules() if name.endswith("attn2")]
    assert {bool(m.to_v.weight[:, unet.PREVIOUS_WORD].any()) for m in layers} == {False}
    assert {bool(m.to_k.weight[:, unet.PREVIOUS_WORD].any()) for m in layers} == {True}


def test_no_block_of_the_video_model_writes_to_the_text():
    model = demo("video").transformer
    text, time = torch.randn(1, video.TEXT_LENGTH, 96), torch.randn(1, 64)
    for block in model.transformer_blocks:
        assert torch.equal(block(torch.randn(1, 8, 96), text, time)[1], text)
        assert not block.attn1.to_v.weight[:, -len(scenes.COLOURS) :].any()


@pytest.mark.parametrize(
    ("name", "frames"), [("dit", ()), ("flux", ()), ("unet", ()), ("video", (8,))]
)
def test_the_vae_is_an_identity(name, frames):
    vae, pixels = demo(name).vae, torch.rand(1, 3, *frames, 8, 8) * 2 - 1
    torch.testing.assert_close(vae.encode(pixels).latent_dist.mean, pixels, atol=1e-4, rtol=0)
    torch.testing.assert_close(vae.decode(pixels).sample, pixels, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("world", "items"),
    [
        (VIDEOS, [Item("red", "cross", "up")]),
        (VIDEOS, [Item("red", "cross", "up"), Item("red", "square", "left")]),
        (
            scenes.World(size=24, radius=3, arm=1, odds=()),
            [Item("red", "cross"), Item("blue", "square"), Item("yellow", "circle")],
        ),
    ],
)
def test_the_training_target_is_the_mean_over_arrangements(world, items):
    paths = [scenes.tracks(world, item.direction) for item in items]
    every = torch.stack(
        [
            scenes.render(world, list(zip(items, places, strict=True)))
            for places in itertools.product(*(range(len(each)) for each in paths))
            if all(
                (a - b).abs().amax(-1).min() > 2 * world.radius
                for a, b in itertools.combinations(map(torch.Tensor.__getitem__, paths, places), 2)
            )
        ]
    )
    seen = every[0] + 20 * torch.randn_like(every[0])
    weights = (-(every - seen).flatten(1).double().square().sum(1) / (2 * 20**2)).softmax(0).float()
    assert weights.max() < 0.99
    mean = scenes.posterior_mean(world, items, seen, 20)
    torch.testing.assert_close(mean, torch.tensordot(weights, every, 1), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "world"), [*WORLDS.items(), ("video-large", LARGE_VIDEOS)])
def test_the_training_script_writes_a_pipeline_like_the_bundled_one(name, world, tmp_path):
    train.train(name, tmp_path, steps=2, batch_size=2, compile=False)
    trained = diffattn.load(tmp_path, "cpu")
    assert trained.call_defaults == demo(name).call_defaults
    clip = draw(trained, "a red circle", num_inference_steps=1)
    assert clip.isfinite().all()
    assert clip.numel() == world.frames * 3 * world.size**2
