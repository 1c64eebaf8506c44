"""The local files that a recipe names: their digests, their bare names, and finding them again."""

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from diffattn import files

# Outputs hold no folders, so only this private one remembers where each input lay.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "diffattn").expanduser()
# A smaller file is read every time, so that not even a change within a clock's tick is missed.
CACHED_BYTES = 2**20
_INDEXES = ("model_index.json", "modular_model_index.json")
_OF_A_TOKENIZER = ("tokenizer.json", "vocab.json", "merges.txt", ".model", ".jinja")
_OF_A_MODEL = (".safetensors", ".gguf", "config.json", "defaults.json", *_INDEXES, *_OF_A_TOKENIZER)
_TEXTS = {"prompt", "negative", "target", "scenes", "words", "subjects", "portraits"}
_SOURCES = {
    *("model", "base", "parts", "loras", "embeddings", "ip_adapter", "upscaler", "refiner"),
    *("image", "images", "mask", "subject", "positions", "calibration", "checkpoint"),
}
_PATH_SIGN = re.compile(r"[./\\]")
_ROOTED = re.compile(r"[~./\\]|[A-Za-z]:[/\\]")
_FOLDERS_SEARCHED = 1000


def replaced(value: Any, change: Callable[[str, bool], str], is_source: bool = False) -> Any:
    """Return a copy of a recipe's dictionary, with each possible path replaced through `change`.

    `change(text, is_source)` returns the new text. `is_source` is true for a setting that is known
    to name a file, and false for other text that only looks like a path.
    """
    if isinstance(value, dict):
        return {
            key: each if key in _TEXTS else replaced(each, change, is_source or key in _SOURCES)
            for key, each in value.items()
        }
    if isinstance(value, list):
        return [replaced(each, change, is_source) for each in value]
    is_path = (
        isinstance(value, str) and len(value) < 4096 and (is_source or _PATH_SIGN.search(value))
    )
    return change(value, is_source) if is_path else value


def leaves(value: Any) -> list[Any]:
    """List all that nested dictionaries and collections hold, with any keys that are paths."""
    if isinstance(value, dict):
        value = [*value.values(), *(key for key in value if isinstance(key, PurePath))]
    if isinstance(value, list | tuple | set | frozenset):
        return [leaf for each in value for leaf in leaves(each)]
    return [value]


def paths_in(settings: Mapping[str, Any]) -> list[str]:
    """List the local files and folders that a recipe's dictionary names, as they were typed."""
    found: dict[str, None] = {}

    def note(text: str, is_source: bool) -> str:
        if os.path.exists(os.path.expanduser(text)) or (is_source and _ROOTED.match(text)):
            found[text] = None
        return text

    replaced(settings, note)
    return [*found]


def bare_names(paths: Iterable[str]) -> dict[str, str]:
    """Map each path to its name without folders. A second a.png becomes ./2/a.png."""
    names: dict[str, str] = {}
    for path in dict.fromkeys(paths):
        bare = re.split(r"[/\\]", os.path.abspath(os.path.expanduser(path)))[-1]
        numbered = itertools.chain([bare], (f"./{number}/{bare}" for number in itertools.count(2)))
        names[path] = next(each for each in numbered if each not in names.values())
    return names


def without_folders(text: str, names: Mapping[str, str]) -> str:
    """Return `text` with each path in `names` replaced by the short name that it maps to."""
    for path in sorted(names, key=len, reverse=True):
        expanded = os.path.expanduser(path)
        for form in (os.path.abspath(expanded), expanded, path):
            text = text.replace(form, names[path]) if os.path.dirname(form) else text
    return text


def files_at(path: str | Path) -> list[Path]:
    """List the file at this path, or the files that make up the model in this folder."""
    path = Path(os.path.expanduser(path))
    # What cannot be read fails its job when that runs, with a better message.
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            return [path]
        found = [each for each in path.iterdir() if each.name.endswith(_OF_A_MODEL)]
        if indexes := [each for each in found if each.name in _INDEXES]:
            parts = {path / str(x) for each in indexes for x in json.loads(each.read_bytes())}
            found = [each for each in found if each.suffix == ".json"]
            for part in filter(Path.is_dir, parts & set(path.iterdir())):
                found += [each for each in part.iterdir() if each.name.endswith(_OF_A_MODEL)]
        return sorted(x for x in found if x.is_file() and not x.name.startswith("."))
    return []


def digest_of(path: str | Path) -> str | None:
    """Hash the content of a file or a model's folder. It is None if there is nothing to read."""
    root = Path(os.path.abspath(os.path.expanduser(path)))
    with contextlib.suppress(OSError):
        if listed := [(x.relative_to(root).as_posix(), _file_digest(x)) for x in files_at(root)]:
            return short_digest(listed)
    return None


def digests(paths: Iterable[str]) -> dict[str, str]:
    """Return a hash for each readable path, and cache its location so that replays find it."""
    found = {path: digest for path in paths if (digest := digest_of(path))}
    for path, digest in found.items():
        if _cached(digest) != (place := os.path.abspath(os.path.expanduser(path))):
            _cache(digest, place)
    return found


def short_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def candidates(name: str, digest: str, beside: Path) -> Iterator[Path]:
    """Yield the existing files called `name` that may be an output's input, the likeliest first.

    It looks in the working folder, where a file with this `digest` was last seen, and in the folder
    `beside`. Then it looks up to two levels below the working folder and `beside`.
    """
    bare = Path(name).name
    places = [Path(bare), Path(_cached(digest) or bare), beside / bare]
    folders = (x for root in (Path(), beside) for depth in ("*/", "*/*/") for x in root.glob(depth))
    below = (each / bare for each in itertools.islice(folders, _FOLDERS_SEARCHED))
    return (each for each in itertools.chain(places, below) if bare and os.path.exists(each))


def _file_digest(path: Path) -> str:
    status = path.stat()
    if status.st_size < CACHED_BYTES:
        return files.digest(path)
    # Copying can keep a file's mtime, but not its ctime.
    key = [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    if not (found := _cached(key)):
        _cache(key, found := files.digest(path))
    return found


def _cached(key: Any) -> str | None:
    with contextlib.suppress(OSError):
        return os.fsdecode((CACHE / short_digest(key)).read_bytes())
    return None


def _cache(key: Any, value: str) -> None:
    with contextlib.suppress(OSError):  # a read-only home only costs time
        CACHE.mkdir(0o700, parents=True, exist_ok=True)
        with files.atomically(CACHE / short_digest(key)) as partial:
            partial.write_bytes(os.fsencode(value))
