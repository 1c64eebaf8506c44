"""Regions, head profiling, Insert and Multiview. Their formulas are in trials/layout.py."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

import diffattn
from diffattn import DiffAttnError, InContextBrush, Maps, Regions, Reweight, SocialDirector, Views
from diffattn.fitting.profile import Profile, likeness, profile_heads
from diffattn.images.blend import blended
from diffattn.recipe.model import Recipe
from diffattn.workflows.insert import Insert
from diffattn.workflows.multiview import Multiview
from tests import tiny
from tests.command import command, largest_difference, pixels  # noqa: F401
from tests.trials import QUICK, layout

LEFT = (0, 0, 0.5, 1)
FLUX = {"prompt": tiny.PROMPT, "max_sequence_length": tiny.T5_LENGTH, **QUICK}


def seeded():
    return {"generator": torch.Generator().manual_seed(0)}


def plane(width, height):
    y, x = (np.indices((height, width)) + 0.5) / [[[height]], [[width]]]
    return np.stack([x, y, np.full_like(x, 0.5)], -1)


class Shapes(TorchFunctionMode):
    """Those of all tensors that are made."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen.add(tuple(result.shape) if isinstance(result, torch.Tensor) else ())
        return result


@pytest.mark.parametrize(
    ("name", "trial"),
    [
        ("flux", "Regions"),
        ("cogvideox", "SocialDirector"),
        ("flux", "InContextBrush"),
        ("flux", "Views"),
    ],
)
def test_no_tensor_has_an_entry_for_each_pair_of_tokens(name, trial):
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    size = {"width": 4 * case.arguments["width"], "height": 4 * case.arguments["height"]}
    size |= {"num_images_per_prompt": 3} if trial == "Views" else {}
    tokens = 16 * math.prod(case.grid)
    with diffattn.attach(pipe, layout.TRIALS[trial].active(case)), Shapes() as shapes:
        case.run(pipe, num_inference_steps=1, **size)
    long_axes = [sum(each >= tokens for each in shape) for shape in shapes.seen]
    assert max(long_axes) == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda region: Regions({"cow": region}),
        lambda region: SocialDirector({"cow": {0: LEFT, 1: region}}),
        lambda region: InContextBrush(subject=region),
    ],
)
@pytest.mark.parametrize(
    ("region", "message"),
    [((0.5, 0, 0.5, 1), "empty"), (np.zeros((2, 2)), "empty"), ((0, 0, 1.5, 1), "from 0 to 1")],
)
def test_a_bad_region_is_refused(build, region, message):
    with pytest.raises(DiffAttnError, match=message):
        build(region)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Regions({"cow": {0: LEFT, 1: LEFT}}), "needs a video model"),
        (lambda: SocialDirector({"cow": LEFT}, [{"actor": "cw", "action": "a"}]), "mean 'cow'"),
        (lambda: InContextBrush(subject=(0, 0, 1, 1)), "leaves no scene"),
        (lambda: Views([plane(4, 4)] * 2), "num_images_per_prompt=2"),
        (lambda: Views([plane(4, 4), np.zeros((4, 4))]), "map 1 is all background"),
    ],
)
def test_other_mistakes_are_explained(build, message):
    pipe = tiny.shared_pipe("flux")
    with pytest.raises(DiffAttnError, match=message), diffattn.attach(pipe, build()):
        tiny.CASES["flux"].run(pipe, **QUICK)


def test_actors_without_events_are_told_what_they_lack():
    case, pipe = tiny.CASES["cogvideox"], tiny.shared_pipe("cogvideox")
    with diffattn.attach(pipe, SocialDirector({"cow": LEFT})) as run:
        case.run(pipe, num_inference_steps=1)
    assert "without events" in str(run.report())
    assert "with its action" in SocialDirector.__doc__.splitlines()[0]  # which the page shows


def test_profiling_scores_each_head_alone():
    case, pipe = tiny.CASES["sd3"], tiny.shared_pipe("sd3")

    def sample(added):
        with diffattn.attach(pipe, *added):
            return case.run(pipe, num_inference_steps=1)

    steering = Reweight({"cow": 3}, layers=-1)
    profile = profile_heads(pipe, [(steering, lambda added: sample(added).mean())])
    (layer,) = {layer for layer, _ in profile.heads}
    gains = [sample([Reweight({"cow": 3}, heads={-1: n})]).mean() for n in range(2)]
    gains = torch.stack(gains).double() - sample([]).mean().double()
    assert torch.equal(profile.gains, gains[None])
    assert profile.best(1) == {layer: [gains.argmax()]}
    score = likeness(sample, steering)
    assert (score([]), score([steering])) == (0, pytest.approx(1))
    assert 0 < score([Reweight({"cow": 2}, layers=-1)]) < 1


def test_agreement_is_the_intersection_of_each_tasks_best():
    heads = (("a", 0), ("a", 1), ("b", 0), ("b", 1))
    profile = Profile(heads, torch.tensor([[90.0, 3, 2, 1], [0, 3, 2, 4]]))
    assert profile.best(1) == {"a": [0]}
    assert profile.best(2, by="agreement") == {"a": [1], "b": [0]}


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([], "one task or more"),
        ([(Reweight({"cow": 2}, heads=n), len) for n in range(2)], "same layers and heads"),
        ([(diffattn.Piecewise(), len)], "cannot be kept to some heads"),
        ([(Reweight({"cow": 2}), lambda _: 1)], "No head changed any score"),
        ([(Reweight({"cow": 2}), lambda _: math.nan)], "finite number"),
        ([(Reweight({"cow": 2}), lambda _: None)], "finite number"),
    ],
)
def test_profiling_explains_mistakes(tasks, message):
    with pytest.raises(DiffAttnError, match=message):
        profile_heads(tiny.shared_pipe("sd3"), tasks)


