"""Loading a user's Python file of processors and workflows. A recipe never names one."""

import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from diffattn.errors import SettingError
from diffattn.recipe import registry

LOADED: dict[str, Path] = {}  # by the name of the module
_SOURCES: dict[str, list[str]] = {}  # each module's file, and those that it imported from beside it


def load(path: Path) -> None:
    """Import the file as a module with the file's name. Errors in it keep their tracebacks."""
    path, name = path.expanduser(), path.stem
    if path.suffix != ".py" or not path.is_file():
        raise SettingError(f"The plugin {path} should be a .py file that exists.")
    if name in LOADED and LOADED[name].resolve() == path.resolve():
        return
    before = registry.all_classes()
    if _names_another_module(name, path):
        raise SettingError(f"The plugin {path} has the name of another module. Rename the file.")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # for the files that it imports
    spec.loader.exec_module(module)

    classes = [*registry.processor_classes().values(), *registry.workflow_classes().values()]
    if not (new := {cls.__name__ for cls in classes if cls not in before.values()}):
        raise SettingError(
            f"The plugin {path} adds nothing. Subclass Processor and define edits, or Workflow "
            "and define run, under a new name that does not start with an underscore."
        )
    if clashes := [each for each in new if each.lower() in map(str.lower, before)]:
        raise SettingError(f"The plugin {path} defines {min(clashes)}, which exists. Rename it.")
    LOADED[name] = path
    _SOURCES[name] = sorted({os.path.abspath(path), *_imported_from(path.resolve().parent)})


def sources_of(methods: Iterable[object] | None = None) -> list[str]:
    """List the source files of the plugins that define these methods, or of all that are loaded."""
    if methods is None:
        return [file for each in _SOURCES.values() for file in each]
    defining = {
        getattr(sys.modules.get(type(each).__module__), "__file__", None) for each in methods
    }
    files = {os.path.abspath(each) for each in defining if each}
    return [file for each in _SOURCES.values() if files.intersection(each) for file in each]


def _imported_from(folder: Path) -> list[str]:
    """List the files in this folder, and in packages there, that have been imported."""
    tops = {each.stem for each in folder.iterdir()} - {"diffattn"}
    modules = (x for name, x in sys.modules.copy().items() if name.partition(".")[0] in tops)
    found = (os.path.abspath(file) for each in modules if (file := vars(each).get("__file__")))
    return [each for each in found if Path(each).resolve().is_relative_to(folder)]


def _names_another_module(name: str, path: Path) -> bool:
    if name in sys.modules:
        return True
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return bool(spec and spec.origin and Path(spec.origin).resolve() != path.resolve())
