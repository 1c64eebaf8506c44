"""`batch --baseline`, and the tables and the grid that `evaluate` makes of a folder."""

import csv
import json
import math
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from PIL import Image
from scipy import stats
from skimage.metrics import structural_similarity

from diffattn.jobs.batch.output_folder import Folder
from diffattn.jobs.evaluate import grid
from diffattn.jobs.outputs import encoding
from diffattn.recipe.model import Recipe
from tests.command import command, pixels  # noqa: F401
from tests.jobs.batches import batch_command, lines, made  # noqa: F401
from tests.jobs.fake_pipeline import fake_pipeline  # noqa: F401
from tests.jobs.test_migrations import unpack

QUICK = ("--steps", 2, "--size", 16)
RED = ("--use", "reweight:red=0")
ROWS = "prompt\na red circle\na red square\na red cross"
MEAN = "import numpy\ndef score(frames, prompt): return numpy.mean(frames)"


@pytest.fixture
def evaluate(diffattn, monkeypatch):
    """Evaluates the folder `out`, and returns all that it printed or warned of."""
    monkeypatch.setattr("sys.path", [*sys.path])  # which gets the score's folder

    def run(*options, score=None, status=0):
        if score:
            Path("mine.py").write_text(score)
            options += ("--score", "mine.py")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            found, printed = diffattn("evaluate", "out", *options)
        assert found == status, printed
        return "\n".join([printed, *(str(each.message) for each in caught)])

    return run


def table(name="metrics"):
    with Path("out", f"{name}.csv").open(encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file)]


def variants():
    return [
        (each["variant"], int(each["outputs"]), int(each["pairs"])) for each in table("summary")
    ]


def picture(name):
    return pixels(f"out/{name}").astype(float)


def test_a_sweep_becomes_tables_whose_intervals_are_paired_and_over_prompts(batch, evaluate):
    sweep = ("--sweep", "reweight.red=0,3", "--sweep", "seed=1-2")
    assert "Made 18." in batch(*QUICK, *sweep, "--baseline", rows=ROWS)
    assert "18/18" in evaluate(score=MEAN)
    labels = ["plain", "Reweight weights={red:0}", "Reweight weights={red:3}"]
    assert variants() == [(labels[0], 6, 0), (labels[1], 6, 6), (labels[2], 6, 6)]
    rows = [each for each in table() if each["variant"] == labels[1]]
    psnrs, changes = [], []
    for row in rows:
        plain = Recipe.read(Path("out", row["baseline"]))
        assert (plain.prompt, plain.seed, plain.processors) == (row["prompt"], int(row["seed"]), ())
        a, b = picture(row["baseline"]), picture(row["file"])
        psnrs.append(20 * math.log10(255 / np.sqrt(np.square(a - b).mean())))
        changes.append(b.mean() - a.mean())
        ssim = structural_similarity(a, b, channel_axis=-1, data_range=255)
        found = [float(row[name]) for name in ("psnr", "ssim", "score", "score_change")]
        assert found == pytest.approx([psnrs[-1], ssim, b.mean(), changes[-1]], rel=1e-5)
        assert float(row["seconds"]) > 0
        assert (row["reweight.weights"], row["steps"], row["size"]) == ("{red:0}", "2", "16x16")
    summary = table("summary")[1]
    for name, values in {"psnr": psnrs, "score_change": changes}.items():
        by_prompt = np.reshape(values, (3, 2)).mean(1)
        interval = stats.ttest_1samp(by_prompt, 0).confidence_interval()
        found = [float(summary[f"{name}_{key}"]) for key in ("mean", "low", "high", "worst")]
        assert found == pytest.approx([by_prompt.mean(), *interval, min(values)], rel=1e-5)
        assert summary[f"{name}_over"] == "3 prompts"
        assert summary[f"{name}_worst_file"] == rows[np.argmin(values)]["file"]

    page = pixels("out/grid.png")
    assert np.array_equal(page[-204:-12:12, 216:408:12], picture(rows[-1]["file"]))
    sheet = BeautifulSoup(Path("out/contact-sheet.html").read_text("utf-8"), "html.parser")
    assert [each.text for each in sheet.select("header b")] == labels
    shown = [[x["src"] for x in each.select("img")][:2] for each in sheet.select("section")]
    assert shown == [[row["baseline"], row["file"]] for row in rows]


