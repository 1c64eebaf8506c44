"""`diffattn compare`."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

import diffattn
from diffattn.cli.compare import compare as command
from diffattn.images.sheet import sheet
from diffattn.jobs import compare, preparing
from diffattn.jobs.generate import generate
from diffattn.recipe.model import Recipe

PROMPT = "a red circle and a blue square"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    app = typer.Typer(rich_markup_mode=None)
    app.command()(command)
    return lambda *arguments: (
        CliRunner().invoke(app, [*arguments, "--steps", "2"], catch_exceptions=False).stdout
    )


@pytest.fixture(scope="module")
def pipe():
    return diffattn.load("demo:dit", "cpu")


def test_a_sweep_is_measured_against_the_plain_run_of_the_same_seed(pipe):
    recipe = Recipe(prompt=PROMPT, steps=3)
    plain, neutral, removed = compare.compare(pipe, compare.variants(recipe, "reweight:red=1,0"))
    stock = generate(pipe, recipe.changed(seed=plain.result.recipe.seed)).frames[0]
    assert np.array_equal(plain.result.frames[0], stock)
    assert (neutral.psnr, neutral.ssim) == (math.inf, 1)
    error = np.square(np.asarray(removed.result.frames[0], float) - np.asarray(stock)).mean()
    assert removed.psnr == pytest.approx(20 * math.log10(255 / math.sqrt(error)))
    assert removed.ssim < 1
    assert all(0 < each.attention_seconds < each.seconds for each in (plain, neutral, removed))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in pipe.transformer.modules())


def test_each_run_has_its_own_maps_and_the_sheet_shows_them(pipe):
    recipe = Recipe(prompt=PROMPT, steps=3, seed=1, processors=["maps:red", "reweight:red=0"])
    columns = compare.compare(pipe, compare.variants(recipe))
    assert [column.label for column in columns] == ["plain", "Reweight"]
    alone = generate(pipe, recipe.changed(processors=["maps:red"]))
    expected = alone.recipe.processors[0].overlay("red", alone.frames[0])
    assert np.array_equal(columns[0].overlays["red"][0], expected)
    assert not np.array_equal(columns[1].overlays["red"][0], expected)
    (page,) = compare.sheets(columns)
    assert np.array_equal(np.asarray(page)[-204:-12:4, 12:204:4], expected)


def test_the_plain_run_drops_the_prompts_weights():
    recipes = compare.variants(Recipe(prompt="a (red:2) circle", negative="(blue:3)"))
    assert list(recipes) == ["plain", "Emphasis"]
    assert (recipes["plain"].prompt, recipes["plain"].negative) == ("a red circle", "blue")


def test_a_sweep_changes_one_setting_and_keeps_the_rest():
    recipe = Recipe(prompt=PROMPT, processors=["deleak:circle,square,strength=2", "reweight:red=2"])
    plain, *swept = compare.variants(recipe, "deleak:during=[0,0.5], [0.5,1]").values()
    assert plain.processors == ()
    assert [each.processors[0].during for each in swept] == [(0, 0.5), (0.5, 1)]
    assert {(each.processors[0].strength, len(each.processors)) for each in swept} == {(2, 2)}
    assert [r.guidance for r in compare.variants(recipe, "guidance=2,4").values()] == [None, 2, 4]


def test_the_command_prints_figures_and_notes_and_saves_a_sheet(run):
    printed = run(f"../{PROMPT}", "--use", "piecewise", "--seed", "4")
    assert all(text in printed for text in ("PSNR", "SSIM", "attention", "identical", "too short"))
    (file,) = Path().iterdir()
    assert file.name == "a-red-circle-and-a-blue-square-4-compare.png"
    assert Recipe.read(file).processors[0].density == 0.125


def test_videos_go_side_by_side(run):
    sweep = ("--sweep", "piecewise:density=0.5,0.25", "--use", "piecewise:min_tokens=0")
    run("a red circle moving left", "--model", "demo:video", *sweep, "--out", "a.gif")
    with Image.open("a.gif") as video:
        assert (video.n_frames, video.width) == (8, 12 + 3 * (192 + 12))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Give a prompt"),
        ((PROMPT,), "nothing to compare"),
        ((PROMPT, "--use", "maps:red"), "nothing to compare"),
        ((PROMPT, "--sweep", "reweight:red"), "has no values to sweep"),
        ((PROMPT, "--sweep", "reweight:=1,2"), "names no setting"),
        ((PROMPT, "--sweep", "seed=1,2"), "as --seeds"),
        (("(red:2)", "--seeds", "4"), "a count or a seed"),
        (("(red:2)", "--seeds", "3-1"), "Cannot read the seeds"),
        (("(red:2)", "--seeds", "0-2,1"), "given twice"),
        (("(red:2)", "--seeds", f"0-{10**20}"), "from 1 to 32 seeds"),
        (("(red:2)", "--seeds", "0-1", "--seed", "3"), "Keep one"),
        ((PROMPT, "--sweep", "size=32,64"), "Cannot sweep 'size'"),
        ((PROMPT, "--sweep", "piecewise:densty=0.5"), "Did you mean 'density'"),
        ((PROMPT, "--sweep", "piecewise:density=0.5,2"), "cannot take '2'"),
        ((PROMPT, "--sweep", "deleak:strength=1,2"), "needs the setting 'subjects'"),
        ((PROMPT, "--sweep", "reweight:cow=1,2"), "'cow' is not in the prompt"),
        ((PROMPT, "--sweep", "guidance=1,2", "--out", "a.mp4"), "ends in .png"),
    ],
)
def test_mistakes_name_their_cause(run, arguments, message):
    with pytest.raises(diffattn.DiffAttnError, match=message):
        run(*arguments)
    assert not list(Path().iterdir())


def test_a_long_label_stays_over_its_own_picture():
    white = Image.new("RGB", (200, 51), "white")
    page = np.asarray(sheet([[("W" * 40 + " words" * 9, white), ("", white)]]))
    assert page[:, :212].min() == 0
    assert page[:, 213:].min() == 255
    assert page.shape[0] % 2 == 0


def test_each_seed_has_a_row_and_is_measured_against_its_own_plain_run(pipe):
    recipes = compare.variants(Recipe(prompt=PROMPT, steps=2, processors=["reweight:red=0"]))
    columns = compare.compare(pipe, recipes, seeds=[7, 3])
    assert [(each.seed, each.label) for each in columns] == [
        (seed, label) for seed in (7, 3) for label in ("plain", "Reweight")
    ]
    pictures = [np.asarray(generate(pipe, each.result.recipe).frames[0], float) for each in columns]
    errors = [np.square(pictures[n] - pictures[n + 1]).mean() for n in (0, 2)]
    assert columns[3].psnr == pytest.approx(10 * math.log10(255**2 / errors[1]))
    _, mean = compare.averaged(columns)
    assert mean.psnr == pytest.approx(np.mean(10 * np.log10(255**2 / np.array(errors))))
    (page,) = compare.sheets(columns)
    assert np.array_equal(np.asarray(page)[-204:-12:4, 216:408:4], pictures[3])
    assert page.height > 2 * 192


def test_the_psnr_of_several_seeds_is_their_mean_with_its_interval(pipe):
    recipes = compare.variants(Recipe(prompt="a (red:2) cross", steps=1, size=16))
    columns = compare.compare(pipe, recipes, seeds=range(5))
    for place, psnr in zip(range(1, 10, 2), (47.1, 12.0, 11.9, 14.6, math.inf), strict=True):
        columns[place] = dataclasses.replace(columns[place], psnr=psnr)
    assert "21.4 ± 27.3 dB (1 identical)" in compare.table(columns)


def test_a_sweep_is_written_as_for_a_batch():
    recipe = Recipe(prompt=PROMPT, processors=["deleak:circle,square"], scheduler="Euler")
    assert compare.variants(recipe, "deleak.strength=1,2") == compare.variants(
        recipe, "deleak:strength=1,2"
    )
    swept = compare.variants(recipe, "scheduler=none,Heun")
    assert [each.scheduler for each in swept.values()] == ["Euler", None, "Heun"]


def test_no_letter_of_a_label_is_drawn_as_an_empty_box():
    white = Image.new("RGB", (200, 8), "white")
    pages = [sheet([[(label, white)]]).tobytes() for label in ("ж", "я", "猫", "犬")]
    assert len(set(pages)) == 4


def test_the_command_takes_ranges_of_seeds_and_says_each_note_once(run):
    printed = run("a cross", "--use", "piecewise", "--seeds", "1-2,9")
    assert all(text in printed for text in ("over 3 seeds", "(seeds 1, 2, 9)", "identical"))
    assert len(lines := printed.splitlines()) == len(set(lines))
    assert [file.name for file in Path().iterdir()] == ["a-cross-1-9-compare.png"]


def test_a_sheet_too_large_to_open_is_scaled_down(pipe, monkeypatch):
    monkeypatch.setattr(compare, "SHEET_SIDE", 90)
    columns = compare.compare(pipe, compare.variants(Recipe(prompt="a (red:2) cross", steps=1)))
    with pytest.warns(UserWarning, match="at 1/2 of their size"):
        (page,) = compare.sheets(columns)
    assert np.array_equal(
        page.crop((216, page.height - 204, 408, page.height - 12)).reduce(8),
        columns[1].result.frames[0].reduce(2),
    )


def test_a_strength_that_would_leave_no_step_of_the_warm_up_is_compared():
    recipe = Recipe(prompt=PROMPT, steps=5, strength=0.4, image=Image.new("RGB", (48, 48)))
    pipe = preparing.load_for(recipe := recipe.changed(model="demo:unet"), "cpu")
    assert len(compare.compare(pipe, compare.variants(recipe, "guidance=2"))) == 2
