"""What lies behind the page, without a browser."""

import shlex
import threading
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
from PIL import Image

from diffattn import (
    DeLeak,
    DiffAttnError,
    Inpaint,
    Reweight,
    Views,
)
from diffattn.extend import Processor
from diffattn.jobs import generate, preparing
from diffattn.kernels import piecewise_attention
from diffattn.recipe import formats, registry
from diffattn.recipe.model import Recipe
from diffattn.ui import code_export
from diffattn.ui.examples import EXAMPLES
from diffattn.ui.runner import Cancelled, Request, Runner
from diffattn.ui.sparse_pattern import PatternRecorder
from tests import replicas
from tests.command import command, largest_difference  # noqa: F401
from tests.replicas import hub_fixture  # noqa: F401
from training import judge
from training.scenes import PICTURES

QUICK = Recipe(prompt="a red circle and a blue square", seed=1, steps=3)

DOT = Image.new("RGB", (1, 1), "white")
BOX = (0, 0, 0.5, 1)


class _Later(Processor):
    """Settings of kinds that no processor has yet."""

    boxes: dict[str, tuple[float, float, float, float]]
    mode: Literal["soft", "hard"] | None = None
    label: str = "a, b"
    count: int = 3
    source: Path | None = None

    def edits(self, call):
        return ()


@pytest.fixture(scope="module")
def runner():
    return Runner(device="cpu")


def compare(runner, recipe, **more):
    return runner.compare(Request(recipe, **more), lambda *_: None)


def difference(result, other):
    return np.abs(np.array(result.frames, int) - np.array(other.frames)).max()


def test_both_sides_share_a_seed_and_their_recipes_make_them_again(runner):
    recipe = QUICK.changed(prompt="a (red:3) circle", seed=None, processors=["entropyscale"])
    comparison = compare(runner, recipe)
    plain, processed = comparison.plain.result, comparison.processed.result
    assert (plain.recipe.prompt, plain.recipe.processors) == ("a red circle", ())
    assert plain.recipe.seed == processed.recipe.seed
    assert [each.processor for each in processed.report.entries] == ["Emphasis", "EntropyScale"]
    assert comparison.labels() == ["a", "red", "circle"]
    assert difference(plain, processed) > 1
    for result in (plain, processed):
        assert difference(result, generate.generate(runner.pipeline(recipe), result.recipe)) <= 1


def test_a_truncated_word_has_no_map_and_is_no_error(runner):
    words = compare(
        runner, QUICK.changed(prompt="a red circle " * 30 + "blue", chunks=False)
    ).labels()
    assert words == ["a", "red", "circle"]


def test_an_uploaded_picture_is_started_from_and_not_carried_by_the_output(runner):
    results = [
        compare(runner, QUICK.changed(image=Image.new("RGB", (48, 48), colour))).processed.result
        for colour in ("black", "white")
    ]
    assert difference(*results) > 1
    assert results[0].recipe.image == "start.png"


CORNERS = {"red circle": "bottom right", "blue square": "top left"}
# What each example asks for, and where, if that matters. The video's gain is its speed.
WANTED = {
    "Remove a word": {"green circle": ""},
    "Keep apart": {"red square": "", "yellow circle": "", "blue cross": ""},
    "Twice the size": {"red circle": "", "blue square": ""},
    "Regions": CORNERS,
    "Stack two": CORNERS,
    "Inpaint": {"red circle": "top left", "blue square": "bottom right"},
    "Edit": {"green circle": "top right", "blue square": "bottom right"},  # as in the original
}


def shows(result, wanted):
    (frame,) = result.frames
    pixels = np.array(frame.resize((PICTURES.size,) * 2, Image.Resampling.BOX))
    found = judge.find_objects(PICTURES, torch.tensor(pixels).movedim(-1, 0)[None] / 255)
    places = {}
    for each in found:
        is_right, is_low = (int(x >= PICTURES.size / 2) for x in each.centres[0])
        place = f"{('top', 'bottom')[is_low]} {('left', 'right')[is_right]}"
        places[f"{each.colour} {each.shape}"] = place
    return len(found) == len(wanted) and all(
        k in places and x in places[k] for k, x in wanted.items()
    )


@pytest.mark.parametrize("name", [x for x in EXAMPLES if x != "Faster video"])
def test_each_example_is_right_where_its_plain_picture_is_wrong(runner, name):
    plain, processed, *_ = compare(runner, EXAMPLES[name], wants_maps=False)
    assert shows(processed.result, WANTED[name])
    assert not shows(plain.result, WANTED[name])


def test_the_pattern_shows_the_blocks_that_pisa_picks():
    q, k, v = torch.randn(3, 2, 2, 32, 8)
    with PatternRecorder() as pattern:
        piecewise_attention(q, k, v, 0.25, variant="pisa", block_size=4)
    mean_logits = (q @ k.mT)[-1].view(2, 8, 4, 8, 4).mean((2, 4))
    assert torch.equal(pattern.exact, mean_logits >= mean_logits.topk(2).values[..., 1:])


def test_the_pattern_of_another_sparse_method(runner):
    recipe = QUICK.changed(processors=["block-sparse:density=0.25,min_tokens=0"])
    assert compare(runner, recipe).pattern.exact.float().mean() == 0.25


