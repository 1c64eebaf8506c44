"""The manual's examples run, on the bundled model where they name a large one."""

import re

import pytest

import diffattn
from diffattn.jobs.batch.plan import plan
from diffattn.recipe.model import Recipe
from tests import ROOT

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


def anchors(page):
    titles = re.findall("^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
