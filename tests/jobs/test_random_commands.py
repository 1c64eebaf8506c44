"""Random sequences of commands on one folder lose nothing and mix nothing up.

A workflow paints each file in a colour that follows from its settings and its input picture, so
the pixels alone tell which job made a file.
"""

import contextlib
import itertools
import json
import os
import random
import sys
import zlib
from pathlib import Path

import pytest
from PIL import Image

from diffattn.recipe import input_files
from tests.command import forked, forks, status_of
from tests.jobs.fake_pipeline import fake_pipeline  # noqa: F401

PLUGIN = """
import zlib
from PIL import Image
from diffattn.extend import Report
from diffattn.extend import Workflow, WorkflowOutput

class Paint(Workflow):
    takes = ("image",)
    scenes: int = 1

    def run(self, pipe, prompt, generator, num_inference_steps, image=None):
        job = (prompt, generator.initial_seed(), num_inference_steps, self.scenes)
        job += (image and image.getpixel((0, 0))[0],)

        def paint(part):
            return Image.new("RGB", (8, 8), zlib.crc32(repr((*job, part)).encode()) & 0xFFFFFF)

        pictures = [paint(number) for number in range(self.scenes)]
        return WorkflowOutput(pictures, Report(()), {"red": paint("red")} if image else {})
"""
NAMES = ["", "", "cat", "CAT", "cat.2", "cat.red", "in", "dog.webp"]
ACTIONS = ("edit_row", "edit_input", "delete", "put_file", "generate", "batch", "batch", "race")


def colour(job, part):
    return Image.new("RGB", (1, 1), zlib.crc32(repr((*job, part)).encode()) & 0xFFFFFF).getpixel(
        (0, 0)
    )


def shows(path, job, part):
    with Image.open(path) as picture:  # WebP is lossy
        pairs = zip(picture.getpixel((4, 4)), colour(job, part), strict=True)
        return all(abs(a - b) <= (0 if path.suffix == ".png" else 3) for a, b in pairs)


