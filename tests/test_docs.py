"""The manual's examples run, on the bundled model where they name a large one."""

import pkgutil
import re
import shlex
import shutil

import pytest
import typer

import diffattn
from diffattn import cli
from diffattn.jobs.batch.plan import plan
from diffattn.recipe.model import Recipe
from tests import ROOT
from tests.command import forks, in_a_fork

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(language):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        )
    ]


@pytest.mark.parametrize("code", examples("python"))
def test_python_example(code, monkeypatch, tmp_path):
    load = diffattn.load
    monkeypatch.chdir(tmp_path)

    def load_bundled(name, **options):
        stand_in = "demo:video" if "Wan" in name else "demo:unet" if "-xl-" in name else "demo:dit"
        return load(name if name.startswith("demo:") else stand_in, **options)

    monkeypatch.setattr(diffattn, "load", load_bundled)
    for real, demo in {"spotted": "red", "cow": "circle", "horse": "square"}.items():
        code = code.replace(real, demo)
    names = {"__name__": "__main__"}
    exec(code, names)
    assert names.keys() & {"image", "video", "x", "out", "outcome"}


@pytest.mark.parametrize("text", examples("yaml"))
def test_recipe_example(text, tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(text)
    assert any(job.recipe.processors for job in plan(path, Recipe(), {}))
    if "prompts:" not in text:
        assert Recipe.read(path).processors


COMMANDS = [
    shlex.split(line, comments=True)[1:]
    for line in dict.fromkeys(
        line for each in examples("sh") for line in each.values[0].replace("\\\n", "").splitlines()
    )
    if line.startswith("diffattn ")
]
# These name a real checkpoint or a file that one would make, serve for ever, or take minutes.
ONLY_PARSED = re.compile(r"^ui|--model (?!demo:)|--recipe|video-large")


@forks  # so that a plugin's methods stay out of other tests
@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_command_example(words, monkeypatch, tmp_path):
    monkeypatch.setattr("secrets.randbelow", lambda _: 0)  # the seed of a job that names none
    monkeypatch.chdir(tmp_path)
    for folder in ("assets/examples", "examples"):
        shutil.copytree(ROOT / folder, folder)
    if ONLY_PARSED.search(" ".join(words)):
        command = typer.main.get_command(cli.app).commands[words[0]]
        given = command.make_context(words[0], words[1:]).params
        Recipe(processors=given.get("use") or (), scheduler=given.get("scheduler"))
    elif words[0] == "evaluate":
        batch = next(each for each in COMMANDS if each[0] == "batch" and words[1] in each)
        assert in_a_fork(lambda: None, *batch, "--steps", 2) == in_a_fork(lambda: None, *words) == 0
    else:
        assert in_a_fork(lambda: None, *words, "--steps", 2) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_names_that_a_page_shows_exist(page):
    for name in re.findall(r"(?<![\w./-])diffattn(?:\.\w+)+", page.read_text("utf-8")):
        pkgutil.resolve_name(name)


def anchors(page):
    titles = re.findall("^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_files_that_the_tour_names_exist():
    tour = (ROOT / "docs/internals/architecture.md").read_text("utf-8")
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", tour)
    assert len(paths) > 30
    assert [x for x in paths if not ((ROOT / x).exists() or (ROOT / "diffattn" / x).exists())] == []
