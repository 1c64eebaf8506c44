"""What a release wrote opens, replays and resumes, and what people type gets today's defaults."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from diffattn import DeLeak, Piecewise, Recipe, load
from diffattn.errors import SettingError
from diffattn.prompts import markup
from diffattn.recipe import migrations
from tests import FROZEN
from tests.command import command, largest_difference  # noqa: F401
from tests.jobs.batches import batch_command, lines, made  # noqa: F401
from tests.jobs.fake_pipeline import fake_pipeline  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RELEASES = ("942847b", "4ed3878")
OUTPUTS = [
    path.relative_to(FROZEN)
    for pattern in ("*.png", "text.yaml", "out/a-blue-square-2-????????????.png")
    for path in sorted(FROZEN.glob(f"release-*/{pattern}"))
    if ".marked" not in path.name
]


def unpack(sample):
    """Git keeps no times, so give the inputs their true place: before the outputs."""
    shutil.copytree(FROZEN / sample, ".", dirs_exist_ok=True)
    for path in Path().rglob("*.*"):
        os.utime(path, (0, 2000 if path.parts[0] == "out" else 1000))


def resume(batch, *options):
    return batch("--steps", 2, *options, file="prompts.csv")


def edit_rows(changes):
    for old, new in changes.items():
        Path("prompts.csv").write_text(Path("prompts.csv").read_text().replace(old, new))


@pytest.mark.parametrize("release", RELEASES)
def test_outputs_of_methods_whose_defaults_changed_replay_exactly(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack(f"defaults-{release}")
    pipe = load("demo:dit", "cpu")
    for line in lines():
        Recipe.read(path := Path("out", line["file"])).run(pipe=pipe).save("again.png")
        assert largest_difference("again.png", path) <= 1, path


@pytest.mark.parametrize("release", RELEASES)
def test_a_folder_resumes_with_todays_defaults_and_with_the_earlier_ones_stated(batch, release):
    earlier = {
        "square,1,,": "square,1,emphasis:weighting=attention,",
        "deleak:": "deleak:exclusive=true,smoothing=none,",
        "exclusive=true,smoothing=none,circle,square,preset": "circle,square,preset",
        "jedi:": "jedi:accumulate=false,",
        ",inpaint,": ",inpaint:strength=0.1,",
        "insert:photos/circle.png": '"insert:photos/circle.png,any_model=true"',
        "story:": "story:any_model=true,",
    }
    for changes in ({}, earlier):
        unpack(f"defaults-{release}")
        count = len(lines())
        edit_rows(changes)
        assert f"Made 0, found {count}" in resume(batch)


@pytest.mark.parametrize("release", RELEASES)
def test_a_row_that_states_a_new_default_is_made_again(batch, release):
    unpack(f"defaults-{release}")
    edit_rows({"jedi:": "jedi:accumulate=true,", "delay=0.1": "delay=0.1,exclusive=false"})
    assert "Made 2, found" in resume(batch)


def test_a_stored_jedi_rounds_as_it_did():
    (path,) = FROZEN.glob("defaults-4ed3878/out/*-4-*.png")
    assert not Recipe.read(path).processors[0].accumulate


def test_a_stored_rasg_rounds_as_it_did_and_a_stored_log_quantize_keeps_its_first_key():
    stored = {type(x).__name__: x for x in Recipe.read(FROZEN / "recipe-1.json").methods}
    assert not stored["RASG"].accumulate
    assert stored["LogQuantize"].start_token
    assert not Recipe.read(FROZEN / "recipe-1-pictures.json").workflow.accumulate


@pytest.mark.parametrize("output", OUTPUTS, ids=str)
def test_an_output_of_a_release_replays(diffattn, output):
    unpack(output.parts[0])
    name = Path(*output.parts[1:])
    assert diffattn("generate", "--recipe", name, "--out", "again.png")[0] == 0
    assert largest_difference("again.png", name.with_suffix(".png")) <= 1
    assert diffattn("generate", "--recipe", "again.png", "--out", "third.png")[0] == (
        name.stem == "inline"  # whose original the new output no longer holds
    )


@pytest.mark.parametrize("release", RELEASES)
def test_a_folder_of_a_release_resumes_and_names_no_folder_afterwards(batch, release):
    unpack(f"release-{release}")
    Path("out/.diffattn-digests.json").write_text("{}")
    before = made()
    for _ in range(2):
        assert "Made 0, found 5" in resume(batch)
        assert made() == before
    assert {each["version"] for each in lines()} == {2}
    assert "photos" not in Path("out/manifest.jsonl").read_text()
    assert not [*Path("out").glob(".*")]
    Image.new("RGB", (48, 48)).save("photos/circle.png")
    assert "Made 1, found 4" in resume(batch)


@pytest.mark.parametrize("release", RELEASES)
def test_an_input_that_changed_before_the_upgrade_is_noticed(batch, release):
    unpack(f"release-{release}")
    Image.new("RGB", (48, 48)).save("photos/circle.png")
    assert "Made 1, found 4" in resume(batch)
    assert len(made()) == 6


def test_a_folder_of_a_release_that_lost_its_manifest_resumes(batch):
    unpack("release-942847b")
    before = [(x["file"], x["maps"], x.get("later")) for x in lines()]
    Path("out/manifest.jsonl").write_text("")
    assert "Made 0, found 5" in resume(batch)
    assert sorted((x["file"], x["maps"], x.get("later")) for x in lines()) == sorted(before)


def test_a_line_of_a_release_that_lists_another_jobs_file_does_not_count(batch):
    unpack("release-4ed3878")
    shutil.copy("text.png", "out/tale.2.png")
    edit_rows({"story:": "story:any_model=true,"})
    assert "Made 1, found 4" in resume(batch)
    assert "tale.png" not in made()
    assert Path("out/tale.2.png").read_bytes() == Path("text.png").read_bytes()


def test_rows_that_a_release_cut_or_half_ignored_are_made_again_and_the_old_files_stay(batch):
    unpack("batch-1-columns")
    before = made()
    assert "Made 3, found 1" in resume(batch)
    assert made()[:5] == before
    assert [each["recipe"]["scheduler"] for each in lines()[5:] if "red" in each["prompt"]] == [
        "Euler",
        "Heun",
    ]
    assert "Made 0, found 4" in resume(
        batch,
    )
    (stored,) = Path("out").glob("a-blue-square-*.png")
    assert "Made 0, found 1" in batch("--recipe", stored, file="plain.txt")


@pytest.mark.parametrize(
    ("setting", "is_made"),
    [
        ("regroup_every=4", True),
        ("regroup_every=none", False),
        ("adaptive=false", True),
        ("adaptive=true", False),
        ("refine=false", False),
    ],
)
def test_a_setting_that_a_row_states_must_be_that_of_the_old_output(batch, setting, is_made):
    unpack("batch-1-sparse")
    key, value = setting.split("=")
    header, first, _ = Path("prompts.csv").read_text().splitlines()
    Path("prompts.csv").write_text(f"{header},piecewise.{key}\n{first},{value}\n")
    assert ("Made 0" in batch("--use", "piecewise:min_tokens=0", file="prompts.csv")) == is_made


@pytest.mark.parametrize("version", [{}, {"version": 1}, {"version": "1"}, {"version": 2}])
def test_a_typed_recipe_gets_todays_defaults_whichever_keys_it_has(tmp_path, version):
    keys = {"model": "demo:dit", "prompt": "a", "emphasis": True, "loras": [], "embeddings": []}
    keys |= {"seed": 1, "dtype": "float32", "processors": [{"name": "Piecewise", "density": 0.5}]}
    for count in range(len(keys) + 1):
        for typed in map(dict, itertools.combinations(keys.items(), count)):
            (path := tmp_path / "a.json").write_text(json.dumps(version | typed))
            read = Recipe.read(path)
            assert (read.chunks, read.advised, read.tidy_pictures, read.version) == (1, 1, 1, 2)
            assert read.processors == (Piecewise(0.5),) * ("processors" in typed)


def test_a_recipe_of_today_keeps_todays_defaults_even_with_all_the_keys_of_an_old_one():
    stored = json.loads((FROZEN / "recipe-1.json").read_text())
    assert not Recipe(**stored).chunks
    for version in ({"version": 2}, {"version": None}):
        assert Recipe(**stored | version).chunks


@pytest.mark.parametrize(("release", "is_refined"), [("942847b", False), ("4ed3878", True)])
def test_the_methods_in_a_saved_recipe_stay_as_they_were(release, is_refined):
    sparse, deleak = Recipe.read(FROZEN / f"release-{release}" / "unrun.yaml").processors
    earlier = {"min_tokens": 4096, "check_rows": 0, "regroup_every": 4, "adaptive": False}
    assert sparse == Piecewise(refine=is_refined, **earlier)
    earlier = {"preset": "auto" if is_refined else "paper", "smoothing": None, "exclusive": True}
    assert deleak == DeLeak(["circle", "square"], **earlier)


@pytest.mark.parametrize(("version", "message"), [(3, "Upgrade"), ("one", "no whole number")])
def test_a_version_that_cannot_be_read_is_named(version, message):
    with pytest.raises(SettingError, match=message):
        Recipe(version=version)


def test_a_row_whose_picture_was_stretched_is_made_again_unless_it_asks_for_that(batch):
    unpack("release-4ed3878")
    Path("out/manifest.jsonl").write_text("")
    rows = "prompt,image,strength,size,seed,steps\na blue circle,photos/wide.png,0.5,48x48,1,4"
    batch("--fit", "crop", rows=rows)
    (name,) = made()  # which has no `fit`, and so is the name that the release gave it
    shutil.copy("stretched.png", f"out/{name}")
    Path("out/manifest.jsonl").write_text("")
    assert "Made 0" in batch("--fit", "stretch")
    Path("out/manifest.jsonl").write_text("")
    assert "Made 1." in batch()


def migrated(is_second_release=True, **given):
    """Returns these settings as they are after a run's recipe of version 1 has been migrated."""
    run = json.loads((FROZEN / "recipe-1.json").read_text()) | {"workflow": None, "processors": []}
    run |= (
        {"prompt": "a", "emphasis": True} | ({"chunks": True} if is_second_release else {}) | given
    )
    run["processors"] = [{"during": [0, 1]} | each for each in run["processors"]]
    Recipe(**(today := migrations.recipe(run)))
    for each in today["processors"]:
        del each["during"]
    return {key: today[key] for key in given}


