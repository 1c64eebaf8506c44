"""Running a batch: what it writes, and how it survives interruptions and failures."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch

from diffattn.jobs import preparing
from diffattn.jobs.batch.output_folder import Folder
from diffattn.loading import offloading
from diffattn.recipe.model import Recipe
from tests import FROZEN, tiny
from tests.command import command, forks, in_a_fork, largest_difference, pixels  # noqa: F401
from tests.jobs.fake_pipeline import fake_pipeline  # noqa: F401

BATCH = ("batch", "prompts.txt", "--out", "out")


def write_prompts(prompts):
    Path("prompts.txt").write_text("\n".join(prompts), "utf-8")
    return prompts


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def files_by_prompt(folder="out"):
    return {
        each["prompt"]: Path(folder, each["file"]) for each in lines(f"{folder}/manifest.jsonl")
    }


def stamps():
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path().glob("out/*.png")
    }


def assert_finished(prompts, before=None):
    """Each prompt once, in the manifest and as a whole file, and no earlier file touched."""
    entries = lines("out/manifest.jsonl")
    assert sorted(each["prompt"] for each in entries) == sorted(prompts)
    assert {Path("out", each["file"]) for each in entries} == stamps().keys()
    assert len(stamps()) == len(prompts)
    assert all(Recipe.read(Path("out", each["file"])).prompt == each["prompt"] for each in entries)
    assert (before or {}).items() <= stamps().items()
    assert not list(Path("out").glob("*.partial"))


SAMPLERS = {
    "ddim": ("sd", lambda config: None),
    "ancestral": ("sd", diffusers.EulerAncestralDiscreteScheduler.from_config),
    # FLUX hands its scheduler no generator.
    "global noise": (
        "flux",
        lambda _: diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True),
    ),
}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_batch_seeds_every_picture_is_the_same_alone(diffattn, monkeypatch, sampler):
    family, scheduler = SAMPLERS[sampler]
    pipe, rows = tiny.CASES[family].pipe(), []
    pipe.scheduler = scheduler(pipe.scheduler.config) or pipe.scheduler
    pipe.vae.decoder.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    monkeypatch.setattr(preparing, "load_for", lambda *_: pipe)
    prompts = ["a cow", "the brown cow", "a cat and a cow", "cow", "green apples beside a cow"]
    pipe.save_pretrained("tiny")
    options = ("--model", "tiny", "--size", 16, "--steps", 3)
    options += ("--use", "reweight:cow=3", "--use", "maps:cow")
    for size in (1, 2, 4):
        write_prompts(prompts[::-1] if size == 2 else prompts)
        rows.clear()
        assert diffattn(*BATCH[:3], f"out{size}", "--batch-size", size, *options)[0] == 0
        assert max(rows) == size
    alone = files_by_prompt("out1")
    assert len({pixels(file).tobytes() for file in alone.values()}) == 5
    for entry in lines("out2/manifest.jsonl") + lines("out4/manifest.jsonl"):
        for name, folder in itertools.product((entry["file"], entry["maps"]["cow"]), "24"):
            assert largest_difference(f"out1/{name}", f"out{folder}/{name}") <= 1
    for prompt, file in files_by_prompt("out4").items():
        status, printed = diffattn("generate", "--recipe", file, "--out", "again.png")
        assert status == 0, printed
        assert largest_difference("again.png", alone[prompt]) == 0


def test_a_truncated_word_fails_its_row_at_any_batch_size(diffattn, monkeypatch):
    monkeypatch.setattr(preparing, "load_for", lambda *_: tiny.shared_pipe("sd"))
    write_prompts(["a cow", "a cat " * 10 + "cow"])
    assert diffattn(*BATCH, "--steps", 2, "--no-chunks", "--use", "reweight:cow=2")[0] == 1
    assert "truncated" in lines("out/failures.jsonl")[0]["error"]
    assert_finished(["a cow"])


def test_videos(diffattn):
    tiny.shared_pipe("wan").save_pretrained("wan")
    write_prompts(["a cow", "a horse"])
    options = ("--model", "wan", "--size", "48x32", "--frames", 5, "--steps", 2, "--batch-size", 2)
    assert diffattn(*BATCH, *options)[0] == 0
    clips = files_by_prompt()
    assert [Recipe.read(clip).prompt for clip in clips.values()] == ["a cow", "a horse"]
    clips["a cow"].unlink()
    assert "Made 1, found 1" in diffattn(*BATCH, *options)[1]
    assert files_by_prompt() == clips
    assert Path("out/contact-sheet.html").read_text().count("<video") == 2


def test_long_files_each_line_is_made_once_across_an_interruption(diffattn, fake):
    prompts = write_prompts([f"{'a long start ' * 6}{number}" for number in range(3000)])

    def interrupt(_):
        if len(fake.calls) == 600:
            raise KeyboardInterrupt

    fake.before_call = interrupt
    assert diffattn(*BATCH)[0] == 130
    before = stamps()
    assert len(before) == 2400
    fake.before_call = lambda _: None
    assert diffattn(*BATCH)[0] == 0
    assert fake.made() == prompts
    assert_finished(prompts, before)
    assert sum(page.read_text().count("<img") for page in Path("out").glob("*.html")) == 3000


@forks
def test_a_kill_at_any_moment_loses_and_repeats_nothing(diffattn, fake):
    prompts = write_prompts(["a", "b", "c"])
    for moment in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        touches = itertools.count()

        def kill(event, arguments, moment=moment, touches=touches):
            is_ours = event in ("open", "os.rename", "os.remove") and "out/" in str(arguments[0])
            if is_ours and next(touches) == moment:
                os._exit(9)

        status = in_a_fork(lambda kill=kill: sys.addaudithook(kill), *BATCH, "--batch-size", 2)
        before = stamps()
        fake.calls.clear()
        assert diffattn(*BATCH)[0] == 0
        assert len(fake.made()) == len(prompts) - len(before)
        assert_finished(prompts, before)
        if status != 9:
            break
    assert status == 0
    assert moment > 15


@forks
@pytest.mark.parametrize("room", [100, 1000], ids=["in a picture", "in the manifest"])
def test_a_full_disk_stops_the_run_and_the_next_finishes(diffattn, fake, room):
    import resource

    def shrink():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    prompts = write_prompts(list("abcdef"))
    assert in_a_fork(shrink, *BATCH) == 1
    assert Path("out/manifest.jsonl").stat().st_size == (room if room == 1000 else 0)
    before = stamps()
    assert diffattn(*BATCH)[0] == 0
    assert len(fake.made()) == len(prompts) - len(before)
    assert_finished(prompts, before)


def test_an_edited_file_makes_only_what_is_new(diffattn, fake):
    write_prompts(["a", "b"])
    diffattn(*BATCH)
    before = stamps()
    write_prompts(["c", "b"])
    diffattn(*BATCH)
    assert fake.made() == ["a", "b", "c"]
    assert_finished(["a", "b", "c"], before)
    Path("out/manifest.jsonl").unlink()
    Path("out/contact-sheet.html").unlink()
    assert "Made 0, found 2" in diffattn(*BATCH)[1]
    assert (fake.loads, [*files_by_prompt()]) == (2, ["c", "b"])


def test_compatible_rows_share_calls_and_the_model_loads_once(diffattn, fake):
    Path("a.csv").write_text("prompt,size\na,4\nb,8\nc,4\nd,8\ne,4")
    _, printed = diffattn("batch", "a.csv", "--out", "out")
    assert (fake.calls, fake.loads) == ([["a", "c", "e"], ["b", "d"]], 1)
    assert "5/5 [" in printed


def test_a_mistake_in_the_last_row_is_found_before_loading(diffattn, fake):
    Path("a.csv").write_text("prompt,steps\na,1\nb,0")
    assert diffattn("batch", "a.csv", "--out", "out")[0] == 1
    assert not fake.loads
    assert not Path("out").exists()


def test_a_failing_row_is_recorded_and_the_rest_go_on(diffattn, fake):
    def fail(prompts):
        if "b" in prompts:
            raise IndexError("no luck")

    fake.before_call = fail
    prompts = write_prompts(list("abcde"))
    status, printed = diffattn(*BATCH)
    assert status == 1
    assert "1 of 5 jobs failed" in printed
    (failure,) = lines("out/failures.jsonl")
    assert (failure["place"], failure["error"]) == ("line 2", "IndexError: no luck")
    assert_finished(list("acde"))
    fake.before_call = lambda _: None
    assert diffattn(*BATCH)[0] == 0
    assert sorted(fake.made()) == prompts
    assert not Path("out/failures.jsonl").exists()


@pytest.mark.parametrize("on", ["gpu", "cpu"])
def test_out_of_memory_retries_with_a_smaller_batch(diffattn, fake, on):
    def exhaust(prompts):
        if len(prompts) > 2 or "huge" in prompts:
            torch.empty(2**60 if on == "cpu" else 0, dtype=torch.uint8)
            raise torch.OutOfMemoryError

    fake.before_call = exhaust
    write_prompts([*"abcdefg", "huge"])
    assert diffattn(*BATCH, "--batch-size", 8)[0] == 1
    assert_finished(list("abcdefg"))
    assert "out of memory" in lines("out/failures.jsonl")[0]["error"]
    assert fake.calls[0] == ["a", "b"]


@pytest.mark.parametrize("name", ["manifest.jsonl", "contact-sheet.html"])
def test_a_folder_with_someone_elses_list_is_refused(diffattn, fake, name):
    write_prompts(["a"])
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    status, printed = diffattn(*BATCH)
    assert (status, Path("out", name).read_text()) == (1, "mine")
    assert name in printed


def test_a_folder_takes_one_batch_at_a_time(diffattn, fake):
    write_prompts(["a"])
    with Folder(Path("out")).held():
        assert "Another batch" in diffattn(*BATCH)[1]


def test_prompts_stay_text_in_names_and_on_the_page(diffattn, fake):
    prompts = write_prompts(["../../up", "<script>alert(1)</script>", "猫" * 300, "?", "CON"])
    assert diffattn(*BATCH)[0] == 0
    assert_finished(prompts)
    page = Path("out/contact-sheet.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert "<script" not in page


def test_a_folder_keeps_its_names_and_seeds_and_a_later_version_is_refused(diffattn, fake):
    """Names and chosen seeds are part of the format: if they change, old folders start over."""
    Path("a.csv").write_text("prompt,seed,size,author\na cat,7,4x2,me\na dog,,,")
    named = json.loads(
        diffattn("batch", "a.csv", "--dry-run", "--use", "maps:a")[1].splitlines()[0]
    )
    assert named["name"] == "a-cat-7-be21bf80c5a1"
    diffattn("batch", "a.csv", "--out", "out")
    frozen = lines(FROZEN / "manifest-1.jsonl")
    assert [x["file"] for x in lines("out/manifest.jsonl")] == [x["file"] for x in frozen]
    shutil.copy(FROZEN / "manifest-1.jsonl", "out/manifest.jsonl")
    assert "Made 0, found 2" in diffattn("batch", "a.csv", "--out", "out")[1]
    Path("out/manifest.jsonl").write_text('{"version": 3, "file": "a.png"}\n')
    assert "Upgrade diffattn" in diffattn("batch", "a.csv", "--out", "out")[1]


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [("ddpm", "takes no prompt"), ("stable audio", "makes sound")],
)
def test_pipelines_that_recipes_cannot_run_are_refused(diffattn, pipeline, message):
    tiny.shared_pipe(pipeline).save_pretrained("model")
    write_prompts(["a"])
    assert message in diffattn(*BATCH, "--model", "model")[1]


def test_two_processes_finish_what_one_began_and_one_what_two_left(diffattn):
    shapes = [f"a {colour} {shape}" for colour in ("red", "blue") for shape in ("circle", "cross")]
    rows = [f"{prompt},48" for prompt in (*shapes, "a square", "a green square")]
    options = ("batch", "a.csv", "--steps", "3", "--device", "cpu", "--out")
    Path("a.csv").write_text("\n".join(["prompt,size", rows[0]]))
    diffattn(*options, "out")
    before = stamps()
    # The model refuses this size, so that one worker fails while the other has work left.
    Path("a.csv").write_text("\n".join(["prompt,size", "a cross,50", *rows]))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = ["accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    run = subprocess.run(
        [sys.executable, "-m", *launch, "--main_process_port", port, "-m", "diffattn.cli",
         *options, "out"],
        env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True, text=True, timeout=600,
    )  # fmt: skip
    assert run.returncode == 1
    assert "Made 5, found 1" in run.stdout, run.stderr
    assert all(f"worker {index}: 100%" in run.stderr for index in (0, 1))
    prompts = [row.partition(",")[0] for row in rows]
    assert_finished(prompts, before)

    by_two = shutil.copytree("out", "by-two")
    Path("a.csv").write_text("\n".join(["prompt,size", *rows]))
    for prompt in prompts[2:]:
        files_by_prompt()[prompt].unlink()
    assert "Made 4, found 2" in diffattn(*options, "out")[1]
    assert_finished(prompts)
    for prompt, file in files_by_prompt(by_two).items():
        assert largest_difference(file, files_by_prompt()[prompt]) <= 1


def test_a_size_well_above_the_models_own_gets_one_hint(diffattn):
    write_prompts(["a red circle", "a blue square"])
    status, printed = diffattn(*BATCH, "--steps", 1, "--sweep", "size=48,96")
    assert (status, printed.count("well above"), printed.count("96x96 is well above")) == (0, 1, 1)
    with_it = ("--size", 96, "--use", "highresolution:method=none", "--baseline")
    status, printed = diffattn(*BATCH[:3], "other", "--steps", 1, *with_it)
    assert (status, printed.count("well above")) == (0, 0)


@pytest.mark.parametrize(("options", "expected"), [((), [2, 2, 1]), (("--batch-size", 4), [4, 1])])
def test_rows_share_a_call_as_far_as_memory_allows(diffattn, fake, monkeypatch, options, expected):
    monkeypatch.setattr(offloading, "most_rows", lambda *_: 2)
    write_prompts([*"abcde"])
    assert diffattn(*BATCH, *options)[0] == 0
    assert [*map(len, fake.calls)] == expected
