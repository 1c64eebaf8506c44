"""What a batch makes again, what it keeps, and how it gets past a bad row."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from diffattn import Recipe
from diffattn.jobs import preparing
from diffattn.loading.sources import DEMOS
from diffattn.recipe import input_files, stored
from tests.command import command, largest_difference  # noqa: F401
from tests.jobs.batches import batch_command, lines, made  # noqa: F401
from tests.jobs.fake_pipeline import fake_pipeline  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def paint(name, colour):
    """Of the same length and time as before, so that only its content tells."""
    Image.new("RGB", (48, 48), colour).save(name)
    os.utime(name, (0, 0))


PICTURED = ("--steps", 2, "--model", "demo:unet")
ROWS = "prompt,image,strength\na red circle,a.bmp,0.5\na blue cross,b.bmp,0.5"


def test_only_the_rows_whose_picture_changed_are_made_again(batch):
    paint("a.bmp", "red")
    paint("b.bmp", "red")
    batch(*PICTURED, rows=ROWS)
    paint("b.bmp", "red")
    assert "Made 0, found 2" in batch(*PICTURED)
    paint("a.bmp", "blue")
    said = batch(*PICTURED)
    assert "Made 1, found 1" in said
    assert "1 output is made again under a new name, since a.bmp changed" in said
    before, _, after = made()
    assert largest_difference(f"out/{before}", f"out/{after}") > 20
    sheet = Path("out/contact-sheet.html").read_text()
    assert sheet.index(after) < sheet.index(before)
    assert "Made 0, found 2" in batch(*PICTURED)
    paint("a.bmp", "red")
    assert "Made 0, found 2" in batch(*PICTURED)


def inputs_of(**settings):
    return input_files.digests(stored.paths_of(Recipe(**settings)))


@pytest.mark.parametrize(
    ("settings", "file"),
    [
        ({"model": "m"}, "m/unet/weights.safetensors"),
        ({"model": "m"}, "m/scheduler/scheduler_config.json"),
        ({"parts": {"vae": "v"}}, "v/weights.safetensors"),
        ({"loras": "l.safetensors:0.5"}, "l.safetensors"),
        ({"embeddings": "e.safetensors"}, "e.safetensors"),
        ({"control": "c.png"}, "c.png"),
        ({"args": {"last_image": "z.png"}}, "z.png"),
        ({"workflow": "secondpass:refiner=m"}, "m/unet/weights.safetensors"),
    ],
)
def test_a_jobs_inputs_cover_every_file_that_it_names(diffattn, settings, file):
    for path in (Path(file), Path("m/model_index.json")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"unet": [], "scheduler": []}')
    before = inputs_of(**settings)
    Path("m/out").mkdir()
    for stranger in ("m/notes.txt", "m/other.safetensors", "m/out/a.maps.safetensors"):
        Path(stranger).write_text("no part of it")
    assert inputs_of(**settings) == before
    Path(file).write_text("another")
    assert inputs_of(**settings) != before


def test_a_large_file_is_read_once_until_it_is_touched(diffattn, monkeypatch):
    reads, read = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *x: reads.append(x) or read(*x))
    Path("l.safetensors").write_bytes(bytes(input_files.CACHED_BYTES))
    before = inputs_of(loras="l.safetensors")
    assert (inputs_of(loras="l.safetensors"), len(reads)) == (before, 1)
    shutil.copy2("l.safetensors", "copy")
    os.replace("copy", "l.safetensors")
    assert (inputs_of(loras="l.safetensors"), len(reads)) == (before, 2)


def test_chunks_is_a_column_and_a_flag_and_each_value_has_its_output(batch, fake):
    batch(rows="prompt,chunks\na,\nb,no")
    assert [each["recipe"]["chunks"] for each in lines()] == [True, False]
    assert "Made 1, found 1" in batch("--no-chunks")
    assert "Made 0, found 2" in batch()
    batch("--sweep", "chunks=true,false", rows="prompt\nc")
    assert len({each["seed"] for each in lines()[3:]}) == 1
    assert len(set(made())) == 5


def test_a_filename_names_the_output_and_replaces_nothing(batch, fake):
    Path("out").mkdir()
    Path("out/mine.png").write_text("mine")
    batch(rows="prompt,File name\na,one\nb,two.JPG\nc,ONE\nd,mine.png\ne,../up\nf,con\ng,")
    names = dict(zip(fake.made(), made(), strict=True))
    assert [names[x] for x in "abef"] == ["one.png", "two.jpg", "_._up.png", "_con.png"]
    assert [names[x][:4] for x in "cd"] == ["ONE-", "mine"]
    assert Path("out/mine.png").read_text() == "mine"
    assert "Made 0, found 7" in batch()
    for name in ("manifest.jsonl", "contact-sheet.html"):
        Path("out", name).unlink()
    assert "Made 0, found 7" in batch()
    assert "Made 2." in batch(rows="prompt,filename,steps\na,one,3\nb,renamed,")
    assert made()[-2].startswith("one-")
    assert made()[-1] == "renamed.png"


def test_rows_whose_picture_or_model_is_bad_fail_alone(batch):
    paint("a.bmp", "red")
    Path("cut.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    shutil.copytree(DEMOS / "unet", "damaged")
    for weights in Path("damaged/unet").glob("*.safetensors"):
        weights.write_bytes(weights.read_bytes()[:-100])
    rows = "a,absent,\nb,damaged,\nc,,cut.png\nd,,a.bmp\ne,,cut.png\nf,damaged,\ng,,"
    said = batch("--steps", 2, "--model", "demo:unet", rows=f"prompt,model,image\n{rows}", status=1)
    assert "5 of 7 jobs failed" in said
    assert sorted(each["prompt"] for each in lines()) == ["d", "g"]
    errors = {each["prompt"]: each["error"] for each in lines("failures.jsonl")}
    causes = {"a": "absent", "b": "damaged", "c": "cut.png", "e": "cut.png", "f": "damaged"}
    assert all(cause in errors[prompt] for prompt, cause in causes.items())


def test_a_mistake_in_every_row_is_said_once_and_looked_up_once(batch, fake, monkeypatch):
    checked, check = [], preparing.check
    monkeypatch.setattr(preparing, "check", lambda x: checked.append(x) or check(x))
    said = batch("--model", "absent", "--sweep", "steps=1-50", rows="prompt\na", status=1)
    assert (said.count("There is no model 'absent'"), len(checked)) == (1, 1)
