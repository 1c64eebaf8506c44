"""Jobs brought from AUTOMATIC1111 and Forge."""

import json
import random
import warnings
from pathlib import Path

import pytest
from PIL import ExifTags, Image, PngImagePlugin

from diffattn import DiffAttnError, Emphasis, Recipe
from diffattn.jobs import compare
from diffattn.jobs.arguments import arguments_of, with_defaults
from diffattn.loading.pipeline_interface import interface_of
from diffattn.recipe import a1111
from tests import replicas, tiny
from tests.command import command  # noqa: F401

PARAMETERS = (
    "a ((red)) circle, 猫\nat night <lora:ink wash:0.8><lora:grain>\n"
    "Negative prompt: [blue],\nblurry\n"
    "Steps: 9, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 6.5, Seed: 4, Size: 64x48, "
    "Model hash: 0a1b, Model: dream_8, Denoising strength: 0.4, Clip skip: 2, "
    'ADetailer prompt: "eyes, Seed: 7", Lora hashes: "ink wash: 1a, grain: 2b", Version: v1.10.1'
)
EXPECTED = Recipe(
    prompt="a ((red)) circle, 猫\nat night",
    negative="[blue],\nblurry",
    steps=9,
    scheduler="DPM++ 2M Karras",
    guidance=6.5,
    seed=4,
    args={"a1111_cfg": True, "a1111_clip_skip": 2},
    size=(64, 48),
    loras=["ink wash.safetensors:0.8", "grain.safetensors"],
    processors=[Emphasis(grammar="a1111", weighting="a1111")],
)


def saved(path, text, codec="utf-16-be", key="parameters"):
    chunks, exif = PngImagePlugin.PngInfo(), Image.Exif()
    chunks.add_text(key, text)
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = b"UNICODE\0" + text.encode(codec)
    if path.suffix == ".txt":
        path.write_text(text, "utf-8", newline="\r\n")
    else:
        options = {"pnginfo": chunks} if path.suffix == ".png" else {"exif": exif}
        Image.new("RGB", (8, 8)).save(path, **options)
    return path


def read(path):
    with pytest.warns(UserWarning, match="will not be identical") as caught:
        recipe = Recipe.read(path)
    (warning,) = caught
    return recipe, str(warning.message)


@pytest.mark.parametrize(
    ("name", "codec"),
    [*((f"a.{x}", "utf-16-be") for x in ("png", "jpg", "webp", "txt")), ("a.jpg", "utf-16-le")],
)
def test_a_pictures_parameters_become_a_recipe_and_the_rest_is_listed(tmp_path, name, codec):
    recipe, warning = read(saved(tmp_path / name, PARAMETERS, codec))
    assert recipe.model_dump() == EXPECTED.model_dump()
    assert (
        "Not carried over: Model: dream_8; Denoising strength: 0.4; "
        'ADetailer prompt: "eyes, Seed: 7".'
    ) in warning


@pytest.mark.parametrize(
    ("text", "settings", "listed"),
    [
        (
            "a\nNegative prompt: b\nSteps: 2, Sampler: Euler, Schedule type: Simple, "
            "CFG scale: 1, Distilled CFG Scale: 3.5",
            {"guidance": 3.5, "true_cfg": 1, "negative": None, "scheduler": "Euler"},
            "no effect at that CFG scale; Schedule type: Simple",
        ),
        (
            "a\nSteps: 2, Sampler: Restart, Schedule type: Karras, Seed: -1",
            {"scheduler": None, "seed": None},
            "Sampler: Restart; Schedule type: Karras; Seed: -1",
        ),
        (
            "a <hypernet:h:1>\nSteps: 2, Sampler: DPM++ 2M Karras\nTemplate: {a|b}",
            {"prompt": "a", "scheduler": "DPM++ 2M Karras"},
            "<hypernet:h:1>; Template: {a|b}",
        ),
        (
            "<lyco:owner/repo/b:0.5:0.2>\nSteps: 2, Seed: 1",
            {"prompt": "", "loras": Recipe(loras="b.safetensors:0.5").loras},
            "the finer weights of <lyco:",
        ),
    ],
    ids=["FLUX in Forge", "unknown sampler", "extensions", "a tag names no place"],
)
def test_what_has_no_equal_here_is_named(tmp_path, text, settings, listed):
    recipe, warning = read(saved(tmp_path / "a.png", text))
    assert {name: getattr(recipe, name) for name in settings} == settings
    assert listed in warning