def test_a_workflow_is_set_against_its_baseline_and_its_words_and_observers_have_maps(runner):
    story = {"name": "story", "scenes": ["and a red square", "and a cross"], "any_model": True}
    recipe = QUICK.changed(prompt="a circle", steps=2, workflow=story, processors=["entropy"])
    comparison = compare(runner, recipe)
    plain, processed = comparison.plain, comparison.processed
    assert plain.result.recipe.workflow == recipe.workflow.baseline()
    assert len(processed.result.outputs) == 2
    assert "Maps" not in str(processed.result.report)
    *words, entropy = comparison.labels()
    assert words == ["a", "circle", "and", "red", "square", "cross"]
    (first, label), (second, _) = plain.maps[entropy], processed.maps[entropy]
    assert not torch.equal(first[label], second[label])


def test_only_an_uploaded_file_is_read_and_the_output_gives_its_bare_name(runner, tmp_path):
    (upload := tmp_path / "a.json").write_text("{}")
    recipe = QUICK.changed(steps=1, processors=[_Later(boxes={}, source=upload)])
    compare(runner, recipe, uploads={upload}).processed.result.save(tmp_path / "a.png")
    assert formats.stored_in(tmp_path / "a.png")["processors"][0]["source"] == "a.json"


def test_cancelling_stops_at_the_next_step_and_leaves_the_model_clean(runner):
    request, seen = Request(QUICK.changed(steps=50, processors=["reweight:red=3"])), []
    before = compare(runner, QUICK).plain.result

    def progress(_, text):
        seen.append(text)
        if "2 of 50" in text:
            raise Cancelled

    with pytest.raises(Cancelled):
        runner.compare(request, progress)
    assert seen[-1] == "Processed: 2 of 50"
    assert difference(before, compare(runner, QUICK).plain.result) == 0


def test_two_visitors_at_once_get_what_they_would_alone(runner):
    recipes = [QUICK.changed(processors=[f"reweight:{word}=4"]) for word in ("red", "blue")]
    together = {}
    threads = [
        threading.Thread(target=lambda n=n: together.update({n: compare(runner, recipes[n])}))
        for n in (0, 1)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for n, recipe in enumerate(recipes):
        alone = compare(runner, recipe).processed
        assert difference(together[n].processed.result, alone.result) == 0
        assert torch.equal(*(side.maps["red"][0]["red"] for side in (together[n].processed, alone)))


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "someone/else"},
        {"loras": ["style.safetensors"]},
        {"embeddings": ["toy.safetensors"]},
        {"image": "private.png"},
        {"parts": {"vae": "someone/else"}},
        {"base": "someone/else"},
        {"ip_adapter": "adapter.safetensors", "reference": DOT},
        {"control": "private.png"},
        {"reference": "private.png:0.5"},
        {"workflow": "inpaint", "image": DOT, "mask": "private.png"},
        {"workflow": "inpaint:upscaler=someone/else", "image": DOT, "mask": DOT},
        {"processors": ["views:private.png,other.png"]},
        {"args": {"prompt_2": __file__}},
        {"processors": ["sla:checkpoint=a.safetensors"]},
        {"processors": [_Later(boxes={}, source="private.json")]},
    ],
)
def test_a_visitor_cannot_name_models_or_files(settings, monkeypatch):
    monkeypatch.setattr(preparing, "load_for", lambda *_: pytest.fail("it was loaded"))
    with pytest.raises(DiffAttnError, match="This page"):
        compare(Runner(), QUICK.changed(**settings))


def test_a_long_picture_is_copied_as_a_file_name():
    noise = np.random.default_rng(0).random((99, 99, 3))
    recipe = QUICK.changed(processors=[Views([noise, DOT])])
    for text in (code_export.as_python(recipe), code_export.as_command(recipe)):
        assert (text.count("upload-1.png"), text.count("base64")) == (2, 1)


def test_copied_python_and_command_make_the_same_picture(diffattn):
    recipe = QUICK.changed(
        prompt="-a 'red' circle, $X square",
        negative="green",
        size="64x48",
        emphasis=False,
        workflow=Inpaint(strength=0, painta=False),
        image=DOT.resize((8, 6)),
        mask=DOT.resize((8, 6)),
        processors=[Reweight({"red": 3}, during=(0, 0.5)), DeLeak(["circle,", "square"])],
    )
    names = {}
    exec(code_export.as_python(recipe), names)
    (by_python,) = Path().glob("*-1.png")
    by_command = Path("again.png")
    assert (
        diffattn("generate", "--out", by_command, *shlex.split(code_export.as_command(recipe))[2:])[
            0
        ]
        == 0
    )
    assert largest_difference(by_python, by_command) == 0
    for stored in map(Recipe.read, (by_python, by_command)):
        assert [*map(registry.to_use, stored.methods)] == [*map(registry.to_use, recipe.methods)]
        assert (stored.prompt, stored.emphasis) == (recipe.prompt, False)


def test_a_visitor_can_use_the_parts_on_offer_and_no_file_among_the_arguments(hub):
    runner = Runner([replicas.SDXL, replicas.WAN_5B], parts=[f"controlnet={replicas.CONTROLNET}"])
    recipe = Recipe(prompt="a cow", model=replicas.SDXL, steps=1, size=(32, 32), seed=1)
    guided = recipe.changed(parts={"controlnet": replicas.CONTROLNET}, control=DOT)
    assert compare(runner, guided).processed.result.frames == guided.run("cpu").frames
    with pytest.raises(DiffAttnError, match="file"):
        compare(
            runner, recipe.changed(model=replicas.WAN_5B, image=DOT, args="last_image=photo.png")
        )
