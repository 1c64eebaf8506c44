"""The manual's examples run, on the bundled model where they name a large one."""

import itertools
import pkgutil
import re
import shlex
import shutil

import pytest
import typer

import diffattn
from diffattn import cli
from diffattn.jobs.batch.plan import plan
from diffattn.recipe import registry
from diffattn.recipe.model import Recipe
from tests import ROOT
from tests.command import forks, in_a_fork

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    found = re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return ["\n".join(found)] if found and page.stem == "tutorial" else found  # it is one script


def examples(language):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(blocks(page, language))
    ]


def stand_in(model):
    if model.startswith("demo:") and model != "demo:video-large":
        return model
    return (
        "demo:video"
        if re.search("Wan|video", model)
        else "demo:unet"
        if "-xl-" in model
        else "demo:dit"
    )


# Words that the bundled models know, and sizes that take little time.
SMALLER = {
    "spotted": "red",
    "brown": "blue",
    "cow": "circle",
    "horse": "square",
    "cat surfing": "red circle",
    "city at night": "blue square",
    "dog skiing": "green cross",
    "height=2048, width=2048": "height=96, width=96, num_inference_steps=2",
    r"num_inference_steps=(8|15)\b": "num_inference_steps=2",
    r"Piecewise\(\)": "Piecewise(min_tokens=0)",
}


def smaller(text):
    for real, small in SMALLER.items():
        text = re.sub(real, small, text)
    return text


@pytest.mark.parametrize("code", examples("python"))
def test_python_example(code, monkeypatch, tmp_path):
    load = diffattn.load
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(diffattn, "load", lambda name, **options: load(stand_in(name), **options))
    names = {"__name__": "__main__"}
    exec(smaller(code), names)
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
# These serve for ever, or need files or features that no bundled model has.
ONLY_PARSED = re.compile(
    r"^ui|--(lora|embedding|controlnet|part|guider) |--recipe (examples/|\S+\.png)"
)
# The options with which a command takes little time. Any other command gets two steps.
QUICKLY = {
    "tune": ["--steps", 2, "--checks", 1],
    "distil": ["--steps", 2, "--updates", 2],
    **{name: [] for name in ("evaluate", "list", "doctor")},
}


def sequences():
    """Group the commands so that one that reads an earlier one's --out runs after that one."""
    groups, by_output = [], {}
    for words in COMMANDS:
        out = words[words.index("--out") + 1] if "--out" in words else None
        inputs = (word.rpartition("=")[2] for word in words if word != out)
        group = next((by_output[x] for x in inputs if x in by_output), [])
        if not group:
            groups.append(group)
        group.append(words)
        by_output[out] = group
    return groups


def on_a_stand_in(words):
    """Yield the command's words, with a bundled model on whose few tokens sparse methods act."""
    for option, word in itertools.pairwise(["", *words]):
        if option == "--model":
            word = stand_in(word)
        elif option == "--use" and re.match("(piecewise|sla|block-threshold)(:|$)", word):
            word += f"{',' if ':' in word else ':'}min_tokens=0"
        yield smaller(word)
    yield from QUICKLY.get(words[0], ["--steps", 2])


def hide_methods_of_other_tests():
    """They stay subclasses until they are collected, and would clash with a plugin's."""
    while found := registry.user_classes():
        for name, cls in found.items():
            cls.__name__ = f"_{name}"


@forks  # so that a plugin's methods stay out of other tests
@pytest.mark.parametrize("commands", sequences(), ids=lambda commands: " ".join(commands[0]))
def test_command_example(commands, monkeypatch, tmp_path):
    monkeypatch.setattr("secrets.randbelow", lambda _: 0)  # the seed of a job that names none
    monkeypatch.chdir(tmp_path)
    for folder in ("assets/examples", "examples"):
        shutil.copytree(ROOT / folder, folder)
    shutil.copy("assets/examples/prompts.txt", ".")
    for words in commands:
        if ONLY_PARSED.search(" ".join(words)):
            command = typer.main.get_command(cli.app).commands[words[0]]
            given = command.make_context(words[0], words[1:]).params
            Recipe(processors=given.get("use") or (), scheduler=given.get("scheduler"))
        else:
            assert in_a_fork(hide_methods_of_other_tests, *on_a_stand_in(words)) == 0, words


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
