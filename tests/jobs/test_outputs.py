"""An output is one set of files, which replaces nothing unasked and gives nothing away."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import diffattn
from diffattn import Recipe
from diffattn.errors import SettingError
from diffattn.images.pictures import is_inline, read_rgba
from diffattn.jobs import preparing
from diffattn.loading.sources import DEMOS
from diffattn.recipe import formats, input_files
from tests.command import command, forked, forks, in_a_fork, largest_difference  # noqa: F401
from tests.jobs.batches import batch_command, lines, made  # noqa: F401
from tests.jobs.fake_pipeline import fake_pipeline  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = Recipe(prompt="a red circle", steps=2, seed=0)
PHOTO = Image.fromarray(np.random.default_rng(0).integers(1, 256, (48, 48, 3), dtype=np.uint8))
HOLE = np.zeros((48, 48), bool)
HOLE[10:30, 10:30] = True
ERASED = Image.merge("RGBA", [*PHOTO.split(), Image.fromarray(~HOLE * np.uint8(255))])
INPAINT = "inpaint:strength=0,painta=false"


@pytest.fixture(scope="module")
def pipe():
    return diffattn.load("demo:dit", "cpu")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def pictures_in(value):
    """Every picture that a file, or a part of its recipe, has."""
    if isinstance(value, Path):
        return [read_rgba(value), *pictures_in(formats.stored_in(value))]
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return [picture for each in inner for picture in pictures_in(each)]
    return [read_rgba(value)] if is_inline(value) else []


COVERED = {
    "inpaint": {"workflow": INPAINT, "image": PHOTO, "mask": HOLE},
    "the erased photo as the mask": {"workflow": INPAINT, "image": PHOTO, "mask": ERASED},
    "edit": {"workflow": "prompttoprompt:a blue circle", "image": PHOTO, "mask": HOLE},
    "insert": {
        "workflow": diffattn.Insert(PHOTO.rotate(90), any_model=True),
        "image": PHOTO,
        "mask": HOLE,
    },
    "a processor's": {"processors": [diffattn.AnomalyDiffusion(["red"], image=PHOTO, mask=HOLE)]},
    "an erased start": {"image": ERASED, "strength": 1},
    "an erased subject": {
        "workflow": diffattn.Insert(ERASED, any_model=True),
        "image": PHOTO,
        "mask": HOLE,
    },
}


@pytest.mark.parametrize("case", COVERED)
def test_no_file_holds_what_was_covered_or_erased_and_the_output_still_replays(pipe, case):
    result = QUICK.changed(**COVERED[case]).run(pipe=pipe)
    files = result.save("out/a.png")
    assert not Path("out/a.original.png").exists()
    for picture in (each for file in files for each in pictures_in(file)):
        if picture.size == PHOTO.size:
            assert (np.asarray(picture)[..., :3] == PHOTO).all(-1)[HOLE].mean() < 0.01
    PHOTO.save("holiday.png")
    assert Recipe.read("out/a.png").run(pipe=pipe).frames == result.frames


def test_a_replay_without_the_covered_picture_asks_for_it(pipe):
    QUICK.changed(**COVERED["inpaint"]).run(pipe=pipe).save("a.png")
    PHOTO.rotate(90).save("another.png")
    with pytest.warns(UserWarning, match="a.png needs start.png"):
        assert Recipe.read("a.png").image == "start.png"


@pytest.fixture
def alices_job(tmp_path):
    home = tmp_path / "alice"
    shutil.copytree(DEMOS / "dit", home / "models" / "tiny")
    (home / "masks").mkdir()
    PHOTO.save(home / "in.png")
    Image.fromarray(HOLE).save(home / "masks" / "in.png")
    given = ("--model", home / "models" / "tiny", "--image", home / "in.png", "--seed", 1)
    return (*given, "--mask", "alice/masks/in.png", "--workflow", INPAINT, "--steps", 2)


def test_nothing_that_gets_shared_names_a_folder(diffattn, batch, alices_job, tmp_path):
    saved = ("--out", "out/a.png", "--save-recipe", "out/a.toml", "--use", "maps:red")
    assert diffattn("generate", "a red circle", *alices_job, *saved)[0] == 0
    Path("alice/cut.png").write_bytes(b"\x89PNG")
    rows = f"prompt,image\na red circle,\na blue cross,{tmp_path}/alice/cut.png"
    batch(*alices_job, rows=rows, status=1)
    assert "cut.png" in lines("failures.jsonl")[0]["error"]
    for path, content in contents("out").items():
        assert b"alice" not in content, path
        assert os.fsencode(tmp_path.name) not in content, path
    for recipe in ("out/a.toml", f"out/{made()[0]}"):
        assert diffattn("generate", "--recipe", recipe, "--out", "again.png")[0] == 0
        assert largest_difference("again.png", "out/a.png") <= 1
    assert "Made 1." in batch(file="out/a.toml")


def test_a_replay_finds_its_files_on_another_machine_and_says_which_changed(
    diffattn, alices_job, monkeypatch, tmp_path
):
    diffattn("generate", "a red circle", *alices_job, "--out", "a.png")
    monkeypatch.setattr(input_files, "CACHE", tmp_path / "another cache")
    Path("alice").rename("bob")
    with warnings.catch_warnings(action="error", category=UserWarning):
        recipe = Recipe.read("a.png")
    assert (recipe.model, recipe.image, recipe.mask) == tuple(
        map(os.path.normpath, ("bob/models/tiny", "bob/in.png", "bob/masks/in.png"))
    )
    Path("bob/models/tiny/scheduler/scheduler_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="tiny has changed since a.png was made"):
        Recipe.read("a.png")


def test_a_prompt_that_is_also_a_path_stays_text(pipe):
    Path("red").mkdir()
    PHOTO.save("red/circle.png")
    QUICK.changed(prompt="red/circle.png", processors="maps:red").run(pipe=pipe).save("a.png")
    stored = Recipe.read("a.png")
    assert (stored.prompt, stored.processors[0].words) == ("red/circle.png", ("red",))


@pytest.mark.parametrize(
    "options",
    [
        ("generate", "a", "--image", "in.png", "--out", "in.png"),
        ("generate", "a", "--image", "link.png", "--out", "./in.png"),
        ("generate", "a", "--use", "regions:a=mask.png", "--out", "mask.png"),
        ("generate", "--recipe", "r.yaml", "--save-recipe", "r.yaml"),
        ("generate", "a", "--save-recipe", "prompts.yaml"),
        ("generate", "a", "--model", "demo:video", "--out", "notes.mp4"),
        ("compare", "a (b:2)", "--image", "in.png", "--out", "in.png"),
        ("tune", "a", "--psnr", 30, "--recipe", "r.yaml", "--out", "r.yaml"),
        ("distil", "a", "--use", "sla", "--lora", "l.safetensors", "--out", "l.safetensors"),
        ("batch", "failures.jsonl", "--out", "."),
    ],
    ids=lambda options: " ".join(map(str, options)),
)
def test_a_command_that_would_replace_an_input_is_refused_before_loading(diffattn, fake, options):
    PHOTO.save("in.png")
    os.link("in.png", "link.png")
    Image.fromarray(HOLE).save("mask.png")
    QUICK.save("r.yaml")
    for name in ("prompts.yaml", "notes.mp4.json", "l.safetensors", "failures.jsonl"):
        Path(name).write_text('{"prompt": "a", "prompts": ["a"]}' if "fail" not in name else '"a"')
    before = contents()
    status, printed = diffattn(*options)
    assert (status, "would replace" in printed, fake.loads) == (1, True, 0), printed
    assert contents() == before


def test_python_replaces_no_input_either(pipe):
    PHOTO.save("in.png")
    result = QUICK.changed(image="in.png").run(pipe=pipe)
    with pytest.raises(SettingError, match="which this job reads"):
        result.save("in.png")


def test_a_by_product_whose_name_is_taken_gets_another(diffattn):
    PHOTO.save("photo.original.png")
    before = Path("photo.original.png").read_bytes()
    edit = ("edit", "a circle", "a cross", "--steps", 2, "--image", "photo.original.png")
    for seed in (1, 2):
        assert "photo.original-2.png" in diffattn(*edit, "--seed", seed, "--out", "photo.png")[1]
    assert sorted(os.listdir()) == ["photo.original-2.png", "photo.original.png", "photo.png"]
    assert Path("photo.original.png").read_bytes() == before


def test_a_set_is_replaced_together_but_for_the_files_that_its_user_changed_or_copied(pipe):
    QUICK.changed(processors="maps:red,circle", workflow="story:x,y,any_model=true").run(
        pipe=pipe
    ).save("a.png")
    PHOTO.save("a.circle.png")
    shutil.copy("a.red.png", "a.best.png")
    assert QUICK.run(pipe=pipe).save("a.png") == [Path("a.png")]
    assert sorted(os.listdir()) == ["a.best.png", "a.circle.png", "a.png"]


def test_a_new_name_is_one_under_which_the_whole_set_is_free(pipe):
    PHOTO.save("a-red-circle-0.red.png")
    files = QUICK.changed(processors="maps:red").run(pipe=pipe).save()
    assert {file.name.partition(".")[0] for file in files} == {"a-red-circle-0-2"}


@forks
def test_runs_at_once_each_get_a_file(fake):
    def meet():
        def wait(_):
            Path(f"ready-{os.getpid()}").touch()
            while len([*Path().glob("ready-*")]) < 6:
                time.sleep(0.001)

        fake.before_call = wait

    runs = [forked(meet, "generate", "a", "--seed", 1, "--steps", n) for n in range(1, 7)]
    assert [wait() for wait in runs] == [0] * 6
    assert sorted(Recipe.read(each).steps for each in Path().glob("*.png")) == [*range(1, 7)]


def test_whichever_step_of_a_save_fails_the_old_files_stay(monkeypatch):
    clip = Recipe(model="demo:video", prompt="a red circle", steps=1, processors="maps:red")
    clip.changed(seed=1).run("cpu").save("v.mp4")
    before, new, failures = contents(), clip.changed(seed=2).run("cpu"), 0

    def failing(function):
        def call(*arguments, **keywords):
            if next(steps) == failures:
                raise OSError(28, "No space left on device")
            return function(*arguments, **keywords)

        return call

    for module, name in ((os, "replace"), (os, "fsync"), (subprocess, "run")):
        monkeypatch.setattr(module, name, failing(getattr(module, name)))
    while True:
        steps = iter(range(1000))
        try:
            new.save("v.mp4")
            break
        except OSError:
            assert contents() == before
            failures += 1
    assert failures > 10
    assert contents().keys() == before.keys()
    assert Recipe.read("v.mp4").seed == Recipe.read("v.red.mp4").seed == 2


TALE = 'prompt,seed,workflow,filename\n{},1,"story:left,right,any_model=true",tale'


def test_a_changed_row_does_not_take_the_scenes_that_a_deleted_output_left(batch):
    batch("--steps", 1, rows=TALE.format("a red circle"))
    Path("out/tale.png").unlink()
    batch("--steps", 1, rows=TALE.format("a blue cross"))
    (line,) = lines()
    prompts = [Recipe.read(f"out/{x}").prompt for x in (line["file"], *line["later"], "tale.2.png")]
    assert prompts == ["a blue cross", "a blue cross", "a red circle"]


def test_an_output_that_lacks_a_file_is_not_done(batch):
    batch("--steps", 1, rows=TALE.format("a red circle"))
    Path("out/tale.2.png").unlink()
    assert "Made 1." in batch("--steps", 1)
    assert [(x["file"], x["later"]) for x in lines()] == [("tale.png", ["tale.2.png"])]


@pytest.mark.parametrize("order", [1, -1])
def test_a_row_and_another_rows_map_do_not_share_a_name(batch, order):
    rows = ["a blue cross,cat.red,", "a red circle,cat,maps:red"][::order]
    batch("--steps", 1, rows="\n".join(["prompt,filename,processors", *rows]))
    listed = {name: x["prompt"] for x in lines() for name in (x["file"], *x["maps"].values())}
    assert len(listed) == 3
    assert listed == {name: Recipe.read(f"out/{name}").prompt for name in listed}


def test_another_commands_file_does_not_count_as_made(diffattn, batch, fake):
    diffattn("generate", "a", "--seed", 1, "--size", 32, "--out", "out/hero.png")
    assert "Made 1." in batch(rows="prompt,seed,size,filename\na,1,64,hero")
    assert [Image.open(f"out/{x}").width for x in ("hero.png", *made())] == [32, 64]
    diffattn("generate", "b", "--out", f"out/{made()[0]}")
    assert not made()
    assert "Made 1." in batch()


def test_a_users_notes_beside_a_picture_are_no_part_of_it(batch, fake):
    Path("out").mkdir()
    Path("out/hero.png.json").write_text("{}")
    batch(rows="prompt,filename\na,hero")
    assert [*lines()[0]["files"]] == ["hero.png"]


def test_the_format_counts(batch, fake):
    batch(rows="prompt\na")
    assert "Made 1." in batch("--format", "jpg")
    assert [Path(each).suffix for each in made()] == [".png", ".jpg"]
    assert all("Made 0" in batch(*options) for options in ((), ("--format", "jpg")))


@forks
@pytest.mark.parametrize("edited", ["mine.py", "factor.py"])
def test_a_plugins_content_counts(edited):
    Path("factor.py").write_text("FACTOR = 2\n")
    Path("mine.py").write_text(
        "from diffattn.extend import Workflow, WorkflowOutput\n"
        "from factor import FACTOR\n"
        "class Mine(Workflow):\n    def run(self, pipe, **arguments):\n"
        "        return WorkflowOutput(pipe(**arguments).images, None)\n"
    )
    Path("a.txt").write_text("a")
    options = ("--out", "out", "--plugin", "mine.py", "--workflow", "mine", "--steps", 1)
    for count in (1, 1, 2):
        if count == 2:
            Path(edited).write_text(Path(edited).read_text() + "OTHER = 1\n")
        assert in_a_fork(lambda: None, "batch", "a.txt", *options) == 0
        assert len(made()) == count


def test_an_edited_label_reaches_the_manifest_and_makes_no_picture(batch, fake):
    batch(rows="prompt,label\na,old")
    assert "Made 0, found 1" in batch(rows="prompt,label\na,new")
    assert [each["metadata"] for each in lines()] == [{"label": "new"}]
    assert "label: new" in Path("out/contact-sheet.html").read_text()


def test_an_input_that_changes_during_a_batch_fails_its_rows(batch, monkeypatch):
    PHOTO.save("in.png")
    load = preparing.load_for
    monkeypatch.setattr(preparing, "load_for", lambda *x: ERASED.save("in.png") or load(*x))
    said = batch("--steps", 2, rows="prompt,image\na,in.png", status=1)
    assert ("in.png was changed while the batch ran" in said, made()) == (True, [])


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_stops_a_batch_even_if_the_loader_turns_it_into_an_error(
    batch, monkeypatch, request, number, status
):
    def load(*_):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(number)
        raise RuntimeError("could not determine the shape of the object")

    monkeypatch.setattr(preparing, "load_for", load)
    before = signal.signal(number, signal.SIG_DFL)  # a background job inherits it as ignored
    request.addfinalizer(lambda: signal.signal(number, before))
    assert "failed" not in batch(rows="prompt\na\nb", status=status)
    assert not Path("out/failures.jsonl").exists()


@forks
def test_the_page_removes_its_uploads_on_sigterm(tmp_path):
    pytest.importorskip("gradio")
    (temporary := tmp_path / "tmp").mkdir()
    environment = {**os.environ, "TMPDIR": str(temporary), "PYTHONUNBUFFERED": "1"}
    environment.pop("GRADIO_TEMP_DIR", None)
    serve = [sys.executable, "-m", "diffattn.cli", "ui", "--device", "cpu"]
    with subprocess.Popen(serve, env=environment, stdout=subprocess.PIPE, text=True) as page:
        try:
            assert page.stdout.readline().startswith("Open http")
            assert [*temporary.rglob("*.png")]
        finally:
            page.terminate()
    assert (page.returncode, [*temporary.rglob("*.png")]) == (143, [])


def test_what_an_output_says_of_its_files_cannot_reach_other_files(pipe):
    result = QUICK.run(pipe=pipe)
    Path("out").mkdir()
    Path("mine.txt").write_text("mine")
    companions = {"/../../mine.txt": input_files.files.digest(Path("mine.txt"))}
    result.write_main(Path("out/a.png"), {"companions": companions})
    assert json.dumps(companions) in Image.open("out/a.png").info["diffattn"]
    result.save("out/a.png")
    assert Path("mine.txt").exists()
