"""What makes demo:flux a fair test of methods, and what its training relies on."""

import random

import pytest
import torch
import torch.nn.functional as F

import diffattn
from tests.demo.test_demo import demo, draw
from training import flux, flux_model, judge, parts, stills, textured
from training.scenes import STILLS, Item


def objects(prompt, *processors):
    with diffattn.attach(demo("flux"), *processors):
        pictures = draw(demo("flux"), [prompt] * 8)
    return [each for picture in pictures for each in judge.find_objects(STILLS, picture[None])]


def test_its_encoder_mixes_words_and_its_pooled_vector_tells_nothing():
    prompts = [f"a {colour} circle" for colour in ("red", "blue")]
    text, pooled, _ = demo("flux").encode_prompt(prompts, max_sequence_length=8)
    assert 0.3 < torch.cosine_similarity(*text[:, 2], 0) < 0.9
    assert not pooled.any()


def test_a_weight_of_zero_removes_an_object():
    found = objects("a red circle and a blue square", diffattn.Reweight({"red circle": 0}))
    assert [each.colour for each in found] == ["blue"] * 8


def test_a_bar_leaks_beside_a_cross_and_not_beside_a_square():
    def shapes(other):
        return {x.shape for x in objects(f"a red bar and a blue {other}") if x.colour == "red"}

    assert "cross" in shapes("cross") - shapes("square")


@torch.no_grad()
def test_the_forward_pass_of_training_is_the_stock_model():
    pipe = demo("flux")
    inputs, _ = flux.draw_batch([], pipe, random.Random(0), 4, sampled=0.5)
    places = torch.cartesian_prod(*[torch.arange(float(flux_model.SIDE))] * 2)
    ids = {"img_ids": F.pad(places, (1, 0)), "txt_ids": torch.zeros(parts.TEXT_LENGTH, 3)}
    velocity, _ = flux_model.forward(pipe.transformer, **inputs)
    expected = pipe.transformer(**inputs, **ids).sample
    torch.testing.assert_close(velocity, expected, atol=1e-3, rtol=0)


def test_the_target_at_low_noise_is_the_scene():
    rng = random.Random(0)
    for _ in range(20):
        items, _, scene = stills.random_example(rng)
        if len({item.colour for item in items}) == len(items):
            clean = stills.render(scene, textured.random_ground(STILLS))
            seen = clean + 0.1 * torch.randn_like(clean)
            target, _ = stills.denoised(items, seen, 0.1, 0 * seen, 0)
            assert (target - clean).abs().max() < 0.4


def test_the_target_leans_to_the_guess_only_if_that_is_trusted():
    item, noise = Item("red", "square"), 2 * torch.randn(1, 3, STILLS.size, STILLS.size)
    guess = stills.render([(item, 100)], 0 * noise)

    def overlap(trust):
        target, _ = stills.denoised([item], noise, 2, guess, trust)
        return ((target * guess).sum() / guess.square().sum()).item()

    assert overlap(0) < 0.2
    assert overlap(10) == pytest.approx(1, abs=0.05)