def test_the_profile_command_writes_a_recipe(diffattn):
    given = ("profile", "a red circle", "--steps", 1, "--size", 16, "--out", "a.yaml")
    given += ("--use", "reweight:red=4,layers=0")
    assert "1 to 4 heads" in diffattn(*given, "--count", 5)[1]
    assert "defines score" in diffattn(*given, "--count", 1, "--score", "absent.py")[1]
    assert diffattn(*given, "--count", 2)[0] == 0
    assert [*map(len, Recipe.read("a.yaml").processors[0].heads.values())] == [2]

    found = []
    for sign in "+-":
        redness = f"{sign}sum(frames[0].getchannel('R').tobytes())"
        Path("mine.py").write_text(f"def score(frames, prompt): return {redness}")
        assert diffattn(*given, "--count", 2, "--score", "mine.py")[0] == 0
        found += Recipe.read("a.yaml").processors[0].heads["transformer_blocks.0.attn"]
    assert sorted(found) == [0, 1, 2, 3]


def test_insert_fills_the_lower_half_of_the_published_layout():
    pipe, scene, mask = tiny.shared_pipe("flux fill"), tiny.picture(32, 16), tiny.left_half(32, 16)
    insert, maps = Insert(subject=Image.new("RGB", (5, 5), "blue"), strength=3), Maps(["cow"])
    given = {**FLUX, "image": scene, "mask": mask, "width": 32, "height": 16}
    outcome = insert.run(pipe, maps, **given, **seeded())

    canvas, hole = Image.new("RGB", (32, 32), "white"), Image.new("L", (32, 32))
    canvas.paste("blue", (8, 0, 24, 16))
    canvas.paste(scene, (0, 16))
    hole.paste(mask, (0, 16))
    with diffattn.attach(pipe, InContextBrush(strength=3)):
        (whole,) = pipe(image=canvas, mask_image=hole, width=32, height=32, **FLUX, **seeded())[0]
    painted = outcome.pictures[0].tobytes()
    assert painted == blended(canvas, whole, hole, 1).crop((0, 16, 32, 32)).tobytes()
    assert np.array_equal(np.array(outcome.pictures[0])[:, 17:], np.array(scene)[:, 17:])
    assert painted != insert.baseline().run(pipe, **given, **seeded()).pictures[0].tobytes()
    assert (maps["cow"].shape, outcome.watched[0].size) == ((1, 8, 8), (32, 32))


def test_insert_runs_from_the_command_and_replays(diffattn):
    tiny.picture(9, 20).save("subject.png")
    tiny.picture(50, 26).save("scene.png")
    tiny.left_half(50, 26).save("mask.png")
    given = ("generate", "a circle", "--image", "scene.png", "--steps", 2, "--out", "a.png")
    given += ("--workflow", "insert:subject.png")
    assert "made for FLUX.1 Fill" in diffattn(*given, "--mask", "mask.png")[1]
    given = (*given[:-1], "insert:subject.png,any_model=true")
    assert "needs `mask`" in diffattn(*given)[1]
    assert "joint attention" in diffattn(*given, "--mask", "mask.png", "--model", "demo:unet")[1]
    assert diffattn(*given, "--mask", "mask.png", "--use", "maps:circle")[0] == 0
    assert np.array_equal(pixels("a.png")[:, 26:], pixels("scene.png")[:, 26:])
    assert diffattn("generate", "--recipe", "a.png", "--out", "b.png")[0] == 0
    assert largest_difference("a.png", "b.png") == 0


@pytest.mark.parametrize("name", ["sd", "flux"])
def test_multiview_without_its_merge_is_views(name):
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    given = {"prompt": tiny.PROMPT, **case.arguments, **QUICK}
    maps = list(layout.position_maps(case))
    with diffattn.attach(pipe, layout.views(case)):
        expected = pipe(**given, **seeded(), num_images_per_prompt=3).images
    unmerged = Multiview(positions=maps, radius=0.2, strength=5, merge=0)
    assert unmerged.run(pipe, **given, **seeded()).pictures == expected
    merged = unmerged.model_copy(update={"merge": 1})
    assert merged.run(pipe, **given, **seeded()).pictures != expected


def test_position_maps_of_another_shape_are_cropped_and_not_stretched():
    case, pipe = tiny.CASES["flux"], tiny.shared_pipe("flux")
    given = {"prompt": tiny.PROMPT, **case.arguments, **QUICK}
    maps = layout.position_maps(case)
    wide = np.pad(maps, ((0, 0), (0, 0), (7, 7), (0, 0)), constant_values=9)
    expected = Multiview(list(maps)).run(pipe, **given, **seeded()).pictures
    with pytest.warns(UserWarning, match="position map is cropped from 28.10 to its middle 14.10"):
        assert Multiview(list(wide)).run(pipe, **given, **seeded()).pictures == expected


def test_merged_views_agree_where_they_meet_and_nowhere_else(diffattn):
    front = (255 * plane(48, 48)).round().astype(np.uint8)
    back = front[:, ::-1].copy()
    back[24:36], back[36:, :, 2] = 0, 200  # background, and a part that the front does not see
    Image.fromarray(front).save("front.png")
    Image.fromarray(back).save("back.png")
    given = ("generate", "a red circle and a blue square", "--steps", 2, "--seed", 0)
    given += ("--workflow", "multiview:front.png,back.png,merge=1", "--out", "a.png")
    assert diffattn(*given)[0] == 0
    gaps = np.abs(pixels("a.png").astype(int) - pixels("a.2.png")[:, ::-1]).max((1, 2))
    assert gaps[:23].max() <= 1 < gaps[25:].min()
    assert "text-to-image" in diffattn(*given, "--model", "demo:video", "--out", "a.gif")[1]