@pytest.mark.parametrize("in_first_directory", [False, True])
@pytest.mark.parametrize(
    "comment",
    [
        b"UNICODE\0" + PARAMETERS.encode("utf-16"),
        b"UNICODE\0" + f"\ufeff{PARAMETERS}".encode("utf-16-be"),
        b"ASCII\0\0\0" + PARAMETERS.encode("utf-8-sig"),
        bytes(8) + PARAMETERS.encode() + b"\0",
        PARAMETERS.encode(),
    ],
    ids=["marked", "marked big-endian", "UTF-8", "undefined code", "no code"],
)
def test_an_exif_comment_gives_its_prompt_however_it_is_stored(
    tmp_path, comment, in_first_directory
):
    exif = Image.Exif()
    directory = exif if in_first_directory else exif.get_ifd(ExifTags.IFD.Exif)
    directory[ExifTags.Base.UserComment] = comment
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", exif=exif)
    assert read(tmp_path / "a.jpg")[0].model_dump() == EXPECTED.model_dump()


def test_what_was_text_in_that_tool_is_text_here(tmp_path):
    recipe, _ = read(saved(tmp_path / "a.png", "{best}, red:1.2 (cat:2)\nSteps: 2, Seed: 1"))
    assert recipe.processors[0].rewrite(recipe.prompt).text == "{best}, red:1.2 cat"
    with pytest.raises(DiffAttnError, match="composition"):
        recipe.processors[0].rewrite(
            a1111.parse_parameters("a AND b\nSteps: 2, Seed: 1")[0]["prompt"]
        )


@pytest.mark.parametrize(
    ("name", "there", "here"), [("sd", 1, None), ("sd", 2, 1), ("sdxl", 2, None), ("flux", 2, None)]
)
def test_clip_skip_means_the_layer_that_it_meant_there(name, there, here):
    recipe = Recipe(prompt="a", args={a1111.CLIP_SKIP: there})
    assert arguments_of(interface_of(tiny.shared_pipe(name)), [recipe], {}).get("clip_skip") == here


@pytest.mark.parametrize(("name", "there"), [("sdxl", 3), ("pixart", 2), ("sd", 0)])
def test_a_clip_skip_without_a_sure_meaning_is_refused(name, there):
    with pytest.raises(DiffAttnError, match="AUTOMATIC1111's clip skip"):
        arguments_of(
            interface_of(tiny.shared_pipe(name)),
            [Recipe(prompt="a", args={a1111.CLIP_SKIP: there})],
            {},
        )


@pytest.mark.parametrize(
    ("build", "there", "guidance", "true_cfg", "negative"),
    [
        (replicas.sdxl, "\nSteps: 2, CFG scale: 6", 6, None, None),
        (replicas.z_image, "\nSteps: 2, CFG scale: 1", 0, None, None),
        (replicas.z_image, "\nNegative prompt: b\nSteps: 2, CFG scale: 4", 3, None, "b"),
        (replicas.qwen_image, "\nSteps: 2, CFG scale: 2.5", None, 2.5, " "),
        (replicas.qwen_image, "\nSteps: 2, CFG scale: 1", None, 1, None),
        (replicas.flux, "\nSteps: 2, CFG scale: 1", 3.5, 1, None),
        (replicas.flux, "\nSteps: 2, CFG scale: 3", 3, 1, None),
        (replicas.flux, "\nNegative prompt: b\nSteps: 2, CFG scale: 2", 3.5, 2, "b"),
        (replicas.flux, "\nSteps: 2, CFG scale: 2, Distilled CFG Scale: 3", 3, 2, " "),
        (tiny.pipelines.flux2, "\nSteps: 2, CFG scale: 1, Distilled CFG Scale: 3", 3, None, None),
        (tiny.pipelines.wan, "\nSteps: 2, CFG scale: 6, Distilled CFG Scale: 3", 6, None, None),
    ],
)
def test_cfg_scale_is_as_strong_as_there(build, there, guidance, true_cfg, negative):
    interface, imported = interface_of(build()), Recipe(**a1111.parse_parameters(f"a{there}")[0])
    arguments_of(interface, [imported], {})  # the check before loading
    recipe = with_defaults(interface, imported)
    assert (recipe.guidance, recipe.true_cfg, recipe.negative) == (guidance, true_cfg, negative)
    assert with_defaults(interface, recipe) == recipe  # so it replays