@pytest.mark.parametrize(
    ("grammar", "prompt", "text", "weights"),
    [
        ("explicit", "(red:1,5) （a：1.5） {a|b} --n c", None, []),
        ("explicit", r"\{a\} \[b\] ((c)) d++ __e__ embedding:f (g:1.4", None, []),
        ("explicit", "(red:1.5, blue:0.5)", "red:1.5, blue", [0.5]),
        ("a1111", "(red:1,5) {a}", "red:1,5 {a}", [1.1]),
        ("compel", "(red:1.5) cat+", "red:1.5 cat", [1.1]),
    ],
)
def test_what_was_text_stays_text(grammar, prompt, text, weights):
    recipe = migrated(prompt=prompt, processors=[{"name": "Emphasis", "grammar": grammar}])
    read = markup.parse(recipe["prompt"], grammar)
    assert (read.text, [span.weight for span in read.spans]) == (text or prompt, weights)


def test_texts_whose_meaning_did_not_change_are_untouched():
    regions = {"name": "RegionalPrompts", "regions": {"a cat <lora:ink:0.8>": [0, 0, 1, 1]}}
    recipe = {
        "prompt": r"a (red:1.5) cat (sitting) \(16:9\) :)",
        "negative": None,
        "processors": [regions, {"name": "NAG", "negative": "a dog (small)"}],
    }
    assert migrated(**recipe) == recipe
    assert migrated(prompt="{a|b}", emphasis=False)["prompt"] == "{a|b}"