def test_baselines_join_a_finished_folder_and_no_plain_run_is_made_twice(batch, evaluate):
    batch(*QUICK, *RED, "--seed", 1, rows=ROWS)
    assert "0 of 3 processed outputs have a baseline" in evaluate()
    batch(*QUICK, "--seed", 1, rows="prompt\na red circle")
    assert "Made 2, found 4" in batch(*QUICK, *RED, "--seed", 1, "--baseline", rows=ROWS)
    sweep = ("--sweep", "processors=none,reweight:red=0")
    assert "Made 0, found 6" in batch(*QUICK, *sweep, "--seed", 1, "--baseline")
    assert "have a baseline" not in evaluate()
    assert variants() == [("plain", 3, 0), ("Reweight", 3, 3)]
    assert "would add nothing" in batch("--baseline", status=1)


def test_each_value_of_a_shared_setting_has_its_own_baseline(batch, evaluate):
    sweep = ("--sweep", "steps=1,2", "--sweep", "size=16,32")
    batch(*RED, *sweep, "--baseline", rows="prompt\na red circle")
    evaluate()
    settings = [f"size={x}x{x} steps={n}" for n in (1, 2) for x in (16, 32)]
    assert [(each["variant"], each["baseline"]) for each in table("summary")] == [
        pair for x in settings for pair in ((f"plain {x}", ""), (f"Reweight {x}", f"plain {x}"))
    ]


def test_a_rows_own_words_and_size_split_no_variant(batch, evaluate):
    rows = "prompt,processors,size\na red circle,reweight:red=0,16\na cross,reweight:cross=0,32"
    batch("--steps", 1, "--baseline", rows=rows)
    evaluate()
    assert variants() == [("plain", 2, 0), ("Reweight", 2, 2)]


def test_weights_are_measured_against_the_bare_prompt_which_the_score_gets(batch, evaluate):
    rows = "prompt,seed\na (red:0) circle,1-2\na (red:3) circle,1-2\na \\(red:2\\) cross,1"
    assert "Made 8." in batch(*QUICK, "--baseline", rows=rows)
    evaluate(score="def score(frames, prompt): return len(prompt)")
    assert variants() == [("plain", 3, 0), ("Emphasis", 5, 5)]
    assert {float(x["score"]) for x in table()} == {len("a red circle"), len("a (red:2) cross")}
    assert Path("out/contact-sheet.html").read_text("utf-8").count("<section>") == 5


def test_identical_pictures_are_counted_and_one_prompt_has_intervals_over_seeds(batch, evaluate):
    batch(*QUICK, "--sweep", "reweight.red=1,0", "--baseline", rows="prompt,seed\na red cross,1-3")
    assert "identical" in evaluate()
    _, same, other = table("summary")
    assert (same["identical"], same["psnr_mean"], same["ssim_mean"]) == ("3", "inf", "1.0")
    assert (other["identical"], other["psnr_over"]) == ("0", "3 seeds")


def test_an_output_is_paired_only_with_a_baseline_of_the_same_input(batch, evaluate):
    options = ("--model", "demo:unet", *QUICK, *RED, "--image", "a.png", "--strength", 0.5)
    for colour, more in [("red", ["--baseline"]), ("blue", [])]:
        Image.new("RGB", (16, 16), colour).save("a.png")
        batch(*options, *more, rows="prompt\na red circle")
    assert "1 of 2 processed outputs" in evaluate()
    assert [(x["image"], bool(x["baseline"])) for x in table()[1:]] == [
        ("a.png", True),
        ("a.png (2)", False),
    ]


def test_a_clip_is_measured_exactly_as_webm_and_with_a_warning_as_mp4(batch, evaluate):
    options = ("--model", "demo:video", "--steps", 2, *RED, "--baseline")
    batch(*options, "--format", "webm", rows="prompt\na red circle")
    assert "compression" not in evaluate(score="def score(frames, _): return len(frames)")
    plain, row = table()
    a, b = (np.array(Recipe.read(f"out/{x['file']}").run().frames, float) for x in (plain, row))
    assert float(row["psnr"]) == pytest.approx(10 * math.log10(255**2 / np.square(a - b).mean()))
    assert float(row["score"]) == len(a) == 8
    assert "Made 2." in batch(*options)
    assert "compression as .mp4" in evaluate()
    assert [(x["format"], x["baseline"][-4:]) for x in table() if x["psnr"]] == [
        ("webm", "webm"),
        ("mp4", ".mp4"),
    ]


def test_a_webm_keeps_every_pixel_beside_its_sound(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(5, 17, 31, 3), dtype=np.uint8)
    sound, path = encoding.Sound(np.zeros((2, 22050)), 22050), tmp_path / "a.webm"
    encoding.write([*map(Image.fromarray, noise)], {"fps": 24, "output": {}}, path, sound)
    assert np.array_equal(encoding.read(path, 24), noise)


@pytest.mark.parametrize("fps", [8, 16, 30])
def test_a_gif_is_read_with_its_repeated_frames(tmp_path, fps):
    frames = [Image.new("RGB", (8, 8), x) for x in ["red"] * 3 + ["blue"] + ["lime"] * 9]
    encoding.write_gif(frames, fps, tmp_path / "a.gif")
    assert np.array_equal(encoding.read(tmp_path / "a.gif", fps), frames)