class User:
    def __init__(self, seed):
        self.rng, self.shades = random.Random(seed), {}
        self.rows = [self.row() for _ in range(4)]
        self.kept = {}  # the content of each file that no command may change
        self.by_hand = set()  # the files that changed behind the manifest's back
        self.finished = 0
        Path("out").mkdir()
        Path("paint.py").write_text(PLUGIN)
        self.edit_input()

    def row(self):
        choices = ("ab", (1, 2), (1, 2), (1, 2), ("", "out/in.png"), NAMES, "xy")
        return [self.rng.choice(each) for each in choices]

    def edit_row(self):
        row, column = self.rng.choice(self.rows), self.rng.randrange(7)
        row[column] = self.row()[column]
        self.rng.shuffle(self.rows)

    def edit_input(self):
        self.shade = self.rng.randrange(3)
        self.write("in.png", self.shade)
        self.shades[input_files.digest_of("out/in.png")] = self.shade

    def write(self, name, shade):
        Image.new("RGB", (8, 8), (shade, 0, 0)).save(path := Path("out", name))
        self.kept[path] = path.read_bytes()
        self.by_hand.add(name)

    def put_file(self):
        self.write(self.rng.choice(["cat.png", "cat.2.png", "cat.red.png", "dog.webp"]), 255)

    def delete(self):
        paths = [
            x for x in sorted(Path("out").glob("[!.]*.*")) if x.name != "in.png" and x.is_file()
        ]
        for path in self.rng.sample(paths, min(2, len(paths))):
            if path.name == "manifest.jsonl":
                path.write_text("")
            elif path.suffix != ".html":
                path.unlink()
                self.kept.pop(path, None)
                self.by_hand.add(path.name)

    def start(self, *arguments, may_fail=True):
        """Start a command, which may be killed or meet a full disk at a random moment."""
        moment, touches = self.rng.randrange(120), itertools.count()
        fate = self.rng.choice(["none", "none", "kill", "full"]) if may_fail else "none"

        def strike(event, details):
            is_ours = event in ("open", "os.rename", "os.mkdir") and "out/" in str(details[0])
            if is_ours and fate != "none" and next(touches) == moment:
                if fate == "kill":
                    os._exit(9)
                raise OSError(28, "No space left on device")

        return forked(lambda: sys.addaudithook(strike), *arguments, "--plugin", "paint.py")

    def start_batch(self, may_fail=True):
        cells = (f"{a},{b},{c},paint:scenes={d},{e},{f},{g}" for a, b, c, d, e, f, g in self.rows)
        Path("a.csv").write_text(
            "\n".join(["prompt,seed,steps,workflow,image,filename,tag", *cells])
        )
        return self.start("batch", "a.csv", "--out", "out", may_fail=may_fail)

    def start_generate(self, name):
        prompt, seed, steps, scenes, image, *_ = self.row()
        options = ("--seed", seed, "--steps", steps, "--workflow", f"paint:scenes={scenes}")
        options += ("--image", image) if image else ()
        # What it names it may replace, with the files that came with that.
        path = Path("out", name)
        if name != "in.png" or not image:
            for each in (path, *own_files(path)):
                self.kept.pop(each, None)
        job = (prompt, seed, steps, scenes, self.shade if image else None)
        wait = self.start("generate", prompt, *options, "--out", path)

        def finish():
            status = wait()
            assert status != 0 or shows(path, job, 0)
            self.by_hand |= (
                {path.name, *(x.name for x in Path("out").glob(f"{path.stem}.*"))}
                if status
                else set()
            )

        return finish

    def generate(self):
        self.start_generate(self.rng.choice(["cat.png", "cat.2.png", "dog.webp"]))()

    def batch(self):
        if self.start_batch()() == 0:
            self.by_hand.clear()
            self.check_finished()

    def race(self):
        waits = [self.start_batch(), self.start_batch(), self.start_generate("new.png")]
        for wait in waits:
            wait()

    def check_finished(self):
        self.finished += 1
        listed = [
            (self.job_of(each), each["metadata"]["tag"]) for each in manifest() if each["metadata"]
        ]
        for prompt, seed, steps, scenes, image, _, tag in self.rows:
            listed.remove(((prompt, seed, steps, scenes, self.shade if image else None), tag))

    def job_of(self, line):
        recipe, shade = line["recipe"], self.shades.get(line["inputs"].get("in.png"))
        return (
            recipe["prompt"],
            recipe["seed"],
            recipe["steps"],
            recipe["workflow"]["scenes"],
            shade,
        )

    def check(self):
        for path, content in self.kept.items():
            assert path.read_bytes() == content, path
        names = [name for line in manifest() for name in line["files"]]
        assert len(names) == len(set(names))
        for line in (x for x in manifest() if self.by_hand.isdisjoint(x["files"])):
            job, main = self.job_of(line), Path("out", line["file"])
            parts = {main: 0} | {Path("out", x): n for n, x in enumerate(line.get("later", ()), 1)}
            parts |= {} if job[-1] is None else {main.with_stem(f"{main.stem}.red"): "red"}
            assert (len(line.get("later", ())) + 1, {x.name for x in parts}) == (
                job[3],
                {*line["files"]},
            )
            assert all(shows(path, job, part) for path, part in parts.items()), line
        pictures = (x for x in Path("out").iterdir() if x.suffix in (".png", ".webp"))
        self.kept |= {path: path.read_bytes() for path in pictures}


def own_files(main):
    """The pictures beside `main` that a command made as its later scenes or by-products."""
    for path in main.parent.glob(f"{main.stem}.*{main.suffix}"):
        with Image.open(path) as picture:
            stored = picture.info.get("diffattn") or picture.getexif().get(270)
        if stored and "companions" not in json.loads(stored)["output"]:
            yield path


def manifest():
    found = []
    with contextlib.suppress(FileNotFoundError):
        found = [*map(json.loads, Path("out/manifest.jsonl").read_text().splitlines())]
    return found


@forks
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(int(os.environ.get("DIFFATTN_SEQUENCES", 4))))
def test_no_file_of_the_users_changes_and_each_line_lists_its_own_files(
    tmp_path, monkeypatch, fake, seed
):
    monkeypatch.chdir(tmp_path)
    Path("first.txt").write_text("a")
    for command in (["list"], ["batch", "first.txt", "--out", "first"]):
        assert status_of(*command) == 0  # so that no fork has to import anything
    user = User(seed)
    for action in user.rng.choices(ACTIONS, k=40):
        getattr(user, action)()
        user.check()
    for _ in range(2):
        before = dict(user.kept)
        assert user.start_batch(may_fail=False)() == 0
        user.by_hand.clear()
        user.check_finished()
        user.check()
    assert user.kept == before  # the last run made nothing
    assert not [*Path("out").glob(".*")]
