"""Generated files are current, and each part of the package knows only what it should."""

import re

import pytest

from diffattn.families import FAMILIES
from tests import ROOT, reference
from tests.public_names import built_in_methods

PACKAGE = ROOT / "diffattn"


@pytest.mark.parametrize("path", reference.FILES, ids=lambda path: path.name)
def test_what_make_reference_writes_is_current(path):
    assert path.read_text("utf-8") == reference.FILES[path]()


def mentions(names, *packages):
    pattern = re.compile(rf"\b({'|'.join(names)})\b")
    paths = [path for each in packages for path in (PACKAGE / each).rglob("*.py")]
    return {
        path.name: found for path in paths if (found := pattern.findall(path.read_text("utf-8")))
    }


def test_only_the_families_know_the_models():
    assert mentions(FAMILIES, "families")
    others = {path.name for path in PACKAGE.iterdir()} - {"families", "demo"}
    assert not mentions(FAMILIES, *others)


def test_the_core_knows_no_method():
    assert mentions(built_in_methods(), "processors")
    assert not mentions(built_in_methods(), "core", "prompts", "families", "images")