def test_a_score_may_fail_or_be_nan_for_some_outputs_and_may_be_a_dictionary(batch, fake, evaluate):
    batch(rows="prompt\n1\n2\nnan\nword")
    score = "def score(frames, prompt):\n    return {'a': float(prompt), 'b': len(frames)}"
    said = evaluate(score=score, status=1)
    assert all(x in said for x in ('mine.py", line 2', "failed on 1 ", "finite score or change"))
    assert "score(frames, prompt) gets a list" in said
    assert [(x["score.a"], x["score.b"], x["error"]) for x in table()] == [
        ("1.0", "1.0", ""),
        ("2.0", "1.0", ""),
        ("", "1.0", ""),
        ("", "", "ValueError"),
    ]
    assert table("summary")[0]["score.a_mean"] == "1.5"
    assert "not None" in evaluate(score="def score(frames, prompt): pass", status=1)
    assert "defines score" in evaluate(score="def rate(): pass", status=1)


def test_frames_are_not_kept_and_the_grid_says_what_it_leaves_out(
    batch, fake, evaluate, monkeypatch
):
    batch("--sweep", "seed=1-3", rows="\n".join(["prompt", *"abcdefghijklmn"]))
    drawn, sheet = [], grid.sheet
    monkeypatch.setattr(grid, "sheet", lambda x, _, titles: drawn.extend(titles) or sheet(x))
    evaluate(
        score="import weakref\nseen = []\ndef score(frames, prompt):\n"
        "    seen.append(weakref.ref(frames[0]))\n    return sum(bool(x()) for x in seen)"
    )
    assert max(float(each["score"]) for each in table()) <= 2
    assert drawn[:-1] == [f"seed 1: {x}" for x in "abcdefghijkl"]
    assert "12 of 42 rows" in drawn[-1]


def test_a_running_batch_is_evaluated_as_far_as_it_has_come(batch, fake, evaluate):
    batch(rows="prompt\na\nb\nc")
    Image.new("RGB", (2, 2)).save(Path("out", made()[0]))
    manifest = Path("out/manifest.jsonl")
    manifest.write_bytes(unfinished := manifest.read_bytes()[:-50])
    with Folder(Path("out")).held():
        assert "missing or changed file are left out: 1" in evaluate()
    assert [each["prompt"] for each in table()] == ["b"]
    assert manifest.read_bytes() == unfinished


@pytest.mark.parametrize("name", ["metrics.csv", "summary.csv", "grid.png"])
def test_a_file_that_the_user_wrote_or_edited_is_never_replaced(batch, fake, evaluate, name):
    assert "has no outputs" in evaluate(status=1)
    batch(rows="prompt\na")
    for _ in ("written", "edited"):
        with Path("out", name).open("a") as file:
            file.write("mine")
        assert f"{name} would be replaced" in evaluate(status=1)
        evaluate("--out", "elsewhere")
        assert Path("out", name).read_bytes().endswith(b"mine")
        Path("out", name).unlink()
        evaluate()
        evaluate()
    assert "Made 0, found 1" in batch()


def test_prompts_stay_text_in_a_spreadsheet(batch, fake, evaluate):
    guarded, kept = ["=1+1", "+a", "-b", "@c", "007", "3/4"], ['a, "b"\nc', "猫", "кот", "2 cats"]
    rows = [{"prompt": x, "note": "=A1", "offset": "-1"} for x in guarded + kept]
    batch(rows=json.dumps(rows), file="a.json")
    evaluate()
    assert [each["prompt"] for each in table()] == [f"'{x}" for x in guarded] + kept
    assert {(x["metadata.note"], x["metadata.offset"]) for x in table()} == {("'=A1", "-1")}
    assert Path("out/metrics.csv").read_bytes().startswith(b"\xef\xbb\xbf")


@pytest.mark.parametrize("release", ["942847b", "4ed3878"])
def test_a_folder_of_a_release_is_evaluated_and_takes_baselines(batch, evaluate, release):
    unpack(f"release-{release}")
    before = Path("out/manifest.jsonl").read_bytes()
    evaluate(score=MEAN)
    assert sorted(each["file"] for each in table() if each["score"]) == sorted(made())
    assert Path("out/manifest.jsonl").read_bytes() == before
    assert "Made 3, found 5" in batch("--steps", 2, "--baseline", file="prompts.csv")
    shutil.rmtree("photos")
    assert "have a baseline" not in evaluate()
    assert {x["variant"] for x in table() if x["psnr"]} == {"Story", "Inpaint", "DeLeak"}
