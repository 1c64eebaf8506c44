"""Gives every built-in method its public name. It is the first part of `make reference`."""

from diffattn.recipe import registry
from tests import ROOT

STUB = ROOT / "diffattn" / "__init__.pyi"


def built_in_methods():
    classes = registry.all_classes().items()
    return {name: cls for name, cls in classes if cls.__module__.startswith("diffattn.")}


def stub():
    lines = STUB.read_text("utf-8").splitlines()
    kept = [x for x in lines if not x.startswith(("from .processors", "from .workflows"))]
    homes = sorted((cls.__module__, name) for name, cls in built_in_methods().items())
    methods = [f"from {home.removeprefix('diffattn')} import {x} as {x}" for home, x in homes]
    imports = [x for x in kept if x.startswith("from")] + methods
    return "\n".join([*kept[:2], *sorted(imports, key=lambda line: line.split()[1]), ""])


if __name__ == "__main__":
    STUB.write_text(stub(), "utf-8")
