"""IRDiffusion beyond its conformance trial, and Cast."""

import numpy as np
import pytest
import torch
from PIL import Image

import diffattn
from diffattn import DiffAttnError, Emphasis, Maps, Regions, Reweight
from diffattn.processors.layout.ir_diffusion import IRDiffusion
from diffattn.recipe import registry
from diffattn.workflows import cast
from diffattn.workflows.cast import Cast
from tests import tiny
from tests.checks import distance, snapshot
from tests.trials import QUICK, sparse
from tests.trials.subjects import subjects, subjects_hold

SD, WHOLE = tiny.CASES["sd"], (0, 0, 1, 1)
PICTURE = tiny.picture(24, 16)
SCENES = ("beside apples", "and horse")


def drawn(*processors, name="sd", **arguments):
    with diffattn.attach(tiny.shared_pipe(name), *processors):
        return tiny.CASES[name].run(tiny.shared_pipe(name), **QUICK, **arguments)


def told(workflow, *processors, name="sd", prompt="a cow", **arguments):
    given = {}
    tiny.CASES[name].run(lambda **each: [given.update(each)], prompt, **QUICK, **arguments)
    return workflow.run(tiny.shared_pipe(name), *processors, **given)


def test_subjects_stack_with_word_edits():
    others = Reweight({"spotted": 3}), Maps("cow")
    subjects_hold("flux", *others, weights={"spotted": 3}, mapped=("cow",))


def test_subjects_can_be_neutral_and_need_dense_attention_only_to_isolate():
    assert torch.equal(drawn(subjects(SD, strength=0, isolate=False)), drawn())
    assert distance(drawn(subjects(SD, isolate=False), sparse()), drawn(sparse())) > 1e-3
    with pytest.raises(DiffAttnError, match=r"IRDiffusion.*Piecewise|Piecewise.*IRDiffusion"):
        drawn(subjects(SD), sparse())


@pytest.mark.parametrize("name", ["sd", "z-image"])
def test_an_output_does_not_depend_on_its_batch(name):
    processor, seeds = (
        subjects(tiny.CASES[name]),
        [torch.Generator().manual_seed(n) for n in (0, 1)],
    )
    both = drawn(processor, name=name, prompt=["a cat", tiny.PROMPT], generator=seeds)
    assert distance(both[1:], drawn(processor, name=name)) < 1e-4


@pytest.mark.parametrize(
    ("reposition", "expected"), [(True, (25, 5, 35, 25)), (False, (10, 10, 15, 20))]
)
def test_a_reference_is_scaled_into_its_region_unstretched(reposition, expected):
    cutout = Image.new("RGBA", (160, 160))
    cutout.paste("red", (40, 40, 60, 80))
    processor = IRDiffusion({"cow": (0.5, 1 / 8, 1, 5 / 8)}, images=cutout, reposition=reposition)
    picture, mask = processor._reference(0, 40, 40)
    assert picture.point(lambda value: value > 127).getbbox() == expected
    assert Image.fromarray((mask > 0.5).numpy()).getbbox() == expected


def test_a_cast_is_ir_diffusion_where_the_drafts_attend():
    before, maps = snapshot(tiny.shared_pipe("sd")), Maps("horse")
    workflow = Cast(["cow", "horse"], scenes=("beside (apples:3)", SCENES[1]), strength=2)
    outcome = told(workflow, Emphasis(), maps)
    assert snapshot(tiny.shared_pipe("sd")) == before
    assert maps["horse"].flatten(1).any(1).tolist() == [False, True]
    for picture, scene, count in zip(outcome.pictures, workflow.scenes, (1, 2), strict=True):
        draft, prompt = Maps(workflow.subjects[:count], during=(0.5, 1)), f"a cow {scene}"
        drawn(Emphasis(), draft, prompt=prompt)
        heat = torch.cat([draft[word] for word in draft.words])
        regions = dict(zip(draft.words, cast._masks(heat, 0.5), strict=True))
        by_hand = IRDiffusion(regions, images=[*outcome.extras.values()][:count], strength=2)
        assert torch.equal(picture, drawn(Emphasis(), by_hand, prompt=prompt)[0])
    again = told(
        Cast("cow", scenes=workflow.scenes[0], images=outcome.extras["cow"], strength=2), Emphasis()
    )
    assert torch.equal(again.pictures[0], outcome.pictures[0])


def test_a_cast_with_regions_is_placed_there():
    regions = {"cow": (0, 0, 0.5, 1), "horse": (0.5, 0, 1, 1)}
    workflow = Cast([*regions], regions=regions, portraits=["a spotted cow", "horse"])
    outcome = told(workflow, prompt=tiny.PROMPT)
    by_hand = Regions(regions), IRDiffusion(regions, images=[*outcome.extras.values()])
    assert torch.equal(outcome.pictures[0], drawn(*by_hand)[0])
    assert outcome.extras["cow"] != told(Cast("cow")).extras["cow"]


def test_a_mask_is_the_filled_part_around_the_peak():
    ring, other = heat = torch.zeros(2, 16, 16)
    ring[1:8, 1:8], ring[2:7, 2:7], ring[11:14, 2:5], other[9:, 9:] = 1, 0, 0.5, 1
    masks = np.stack(cast._masks(heat, 0.5))[:, 2::4, 2::4]
    assert masks[:, [4, 12, 12], [4, 3, 12]].tolist() == [[1, 0, 0], [0, 0, 1]]


def test_the_baseline_of_a_cast_is_the_stock_pipeline_with_one_seed():
    pictures = told(Cast("cow", scenes=SCENES).baseline()).pictures
    assert torch.equal(pictures[1], drawn(prompt=f"a cow {SCENES[1]}")[0])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: IRDiffusion({"a": WHOLE, "b": WHOLE}, images=PICTURE),
            "2 subjects and 1 `images`",
        ),
        (lambda: IRDiffusion({"a": WHOLE}, images=PICTURE, masks=[WHOLE] * 2), "2 `masks`"),
        (lambda: IRDiffusion({"a": {0: WHOLE, 1: WHOLE}}, images=PICTURE), "cannot move"),
        (lambda: drawn(IRDiffusion({"a": WHOLE}, images="absent.png")), "Cannot read .*absent"),
        (lambda: drawn(IRDiffusion({"a": WHOLE}, images=Image.new("RGBA", (4, 4)))), "transparent"),
        (lambda: Cast(["cow", "Cow"]), "twice"),
        (lambda: Cast(["cow", "horse"], images=PICTURE), "2 subjects and 1 `images`"),
        (lambda: Cast("cow", regions={"cat": WHOLE}), "one for each of cow"),
        (lambda: Cast("cow", portraits="a cow", images=PICTURE), "draws no `portraits`"),
        (lambda: told(Cast("hors", scenes=SCENES)), "not in the story.*'horse'"),
        (lambda: told(Cast("cow"), num_images_per_prompt=2), "one picture for each scene"),
        (lambda: told(Cast("cow"), name="wan"), "model of pictures"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(DiffAttnError, match=message):
        mistake()


def test_both_survive_recipes_and_the_command_line():
    for method, class_of in [
        (subjects(SD), registry.processor_class),
        (Cast(["a cow"], scenes=SCENES, images=PICTURE), registry.workflow_class),
    ]:
        assert registry.build(registry.to_settings(method), class_of) == method
        assert registry.build(registry.to_use(method), class_of) == method
