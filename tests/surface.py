"""The public surface as text."""

import dataclasses
import importlib
import inspect
import re

import typer

from diffattn import cli
from diffattn.core.vocabulary.settings import Settings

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