def test_a_swept_cfg_counts_as_there_and_a_swept_guidance_does_not():
    for name, args in {"cfg": {a1111.CFG: True}, "guidance": {}}.items():
        _, *swept = compare.variants(Recipe(prompt="a"), f"{name}=2,4").values()
        assert [(each.guidance, each.args) for each in swept] == [(2, args), (4, args)]


def test_a_graph_of_comfyui_is_refused_by_name(tmp_path):
    with pytest.raises(DiffAttnError, match="ComfyUI"):
        Recipe.read(saved(tmp_path / "a.png", '{"3": {}}', key="prompt"))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_imported_job_runs_without_the_loras_that_one_lacks(diffattn):
    saved(Path("a.png"), "a ((red)) circle <lora:ink:1>\nSteps: 2, Sampler: Euler, Seed: 4")
    assert "There is no LoRA 'ink.safetensors'" in diffattn("generate", "--recipe", "a.png")[1]
    status, printed = diffattn("generate", "--recipe", "a.png", "--lora", "none", "--out", "b.png")
    assert status == 0, printed
    made = Recipe.read("b.png")
    assert (made.prompt, made.seed, made.processors[0].grammar) == ("a ((red)) circle", 4, "a1111")


def test_damaged_parameters_give_a_recipe_or_our_own_error():
    signs = [*'"[]{}<>:,\\\n\0 -', "Steps: 1, ", "Negative prompt:", "<lora:", "nan", "9" * 400]
    for seed in range(300):
        dice, text = random.Random(seed), PARAMETERS
        for _ in range(dice.randint(1, 6)):
            at = dice.randrange(len(text))
            text = text[:at] + dice.choice(signs) + text[at + dice.randint(0, 5) :]
        if len(a1111.SETTINGS_LINE.findall(text)) == 1:
            Recipe(**a1111.parse_parameters(text).settings)


def jobs_of(diffattn, *lines):
    Path("a.txt").write_text("\n".join(lines), "utf-8")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        status, printed = diffattn("batch", "a.txt", "--dry-run")
    assert status == 0, printed
    return [*map(json.loads, printed.splitlines())], [str(each.message) for each in caught]


def test_a_job_line_is_one_job_with_its_settings(diffattn):
    (first, plain, last), said = jobs_of(
        diffattn,
        '--prompt "a red circle" --steps 9 --seed 4',
        "a cat -- at night",
        r'--prompt "a (cat) \(pet\) <lora:ink:0.5>" --negative_prompt a dog --cfg_scale 5 --seed -1'
        ' --width 64 --height 48 --sampler_name "DPM++ 2M" --scheduler Karras',
    )
    assert (first["prompt"], first["steps"], first["seed"]) == ("a red circle", 9, 4)
    assert (plain["prompt"], said) == ("a cat -- at night", [])
    expected = {"prompt": r"a (cat) \(pet\)", "negative": "a dog", "guidance": 5, "size": [64, 48]}
    assert (expected | {"scheduler": "DPM++ 2M Karras"}).items() <= last.items()
    assert (last["args"], first["args"]) == ({a1111.CFG: True}, {})
    assert last["loras"] == [{"name": "ink.safetensors", "scale": 0.5}]
    assert {"grammar": "a1111", "weighting": "a1111"}.items() <= last["processors"][0].items()


def test_a_job_lines_counts_make_that_many_pictures(diffattn):
    jobs, _ = jobs_of(diffattn, "--prompt a --seed 4 --n_iter 2 --batch_size 2")
    assert [job["seed"] for job in jobs] == [4, 5, 6, 7]
    jobs, _ = jobs_of(diffattn, "--prompt a --n_iter 3")
    assert len({job["seed"] for job in jobs}) == 3


def test_options_that_do_not_act_are_named(diffattn):
    _, (said,) = jobs_of(diffattn, "--prompt a --restore_faces true")
    assert "'restore_faces'" in said


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--prompt a cat's toy", "never closed"),
        ("--prompt “a cat” --steps 2", "An editor has changed"),
        ('—prompt "a cat"', "An editor has changed"),
        ("a red circle --n blue --w 64", "'--n' is an option"),
        ("--prompt a --steps", "--steps has no value"),
        ("--prompt a --seed 1 --seed 2", "given twice"),
        ("--prompt a --n_iter 9999 --batch_size 9999", "beyond the limit"),
    ],
)
def test_a_broken_job_line_is_not_taken_for_a_prompt(diffattn, line, message):
    Path("a.txt").write_text(f"a dog\n{line}", "utf-8")
    status, printed = diffattn("batch", "a.txt", "--dry-run")
    assert (status, "line 2: " in printed, message in printed) == (1, True, True)