def test_every_text_of_a_recipe_is_escaped():
    recipe = migrated(
        negative="{a}",
        args={"prompt_2": "{b}"},
        workflow={"name": "Story", "scenes": ["{c}", "d"]},
        processors=[{"name": "RegionalPrompts", "regions": {"{e} <lora:ink:0.8>": [0, 0, 1, 1]}}],
    )
    assert (recipe["negative"], recipe["args"]) == (r"\{a}", {"prompt_2": r"\{b}"})
    assert recipe["workflow"]["scenes"] == [r"\{c}", "d"]
    assert [*recipe["processors"][0]["regions"]] == [r"\{e} <lora:ink:0.8>"]


@pytest.mark.parametrize(
    ("read_markup", "weighting", "text", "weights"),
    [
        (True, "attention", "a cat (b)", []),
        (True, "a1111", "a cat (b)", [2]),
        (False, "attention", "a (cat:2) (b)", []),
    ],
)
def test_nags_text_has_only_the_weights_that_acted(read_markup, weighting, text, weights):
    nag = {"name": "NAG", "negative": "a (cat:2) (b)"}
    stack = [{"name": "Emphasis", "weighting": weighting}, nag]
    _, nag = migrated(read_markup, processors=stack)["processors"]
    read = markup.parse(nag["negative"])
    assert (read.text, [span.weight for span in read.spans]) == (text, weights)


def test_a_long_prompt_in_a_region_may_still_be_cut():
    regions = {"name": "RegionalPrompts", "regions": {"a cat " * 20: [0, 0, 1, 1]}}
    assert migrated(processors=[regions])["processors"][0]["truncate"]


@pytest.mark.parametrize(("weight", "weighting"), [(0.5, "comfyui"), (2, "compel")])
def test_compels_weights_below_one_keep_their_formula(weight, weighting):
    emphasis = {"name": "Emphasis", "weighting": "compel"}
    (emphasis,) = migrated(prompt=f"(a:{weight})", processors=[emphasis])["processors"]
    assert emphasis["weighting"] == weighting


def test_a_folder_of_version_2_resumes_and_replays(diffattn, batch):
    unpack("batch-2")
    before = [each | {"files": None} for each in lines()]
    for _ in range(2):
        assert "Made 0, found 5" in resume(batch)
        assert all(each | {"files": None} in before for each in lines())
        Path("out/manifest.jsonl").write_text("")
    (file,) = Path("out").glob("a-blue-square-2-????????????.png")
    assert diffattn("generate", "--recipe", file, "--out", "again.png")[0] == 0
    assert largest_difference("again.png", file) <= 1
