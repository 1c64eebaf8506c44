"""The public surface as text, and the manual's settings. Rewrite both: python -m tests.surface"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer

import diffattn
from diffattn import cli
from diffattn.core.vocabulary.processor import Processor, SelectiveProcessor
from diffattn.core.vocabulary.settings import Settings
from diffattn.jobs.recipes import catalogue
from diffattn.processors.sparse.base import Sparse

FROZEN = Path(__file__).parent / "frozen" / "surface.txt"
PAGE = Path(__file__).parents[1] / "docs" / "processors.md"
ONLY_RECEIVED = {"Call", "Evaluation", "Pass"}
MODULES = [
    "diffattn",
    "diffattn.extend",
    "diffattn.families",
    "diffattn.kernels",
    "diffattn.scores",
]


def parameters(function):
    bare = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and not (each.name == "settings" and each.kind is each.VAR_KEYWORD)
    ]
    return re.sub(" at 0x[0-9a-f]+", "", str(inspect.Signature(bare)))


def described(thing):
    if inspect.isclass(thing) and issubclass(thing, Settings):
        return f"{parameters(thing.__init__)}: {' '.join(sorted(thing.model_fields))}"
    is_built_by_users = dataclasses.is_dataclass(thing) and thing.__name__ not in ONLY_RECEIVED
    return parameters(thing) if inspect.isfunction(thing) or is_built_by_users else ""


def surface():
    lines = []
    for module in map(importlib.import_module, MODULES):
        lines += [
            f"{module.__name__}.{name}{described(getattr(module, name))}"
            for name in sorted(module.__all__)
        ]
    for name, command in sorted(typer.main.get_command(cli.app).commands.items()):
        flags = [flag for each in command.params for flag in (*each.opts, *each.secondary_opts)]
        lines.append(f"diffattn {name}: {' '.join(sorted(flags))}")
    return "".join(f"{line}\n" for line in lines)


def methods():
    classes = catalogue.all_classes()
    return {name: getattr(diffattn, name) for name in classes if name in diffattn.__all__}


def section(name, cls):
    base = next(
        (each for each in (Sparse, SelectiveProcessor, Processor) if issubclass(cls, each)),
        Settings,
    )
    rows = ["|Setting|Default|Meaning|", "|---|---|---|"]
    for key in catalogue.setting_names(cls):
        field, shared = cls.model_fields[key], base.model_fields.get(key)
        if not shared or (field.default, field.description) != (shared.default, shared.description):
            default = "required" if field.is_required() else f"`{catalogue.default_text(field)}`"
            meaning = " ".join((field.description or shared.description).split()).replace(
                "|", "\\|"
            )
            rows.append(f"|`{key}`|{default}|{meaning}|")
    return f"\n### {name}\n\n{inspect.getdoc(cls).splitlines()[0]}\n\n" + "\n".join(rows) + "\n"


def page_with_settings():
    head = PAGE.read_text("utf-8").split("\n### ")[0]
    return head + "".join(section(name, cls) for name, cls in methods().items())


if __name__ == "__main__":
    FROZEN.write_text(surface(), "utf-8")
    PAGE.write_text(page_with_settings(), "utf-8")
