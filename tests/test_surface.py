"""What users may depend on. A line of frozen/surface.txt may grow, and must never shrink."""

import re
from pathlib import Path

import diffattn
from diffattn.families import FAMILIES
from diffattn.jobs.recipes import catalogue
from tests import surface
from tests.members import members

PACKAGE = Path(diffattn.__file__).parent


def test_the_public_surface_is_pinned():
    assert surface.surface() == surface.FROZEN.read_text("utf-8")


def test_what_users_are_handed_or_subclass_keeps_its_members():
    pinned = surface.FROZEN.with_name("members.txt").read_text("utf-8").splitlines()
    assert not set(pinned) - members()


def test_every_built_in_method_is_public_and_in_the_reference():
    page = surface.PAGE.read_text("utf-8")
    assert page == surface.page_with_settings()
    for name, cls in catalogue.all_classes().items():
        if cls.__module__.startswith("diffattn."):
            assert getattr(diffattn, name) is cls
            assert f"|[{name}](#{name.lower()})|" in page


def mentions(names, *packages):
    pattern = re.compile(rf"\b({'|'.join(names)})\b")
    paths = [path for each in packages for path in (PACKAGE / each).rglob("*.py")]
    return {
        path.name: found for path in paths if (found := pattern.findall(path.read_text("utf-8")))
    }


def test_only_the_families_know_the_models():
    assert mentions(FAMILIES, "families")
    assert not mentions(FAMILIES, "core", "processors", "workflows", "kernels", "jobs", "cli", "ui")


def test_the_core_knows_no_method():
    assert mentions(surface.methods(), "processors")
    assert not mentions(surface.methods(), "core", "families")
