"""What the commands say of themselves, and what they keep other libraries from saying."""

import logging
import shlex
import warnings

import pytest
import typer

from diffattn import cli
from diffattn.cli.help import EXAMPLES
from diffattn.recipe.model import Recipe
from diffattn.recipe.options import Group
from tests.command import command  # noqa: F401

COMMANDS = typer.main.get_command(cli.app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_shows_examples_that_parse(diffattn, name):
    shown = [x for x in diffattn(name, "--help")[1].splitlines() if x.startswith("  diffattn ")]
    assert len(shown) == len(EXAMPLES[name]) > 0
    for _, own, *words in map(shlex.split, shown):
        assert own == name
        Recipe(processors=COMMANDS[name].make_context(name, words).params.get("processors") or ())


def test_options_are_listed_under_their_groups(diffattn):
    sections = dict(x.split(":\n", 1) for x in diffattn("generate", "--help")[1].split("\n\n")[2:])
    assert [*sections] == ["Examples", "Arguments", "Options", *Group, "Device and memory"]
    assert "  --use " in sections[Group.MAIN]
    assert "  --mask " in sections[Group.PICTURE]


@pytest.mark.parametrize(
    ("name", "unused"),
    [
        *((name, "--mask-part") for name in ("tune", "calibrate", "distil", "profile", "story")),
        ("inpaint", "--frames"),
        ("edit", "--strength"),
        ("evaluate", "--model"),
    ],
)
def test_a_command_has_no_option_that_it_cannot_use(diffattn, name, unused):
    assert f"  {unused} " not in diffattn(name, "--help")[1]
    assert "No such option" in diffattn(name, "a", unused, 1)[1]


def test_notices_of_other_libraries_are_hidden_and_warnings_about_the_output_are_not(caplog):
    with warnings.catch_warnings(record=True) as caught:
        warnings.resetwarnings()
        cli.quieten_libraries()
        warnings.warn("An argument is deprecated.", FutureWarning, stacklevel=1)
        warnings.warn_explicit("No GPU.", UserWarning, "a.py", 1, "bitsandbytes.cextension")
        warnings.warn("A word is missing.", stacklevel=1)
    assert [str(each.message) for each in caught] == ["A word is missing."]
    for name, text in [
        ("bitsandbytes.backends.cpu.ops", "Failed to load CPU gemm_4bit_forward"),
        ("diffusers.loaders.lora_base", "No LoRA keys associated to CLIPTextModel"),
        ("diffusers.loaders.lora_base", "Some weights were not used."),
    ]:
        (logger := logging.getLogger(name)).addHandler(caplog.handler)
        logger.warning(text)
        logger.removeHandler(caplog.handler)
    assert set(caplog.messages) == {"Some weights were not used."}
